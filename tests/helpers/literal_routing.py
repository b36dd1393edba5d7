"""Each router's equations for one image, a capsule at a time: `a` is (I,), `u` is (I, D), and i votes for j."""

import math

import torch
from torch.distributions import Dirichlet, Normal
from torch.nn import functional


def each(count, value):
    return torch.stack([value(index) for index in range(count)])


def each_route(layer, value):
    return each(layer.inputs, lambda i: each(layer.outputs, lambda j: value(i, j)))


def matrix_votes(layer, u):
    side = math.isqrt(layer.pose_values)
    return each_route(layer, lambda i, j: (u[i].view(side, side) @ layer.pose_weight[i, j]).flatten())


def total(weights, values):
    return sum(weight * value for weight, value in zip(weights, values, strict=True))


def mean(weights, values):
    return total(weights, values) / weights.sum()


def proportions(values):
    return values / values.sum(-1, keepdim=True)


def gaussian(weights, votes):
    centre = mean(weights, votes)
    return Normal(centre, (mean(weights, (votes - centre) ** 2) + 5e-4).sqrt())


def layer_norm(norm, x):
    return (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * norm.weight + (0 if norm.bias is None else norm.bias)


def perceptron(layers, x):
    return layers[2].weight @ (layers[0].weight @ x + layers[0].bias).relu() + layers[2].bias


def self_routing(layer, a, u):
    c = proportions(each_route(layer, lambda i, j: layer.route_weight[i, j] @ u[i] + layer.route_bias[i, j]).exp())
    votes = each_route(layer, lambda i, j: layer.pose_weight[i, j] @ u[i])
    return a @ c / a.sum(), each(layer.outputs, lambda j: mean(c[:, j] * a, votes[:, j]))


def dynamic(layer, a, u):
    votes = each_route(layer, lambda i, j: layer.pose_weight[i, j] @ (a[i] * u[i] / u[i].norm()))

    def squash(s):
        return s.norm() ** 2 / (1 + s.norm() ** 2) * s / s.norm()

    def step(b):
        v = each(layer.outputs, lambda j: squash(total(proportions(b.exp())[:, j], votes[:, j])))
        return b + each_route(layer, lambda i, j: votes[i, j] @ v[j]), v

    b = a.new_zeros(layer.inputs, layer.outputs)
    for _ in range(layer.iterations):
        b, v = step(b)
    return proportions(v.norm(dim=1)), v


def em(layer, a, u):
    votes, even_share = matrix_votes(layer, u), a.sum() / layer.outputs

    def step(r, inverse_temperature):
        fits = [gaussian(r[:, j] * a, votes[:, j]) for j in range(layer.outputs)]
        cost = each(layer.outputs, lambda j: (layer.cost_bias[j] + fits[j].scale.log()).mean() * (r[:, j] @ a))
        active = (inverse_temperature * (layer.activation_bias - cost / even_share)).sigmoid()
        r = proportions(each_route(layer, lambda i, j: active[j] * fits[j].log_prob(votes[i, j]).exp().prod()))
        return r, active, torch.stack([fit.loc for fit in fits])

    r = a.new_full((layer.inputs, layer.outputs), 1 / layer.outputs)
    for t in range(1, layer.iterations + 1):
        r, active, centres = step(r, (1 - 0.95**t) / (1 - 0.95**layer.iterations))
    return proportions(active), centres


def variational_bayes(layer, a, u):
    """A Bayesian mixture of Gaussians in its usual form, by way of each cluster's sample mean and variance."""
    votes, d = matrix_votes(layer, u), layer.pose_values
    alpha_0, kappa_0, nu_0 = 1, 1, d + 1

    def step(r):
        n = a @ r
        centre = each(layer.outputs, lambda j: mean(r[:, j] * a, votes[:, j]))
        variance = each(layer.outputs, lambda j: mean(r[:, j] * a, (votes[:, j] - centre[j]) ** 2))
        alpha, kappa, nu = alpha_0 + n, kappa_0 + n, nu_0 + n
        m = each(layer.outputs, lambda j: n[j] * centre[j] / kappa[j])
        psi = each(layer.outputs, lambda j: 1 / (1 + n[j] * variance[j] + kappa_0 * n[j] / kappa[j] * centre[j] ** 2))
        log_det = sum(((nu + 1 - k) / 2).digamma() for k in range(1, d + 1)) + d * math.log(2) + psi.prod(1).log()
        log_pi = alpha.digamma() - alpha.sum().digamma()
        distance = each_route(layer, lambda i, j: d / kappa[j] + nu[j] * psi[j] @ (votes[i, j] - m[j]) ** 2)
        rho = (log_pi + log_det / 2 - d / 2 * math.log(2 * math.pi) - distance / 2).exp()
        entropy = d / 2 * math.log(2 * math.pi * math.e) - log_det / 2
        return proportions(rho), (layer.activation_bias - log_pi.exp() * entropy).sigmoid(), m

    r = a.new_full((layer.inputs, layer.outputs), 1 / layer.outputs)
    for _ in range(layer.iterations):
        r, active, m = step(r)
    return proportions(active), m


def uncertainty(layer, a, u, z=None):
    votes, z = matrix_votes(layer, u), Dirichlet(layer.log_concentration.exp()).mean if z is None else z
    fits = [gaussian(z[:, j] * a, votes[:, j]) for j in range(layer.outputs)]
    support = a @ z / (a.sum() / layer.outputs)
    active = each(layer.outputs, lambda j: (-support[j] * fits[j].entropy().mean()).sigmoid())
    return proportions(active), torch.stack([fit.loc for fit in fits])


def protocaps(layer, a, u):
    projected = each(layer.inputs, lambda i: perceptron(layer.project, u[i]))
    c = proportions(each_route(layer, lambda i, j: projected[i] @ layer.prototypes[j]).exp())
    return a @ c / a.sum(), each(layer.outputs, lambda j: mean(c[:, j] * a, projected))


def star_caps(layer, a, u):
    side, a = math.isqrt(layer.pose_values), proportions(a)
    pre_votes = each(layer.inputs, lambda i: (u[i].view(side, side) @ layer.pose_weight[i, 0]).flatten())
    attention = each_route(layer, lambda i, j: (layer.attention_weight[i, j] @ pre_votes[i]).sigmoid())

    def gate(i, j):
        logit = layer.gate_weight[j, :, i] @ attention[i, j] + layer.gate_bias[j, i]
        chance = logit.sigmoid()
        return chance + (chance.round() - chance).detach()

    def pose(j):
        kept = each(layer.inputs, lambda i: a[i] * gate(i, j) * attention[i, j])
        return total(kept / (kept.sum(0) + 1e-6 if kept.any() else 1), pre_votes)

    poses = each(layer.outputs, pose)
    return proportions(poses.mean(1).sigmoid()), poses


def inverted_attention(layer, a, u):
    votes = matrix_votes(layer, u)

    def couplings(p):
        return proportions(each_route(layer, lambda i, j: p[j] @ votes[i, j] / layer.pose_values**0.5).exp())

    def update(r):
        return each(layer.outputs, lambda j: layer_norm(layer.norm, total(r[:, j] * a, votes[:, j])))

    p = a.new_zeros(layer.outputs, layer.pose_values)
    for _ in range(layer.iterations):
        p = update(couplings(p))
    return a @ couplings(p) / a.sum(), p


def slot_attention(layer, a, u):
    inputs = each(layer.inputs, lambda i: layer_norm(layer.input_norm, u[i] + layer.positions[i]))
    keys, values = (functional.linear(inputs, part.weight) for part in (layer.key, layer.value))
    gru = (layer.gru_input.weight, layer.gru_state.weight, layer.gru_input.bias, layer.gru_state.bias)

    def step(slots):
        queries = each(layer.outputs, lambda j: layer.query.weight @ layer_norm(layer.slot_norm, slots[j]))
        attention = proportions(each_route(layer, lambda i, j: keys[i] @ queries[j] / layer.pose_values**0.5).exp())
        new = torch.gru_cell(each(layer.outputs, lambda j: mean(attention[:, j] * a, values)), slots, *gru)
        return attention, each(
            layer.outputs, lambda j: new[j] + perceptron(layer.mlp, layer_norm(layer.mlp_norm, new[j]))
        )

    slots = layer.first_slots
    for _ in range(layer.iterations):
        attention, slots = step(slots)
    return a @ attention / a.sum(), slots


LITERAL = {
    "self": self_routing,
    "dynamic": dynamic,
    "em": em,
    "variational-bayes": variational_bayes,
    "uncertainty": uncertainty,
    "protocaps": protocaps,
    "star-caps": star_caps,
    "inverted-attention": inverted_attention,
    "slot-attention": slot_attention,
}

import inspect

import pytest
import torch

from capsie_hub import CapsIEError
from capsie_hub.layers.routing import ROUTERS, Router, SelfRouting
from helpers.tiny import random_images, tiny_model

PLACES, TYPES, OUTPUTS = 3, 2, 4


def random_case(kind):
    torch.manual_seed(0)
    layer = kind(PLACES * TYPES, OUTPUTS, 4).double().eval().requires_grad_(False)
    for parameter in layer.parameters():
        parameter.normal_(std=0.6)
    return layer, 0.05 + torch.rand(2, PLACES * TYPES).double(), torch.randn(2, PLACES * TYPES, 4).double()


def by_place(shares):
    weights = shares.mT.unflatten(1, (PLACES, TYPES)).sum(2)
    return weights / weights.sum((1, 2), keepdim=True)


@pytest.mark.parametrize("name", ROUTERS)
def test_routed_weights_are_those_that_made_the_outputs(name, monkeypatch):
    layer, activations, poses = random_case(ROUTERS[name])
    weights = layer.routed_weights(activations, poses, PLACES)
    assert weights.shape == (2, PLACES, OUTPUTS) and weights.min() >= 0
    if name in ("self", "protocaps", "inverted-attention", "slot-attention"):
        torch.testing.assert_close(weights.sum(1), layer(activations, poses)[0])
    if name != "star-caps":  # whose closed gates drop weight
        torch.testing.assert_close(weights.sum(2), by_place(activations.unsqueeze(1))[..., 0])

    used = []
    module = inspect.getmodule(type(layer))
    if name in ("dynamic", "em", "variational-bayes", "uncertainty", "star-caps"):
        summing = "_fit_gaussians" if name in ("em", "uncertainty") else "weighted_sum"
        original = getattr(module, summing)
        monkeypatch.setattr(module, summing, lambda *given: used.append(given[0]) or original(*given))
        layer(activations, poses)
        torch.testing.assert_close(weights, by_place(used[-1] * (activations[:, None] if name == "dynamic" else 1)))


def test_a_router_that_only_routes_gets_the_same_weights_by_removal():
    class Outside(Router):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.inner = SelfRouting(*sizes)

        def route(self, activations, poses):
            return self.inner(activations, poses)

    layer, *capsules = random_case(Outside)
    expected = layer.inner.routed_weights(*capsules, PLACES)
    torch.testing.assert_close(layer.routed_weights(*capsules, PLACES), expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(layer.routed_weights(*capsules, 1)[:, 0], layer(*capsules)[0])


def test_a_subclass_that_routes_otherwise_does_not_inherit_the_weights():
    class Sharper(SelfRouting):
        def route(self, activations, poses):
            return super().route(activations, 3 * poses)

    layer, *capsules = random_case(Sharper)
    torch.testing.assert_close(layer.routed_weights(*capsules, PLACES).sum(1), layer(*capsules)[0], atol=1e-5, rtol=0)


def test_a_models_maps_lie_as_the_picture_does_and_sum_to_its_activations():
    model, images = tiny_model(image_size=64).train(), random_images(3, 64)
    maps = model.capsule_maps(images, batch_size=2)
    assert maps.shape == (3, 4, *model.map_shape[1:]) and model.capsule_maps([]).shape == (0, *maps.shape[1:])
    torch.testing.assert_close(maps.sum((2, 3)), model.activations(images))

    top_right = torch.full(maps.shape[2:], -30.0)
    top_right[0, -1] = 0
    model.projector.primary.activation_norm.register_forward_hook(lambda module, inputs, logits: logits + top_right)
    assert model.capsule_maps(images)[:, :, 0, -1].sum(1).tolist() == pytest.approx([1] * 3)


def test_the_geometric_heads_maps_share_out_each_cells_vote():
    model = tiny_model(projector="geometric", projector_width=32, image_size=64, routed_activations=False)
    images = random_images(2, 64)
    maps = model.capsule_maps(images)
    parts = model.projector.parts(model.features(model.normalize(torch.from_numpy(images))).maps)
    votes = model.masks(images) * parts.confidence.view(2, 4, 4)
    assert maps.shape == (2, 4, 4, 4) and model.capsule_maps(images, crop=True).shape == maps.shape
    torch.testing.assert_close(maps.sum(1), votes / votes.sum((1, 2), keepdim=True))
    assert maps.argmax(1).flatten(1).equal((parts.descriptors @ model.projector.route_weight.T).argmax(2))


def test_a_model_without_capsules_has_no_maps():
    with pytest.raises(CapsIEError, match="no capsules"):
        tiny_model(projector="mlp", projector_width=8, predictor="none").capsule_maps(random_images(1))

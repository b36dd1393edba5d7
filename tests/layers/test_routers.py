"""One suite for every entry of ROUTERS. Self-routing's fast path has its own, in test_routing.py."""

import copy
import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Dirichlet

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.routing import ROUTERS, agreement, routing_penalty
from capsie_train.benchmarks.speed import benchmark_routers
from capsie_train.cli import main
from capsie_train.methods import create_method
from capsie_train.methods.batches import Batch
from capsie_train.recipes import RECIPES
from helpers.literal_routing import LITERAL
from helpers.tiny import random_images, tiny_config, tiny_model
from helpers.tiny_runs import arguments, write_views

INPUTS, OUTPUTS = 6, 3
RANDOM_IN_TRAINING = ("uncertainty", "star-caps")
CHUNKED = ("dynamic", "em", "variational-bayes", "uncertainty", "star-caps", "inverted-attention")

every_router = pytest.mark.parametrize("name", ROUTERS)


def random_case(name, batch=2, values=4, dtype=torch.float64, **options):
    """In eval mode, with no weight left at a start that would hide its term."""
    torch.manual_seed(0)
    layer = ROUTERS[name](INPUTS, OUTPUTS, values, **options).to(dtype).eval()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.6)
    activations = (0.05 + torch.rand(batch, INPUTS, dtype=dtype)).requires_grad_()
    return layer, activations, torch.randn(batch, INPUTS, values, dtype=dtype, requires_grad=True)


def with_gradients(outputs, layer, *capsules):
    loss = sum((output * torch.linspace(-1, 2, output.numel()).view_as(output)).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*capsules, *layer.parameters()])]


def run(layer, *capsules):
    return with_gradients(layer(*capsules), layer, *capsules)


def run_literally(name, layer, activations, poses, **given):
    images = [LITERAL[name](layer, *image, **given) for image in zip(activations, poses, strict=True)]
    return with_gradients([torch.stack(part) for part in zip(*images, strict=True)], layer, activations, poses)


@every_router
def test_values_and_gradients_match_the_literal_equations(name):
    case = random_case(name)
    found = run(*case)
    torch.testing.assert_close(found, run_literally(name, *case), atol=1e-5, rtol=1e-4)
    assert all(gradient.abs().max() > 1e-5 for gradient in found[2:])


@pytest.mark.parametrize("name", [name for name in ROUTERS if hasattr(ROUTERS[name](1, 1), "iterations")])
def test_iterations_can_be_chosen(name):
    case = random_case(name, batch=1, iterations=2)
    torch.testing.assert_close(run(*case), run_literally(name, *case), atol=1e-5, rtol=1e-4)
    assert not torch.allclose(run(*case)[1], run(*random_case(name, batch=1))[1])
    with pytest.raises(CapsIEError, match="iterations is 0"):
        ROUTERS[name](1, 1, iterations=0)


@every_router
def test_gradients_match_finite_differences(name):
    layer, *capsules = random_case(name)
    if name == "star-caps":  # a straight-through gradient is no derivative, so keep the inputs from the gates
        torch.nn.init.zeros_(layer.gate_weight)
    assert torch.autograd.gradcheck(layer, capsules, fast_mode=True)


@every_router
@pytest.mark.parametrize("values", [1, 9, 16])
def test_an_image_gives_the_same_alone_as_in_a_batch(name, values):
    layer, activations, poses = random_case(name, batch=3, values=values)
    routed, routed_poses = layer(activations, poses)
    assert routed_poses.shape == (3, OUTPUTS, values) and routed.min() >= 0
    torch.testing.assert_close(routed.sum(1), torch.ones(3, dtype=torch.float64))
    torch.testing.assert_close(layer(activations[1:2], poses[1:2]), (routed[1:2], routed_poses[1:2]))
    assert layer(activations[:0], poses[:0])[1].shape == (0, OUTPUTS, values)


@every_router
def test_no_gradient_passes_between_images_in_training(name):
    layer, *capsules = random_case(name)
    routed, routed_poses = layer.train()(*capsules)
    for gradient in torch.autograd.grad(routed[0, 0] + routed_poses[0, 0, 0], capsules):
        assert gradient[0].any() and not gradient[1].any()


@every_router
@pytest.mark.parametrize("training", [False, True])
def test_degenerate_capsules_give_finite_values_and_gradients(name, training):
    layer, activations, poses = random_case(name, values=16, dtype=torch.float32)
    same_votes = copy.deepcopy(layer)
    for parameter in same_votes.parameters():
        parameter.data.fill_(0.3)
    lone = torch.eye(2, INPUTS)
    for router in (layer, same_votes):
        for a in (activations * 0, activations * lone, activations):
            for u in (poses * 0, poses * 0 + 1, poses, poses * 1e3):
                found = run(router.train(training), a, u)
                assert all(tensor.isfinite().all() for tensor in found)
                torch.testing.assert_close(found[0].sum(1), torch.ones(2))


@every_router
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_reduced_precision_is_routed_in_fp32(name, dtype):
    layer, *capsules = random_case(name, values=16, dtype=dtype)
    with torch.autocast("cpu", dtype):
        outputs = layer(*capsules)
    assert all(tensor.isfinite().all() for tensor in with_gradients(outputs, layer, *capsules))
    assert all(tensor.isfinite().all() for tensor in run(layer.train(), *capsules))
    torch.testing.assert_close(outputs, layer.eval().float()(*(part.float() for part in capsules)))


def test_star_caps_has_finite_gradients_in_fp16_when_every_route_to_an_output_is_closed():
    layer, *capsules = random_case("star-caps", values=16, dtype=torch.float16)
    layer.gate_weight.data[0] = 0
    layer.gate_bias.data[0] = -0.5
    found = run(layer, *capsules)
    assert not found[1][:, 0].any() and all(tensor.isfinite().all() for tensor in found)
    assert found[-1][0].all()  # the gates can learn to open again


@every_router
def test_only_training_is_random(name):
    layer, *capsules = random_case(name)
    before = torch.get_rng_state()
    evaluated = layer(*capsules)[1]
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(layer.train()(*capsules)[1], evaluated) == (name not in RANDOM_IN_TRAINING)


@pytest.mark.parametrize("name", CHUNKED)
def test_chunks_change_nothing_and_keep_no_votes(name, monkeypatch):
    layer, *capsules = random_case(name, batch=5)

    def run_and_count():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            outputs = layer(*capsules)
        return with_gradients(outputs, layer, *capsules), sum(sizes)

    votes = INPUTS * OUTPUTS * 4
    whole, saved_whole = run_and_count()
    monkeypatch.setattr(agreement, "CPU_CHUNK_VOTES", 2 * votes)
    chunked, saved_chunked = run_and_count()
    torch.testing.assert_close(chunked, whole)
    assert saved_chunked < 5 * votes < saved_whole


def test_the_backward_pass_of_a_chunk_draws_the_same_gates(monkeypatch):
    layer, *capsules = random_case("star-caps", batch=3)
    monkeypatch.setattr(agreement, "CPU_CHUNK_VOTES", 1)
    torch.manual_seed(1)
    recomputed = run(layer.train(), *capsules)
    monkeypatch.setattr(agreement, "checkpoint", lambda route, *given, use_reentrant: route(*given))
    torch.manual_seed(1)
    torch.testing.assert_close(recomputed, run(layer, *capsules))


def test_gates_open_as_often_as_their_logits_say():
    torch.manual_seed(0)
    gates = ROUTERS["star-caps"](1, 1)._gates(torch.tensor([0.2, 0.9]).logit().expand(5000, 2))
    assert gates.unique().tolist() == [0, 1] and gates.mean(0).tolist() == pytest.approx([0.2, 0.9], abs=0.02)


def test_closing_every_gate_stays_finite():
    layer, *capsules = random_case("star-caps", dtype=torch.float32)
    torch.nn.init.constant_(layer.gate_bias, -10)
    found = run(layer, *capsules)
    assert all(tensor.isfinite().all() for tensor in found) and not found[1].any()


def test_uncertainty_trains_on_a_draw_from_its_posterior():
    layer, *capsules = random_case("uncertainty")
    torch.manual_seed(1)
    found = run(layer.train(), *capsules)
    torch.manual_seed(1)
    drawn = Dirichlet(layer.log_concentration.exp()).rsample()
    torch.testing.assert_close(found, run_literally("uncertainty", layer, *capsules, z=drawn), atol=1e-5, rtol=1e-4)


def test_the_penalty_is_the_kl_divergence_from_a_flat_prior():
    layer, plain = random_case("uncertainty")[0], random_case("em")[0]
    entropies = [stats.dirichlet(row).entropy() for row in layer.log_concentration.detach().exp().numpy()]
    expected = -np.mean(entropies) - math.lgamma(OUTPUTS)
    assert routing_penalty(layer).item() == pytest.approx(expected)
    network = torch.nn.ModuleList([layer, plain, copy.deepcopy(layer)])
    assert routing_penalty(network).item() == pytest.approx(2 * expected)
    assert routing_penalty(plain) is None


def test_the_penalty_reaches_the_loss_of_each_model():
    recipe = replace(RECIPES["quick"], model=tiny_config(routing="uncertainty"), extra_capsules=(2,), precision="full")
    method, pixels = create_method(recipe, 0).eval(), torch.from_numpy(random_images(4)).unflatten(0, (2, 2))
    rotations = torch.nn.functional.normalize(torch.randn(2, 2, 4), dim=2)
    batch = Batch(pixels, rotations, torch.zeros(2, 2, 0), torch.zeros(2), 0, 2, 0.0)
    weights = [model.projector.routing.log_concentration for model in method.models]
    loss, metrics = method(batch)
    assert metrics["routing"] == routing_penalty(method.models[0]) and "routing-2" in metrics
    expected = torch.autograd.grad(1e-3 * routing_penalty(method) / 2, weights)
    # In eval mode only the penalty changes when an input's concentrations are all scaled alike.
    for found, wanted in zip(torch.autograd.grad(loss, weights), expected, strict=True):
        torch.testing.assert_close(found.sum(1), wanted.sum(1), atol=0, rtol=0.05)


@every_router
def test_a_model_saves_loads_and_runs_at_half_precision(name, tmp_path):
    model, images = tiny_model(routing=name), random_images(3)
    loaded, expected = CapsIE.from_pretrained(model.save_pretrained(tmp_path)), model.encode(images)
    assert type(loaded.projector.routing) is ROUTERS[name] and expected.poses.shape == (3, 4, 4, 4)
    torch.testing.assert_close(loaded.encode(images), expected, atol=0, rtol=0)
    torch.testing.assert_close(expected.activations.sum(1), torch.ones(3))
    assert copy.deepcopy(loaded).bfloat16().poses(images).isfinite().all()


@every_router
def test_it_traces_for_any_batch_size(name, monkeypatch):
    monkeypatch.setattr(agreement, "CPU_CHUNK_VOTES", 1)
    options = {"iterations": 2} if hasattr(ROUTERS[name](1, 1), "iterations") else {}
    layer, *capsules = random_case(name, batch=5, dtype=torch.float32, **options)
    batch = {0: torch.export.Dim("batch", max=1 << 20)}
    with torch.no_grad():
        program = torch.export.export(layer, tuple(part[:2] for part in capsules), dynamic_shapes=(batch, batch))
        torch.testing.assert_close(program.module()(*capsules), layer(*capsules))
    assert "aten.digamma" not in str(program.graph)  # ONNX has no such operator


def test_pretrain_takes_the_router_from_the_command_line(tmp_path):
    main(arguments(write_views(tmp_path / "data"), tmp_path / "run", 2, "--model.routing", "uncertainty"))
    model = CapsIE.from_pretrained(tmp_path / "run/model")
    assert model.config.routing == "uncertainty" and model.projector.routing.log_concentration.std() > 0
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])["routing"] > 0


def test_the_benchmark_takes_a_step_with_every_router(capsys, monkeypatch):
    monkeypatch.setitem(RECIPES, "paper-32", replace(RECIPES["paper-32"], model=tiny_config()))
    monkeypatch.setattr("capsie_train.benchmarks.speed.ENCODER", "test_resnet")
    monkeypatch.setattr("gc.collect", lambda: None)  # slow, with torch loaded
    results = benchmark_routers(images=4, size=32, capsules=2, repeats=1, device="cpu")
    assert list(results) == list(ROUTERS) == [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    with pytest.raises(SystemExit):
        main(["benchmark", "routers", "--images", "5"])
    assert "even number of images" in capsys.readouterr().err


@every_router
def test_wrong_shapes_are_named(name):
    layer, activations, poses = random_case(name)
    for wrong in ((activations, poses.unflatten(2, (2, 2))), (activations[:1], poses), (activations[0], poses[0])):
        with pytest.raises(CapsIEError, match=r"\(N, 6\) and \(N, 6, 4\)"):
            layer(*wrong)


def test_wrong_settings_are_named():
    with pytest.raises(CapsIEError, match=r"routing is 'EM'.*Choose from: .*\bem,"):
        tiny_config(routing="EM")
    with pytest.raises(CapsIEError, match="has no capsules"):
        tiny_config(routing="em", projector="mlp", predictor="none")
    with pytest.raises(CapsIEError, match="poses are square"):
        ROUTERS["em"](4, 2, 8)

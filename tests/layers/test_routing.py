import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from capsie_hub.layers.predictors import HypernetworkPredictor
from capsie_hub.layers.routing import SelfRouting, self_routing
from capsie_train.benchmarks.plain import PlainHypernetwork, PlainRouting
from helpers.paths import REFERENCE


def random_case(batch, inputs, outputs, values, seed=0, dtype=torch.float64):
    torch.manual_seed(seed)
    layer = SelfRouting(inputs, outputs, values).to(dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    activations = (0.01 + torch.rand(batch, inputs, dtype=dtype)).requires_grad_()
    return layer, activations, torch.randn(batch, inputs, values, dtype=dtype, requires_grad=True)


def outputs_and_gradients(layer, *inputs):
    outputs = layer(*inputs)
    loss = sum((output * torch.linspace(-1, 2, output.numel()).view_as(output)).sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(loss, [*inputs, *layer.parameters()])]


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.values = max(self.values, result.numel())
        return result


def test_matches_the_authors_layer():
    reference = load_file(REFERENCE / "self_routing.safetensors")
    layer = SelfRouting(12, 5).double()
    names = {"route_weight": "w_route", "route_bias": "b_route", "pose_weight": "w_pose"}
    layer.load_state_dict({ours: reference[theirs] for ours, theirs in names.items()})
    found = layer(reference["activations_in"], reference["poses_in"])
    torch.testing.assert_close(found, (reference["activations_out"], reference["poses_out"]), atol=1e-12, rtol=0)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(st.integers(1, 5), st.integers(1, 9), st.integers(1, 4), st.sampled_from([1, 9, 16]), st.integers(1, 2000))
def test_values_and_gradients_match_the_plain_equations_in_any_chunks(batch, inputs, outputs, values, chunk):
    layer, *capsules = random_case(batch, inputs, outputs, values, seed=chunk)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_routing, "CPU_CHUNK_VOTES", chunk)
        found = outputs_and_gradients(layer, *capsules)
    torch.testing.assert_close(found, outputs_and_gradients(PlainRouting(layer), *capsules))
    torch.testing.assert_close(found[0].sum(1), torch.ones(batch, dtype=torch.float64))
    torch.testing.assert_close(layer(capsules[0][:1], capsules[1][:1])[1], found[1][:1])


def test_never_holds_all_votes():
    layer, *capsules = random_case(64, 512, 16, 16, dtype=torch.float32)
    with LargestTensor() as largest:
        outputs_and_gradients(layer, *capsules)
    assert largest.values <= layer.pose_weight.numel() < 64 * 512 * 16 * 16


@pytest.mark.parametrize("activation", [0.0, 1.0])
@pytest.mark.parametrize("pose", [0.0, 1e4])
def test_silent_and_saturated_capsules_stay_finite(activation, pose):
    layer, activations, poses = random_case(2, 6, 3, 16, dtype=torch.float32)
    found = outputs_and_gradients(layer, activations * 0 + activation, poses * 0 + pose)
    assert all(tensor.isfinite().all() for tensor in found)
    torch.testing.assert_close(found[0].sum(1), torch.ones(2))


def test_sums_stay_in_fp32_under_autocast():
    layer, *capsules = random_case(3, 8, 4, 16, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(*capsules)
    torch.testing.assert_close(found, layer(*capsules), atol=0, rtol=0)


def test_starts_with_even_routing():
    _, activations, poses = random_case(2, 6, 4, 16, dtype=torch.float32)
    torch.testing.assert_close(SelfRouting(6, 4)(activations, poses)[0], torch.full((2, 4), 0.25))


def test_hypernetwork_equals_a_matrix_for_each_sample_without_building_one():
    torch.manual_seed(0)
    predictor, poses = HypernetworkPredictor(64), torch.randn(32, 4, 4, 4)
    quaternions = torch.nn.functional.normalize(torch.randn(32, 4))
    with LargestTensor() as largest:
        found = predictor(poses, quaternions)
    assert largest.values < 32 * 64 * 64
    torch.testing.assert_close(found, PlainHypernetwork(predictor)(poses, quaternions), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(predictor(poses, -quaternions), found)

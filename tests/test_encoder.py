"""The encoder's quick paths give what timm's own network gives."""

import pytest
import timm
import torch

from capsie_hub.layers.encoders import backbones as encoders
from capsie_hub.layers.encoders import small_map_conv
from capsie_hub.layers.encoders.winograd import winograd_conv


def pair():
    torch.manual_seed(0)
    ours, plain = encoders.create_encoder("resnet10t"), timm.create_model("resnet10t", num_classes=0)
    for parameter in ours.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # timm starts each block's last norm at zero
    plain.load_state_dict(ours.state_dict())
    return ours.double(), plain.double()


@pytest.mark.parametrize("size", [32, 48, 64])
def test_values_and_gradients(size, monkeypatch):
    monkeypatch.setattr(small_map_conv, "WINOGRAD_IMAGES", 3)
    images, results = torch.randn(3, 3, size, size, dtype=torch.float64, requires_grad=True), []
    for network in pair():
        features = encoders.feature_map(network, images)
        results.append([features, *torch.autograd.grad(features.sin().sum(), [images, *network.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("side", small_map_conv.WINOGRAD_SIDES)
def test_winograd_rounds_little_in_float32(side):
    torch.manual_seed(0)
    features, weight = torch.randn(2, 128, side, side), torch.randn(7, 128, 3, 3)
    exact = torch.conv2d(features.double(), weight.double(), padding=1)
    assert (winograd_conv(features, weight) - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize(("training", "bf16"), [(True, False), (True, True), (False, False)])
def test_winograd_is_only_for_training_in_full_precision(training, bf16, monkeypatch):
    calls = []
    monkeypatch.setattr(small_map_conv, "winograd_conv", lambda *inputs: calls.append(inputs))
    with torch.autocast("cpu", enabled=bf16):
        small_map_conv.SmallMapConv2d(128, 2, 3, padding=1, bias=False).train(training)(torch.zeros(64, 128, 4, 4))
    assert len(calls) == (training and not bf16)


@pytest.mark.parametrize("count", [1, 35])
def test_inference_in_pieces(count, monkeypatch):
    monkeypatch.setattr(encoders, "CACHED_PIXELS", 2 * 64 * 64)
    (ours, plain), images = pair(), torch.randn(count, 3, 64, 64, dtype=torch.float64)
    with torch.no_grad():
        torch.testing.assert_close(encoders.feature_map(ours.eval(), images), plain.eval().forward_features(images))


def test_it_still_traces_and_scripts():
    (ours, plain), images = pair(), torch.randn(2, 3, 64, 64, dtype=torch.float64)
    for converted in (torch.fx.symbolic_trace(ours.eval()), torch.jit.script(ours)):
        torch.testing.assert_close(converted(images), plain.eval()(images))


def test_a_hook_sees_the_whole_batch(monkeypatch):
    monkeypatch.setattr(encoders, "CACHED_PIXELS", 1)
    ours, seen = pair()[0].eval(), []
    ours.layer2.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    with torch.no_grad():
        encoders.feature_map(ours, torch.randn(3, 3, 64, 64, dtype=torch.float64))
    assert seen == [3]


def test_a_batch_norm_can_be_folded_in():
    block, features = (
        pair()[0].eval().layer4[0],
        torch.randn(small_map_conv.PRODUCT_IMAGES, 512, 2, 2, dtype=torch.float64),
    )
    folded = torch.nn.utils.fuse_conv_bn_eval(block.conv2, block.bn2)
    torch.testing.assert_close(folded(features), block.bn2(block.conv2(features)))

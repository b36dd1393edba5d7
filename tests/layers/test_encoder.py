"""Encoders are timm's own networks, and their features are what timm gives."""

import pytest
import timm
import torch

from capsie_hub import CapsIE, Probe
from capsie_hub.layers.encoders import backbones, positions
from helpers.tiny import random_images, tiny_config, tiny_model


def resnet():
    torch.manual_seed(0)
    network = backbones.create_encoder("resnet10t", 64)
    for parameter in network.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)  # timm starts each block's last norm at zero
    return network.double().eval()


def test_the_encoder_is_made_of_timms_own_classes():
    plain = timm.create_model("resnet10t", num_classes=0)
    assert list(map(type, resnet().modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize("count", [1, 35])
@torch.no_grad()
def test_inference_in_pieces(count, monkeypatch):
    monkeypatch.setattr(backbones, "CACHED_PIXELS", 2 * 64 * 64)
    network = resnet()
    images = torch.randn(count, 3, 64, 64, dtype=torch.float64)
    torch.testing.assert_close(backbones.encoder_features(network, images).maps, network.forward_features(images))


@torch.no_grad()
def test_a_hook_sees_the_whole_batch(monkeypatch):
    monkeypatch.setattr(backbones, "CACHED_PIXELS", 1)
    network = resnet()
    seen = []
    network.layer2.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))
    backbones.encoder_features(network, torch.randn(3, 3, 64, 64, dtype=torch.float64))
    assert seen == [3]


@pytest.mark.parametrize(
    ("name", "size", "side"),
    [
        ("test_vit", 48, 3),
        ("test_vit3", 32, 2),  # no class token
        ("vit_small_patch14_reg4_dinov2", 28, 2),  # more prefix tokens than patches
        ("deit_tiny_distilled_patch16_224", 32, 2),
        ("eva02_tiny_patch14_224", 42, 3),
        ("swin_tiny_patch4_window7_224", 64, 2),
    ],
)
def test_transformers_take_other_sizes(name, size, side):
    with torch.device("meta"):
        assert CapsIE(tiny_config(encoder=name, image_size=size)).map_shape[1:] == (side, side)


@torch.no_grad()
def test_a_transformers_features_are_its_tokens():
    model = tiny_model(encoder="test_vit", image_size=48)
    batch = torch.randn(2, 3, 48, 48)
    maps, embedding = model.features(batch)
    torch.testing.assert_close(embedding, model.encoder(batch))
    torch.testing.assert_close(maps[:, :, 1, 2], model.encoder.forward_features(batch)[:, 1 + 3 + 2])


def test_poses_run_only_the_blocks_that_they_read():
    model = tiny_model(encoder="test_vit", blocks=(1, 3))
    images = random_images(3)
    whole = model.encode(images)
    torch.testing.assert_close(whole.embedding, model.encoder(model.normalize(torch.from_numpy(images))))
    model.encoder.blocks[3].register_forward_hook(lambda *_: pytest.fail("the fourth block ran"))
    torch.testing.assert_close(model.poses(images), whole.poses)


@pytest.mark.parametrize("options", [{"features": "primary"}, {"head": "capsule"}, {"finetune": True, "epochs": 1}])
@pytest.mark.parametrize("projector", ["capsule", "geometric"])
def test_probes_on_a_transformer(projector, options):
    model = tiny_model(encoder="test_vit", blocks=(2,), projector=projector, projector_width=32)
    images = random_images(4)
    probe = Probe.fit(model, images, list("abab"), validation=0, progress=False, **{"epochs": 100} | options)
    assert probe.predict(images) == list("abab")


@torch.no_grad()
@pytest.mark.parametrize("shape", [(64, 64), (96, 96), (48, 80), (32, 128)])
def test_positions_that_are_antialiased_on_the_cpu_are_timms(shape):
    encoder = backbones.create_encoder("test_vit", 64).eval()
    images = torch.randn(2, 3, *shape)
    expected = positions.for_any_size(encoder, type(encoder)).forward_features(images)
    encoder = positions.for_any_size(encoder, positions.AntialiasedPositionsViT)
    assert encoder.forward_features(images).equal(expected)

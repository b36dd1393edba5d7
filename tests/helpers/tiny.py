"""Small random models and images, for tests that need no trained weights."""

import functools
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from capsie_hub import CapsIE, CapsIEError, ModelConfig
from capsie_hub.layers.encoders import backbones


def tiny_config(**settings):
    return ModelConfig(**{"encoder": "test_resnet", "image_size": 32, "capsules": 4, "primary_kernel": 1, **settings})


def random_images(count, size=32, seed=0):
    blocks = np.random.default_rng(seed).integers(0, 256, (count, 4, 4, 3), dtype=np.uint8)
    return blocks.repeat(size // 4, 1).repeat(size // 4, 2)


def tiny_model(seed=0, **settings):
    """In eval mode, with batch norm statistics fitted so that different images give clearly different outputs."""
    torch.manual_seed(seed)
    model = CapsIE(tiny_config(**settings))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("route_weight"):
                parameter.normal_(std=0.5)
        for module in model.modules():
            if isinstance(module, torch.nn.modules.batchnorm._BatchNorm):
                module.momentum = 1.0
        model(model.normalize(torch.from_numpy(random_images(16, model.config.image_size, seed=99))))
    return model.eval()


def short_search():
    """A context or decorator for ONNX exports, in which each round of the rotation search takes a second."""
    return mock.patch.multiple("capsie_hub.rotation_search", _ROUNDS=2, _ROUNDS_FOR_LESSER_PEAKS=2)


def skip_offline(function, *args):
    """The function's result. If it needs a backbone that cannot be downloaded, the test is skipped."""
    try:
        return function(*args)
    except CapsIEError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))


class StandInEncoder(nn.Module):
    """What is needed of a transformer. timm's smallest would take most of the time of the test over all flags."""

    cls_token = None
    feature_info = (None, None)

    def __init__(self, name, image_size):
        super().__init__()
        self.stem = nn.Conv2d(3, len(name), 8, stride=8, bias=image_size is not None)
        self.blocks = nn.ModuleList(nn.Linear(len(name), len(name)) for _ in range(2))

    def forward_intermediates(self, images, indices=(), intermediates_only=False, **_):
        tokens = self.stem(images).movedim(1, 3)
        maps = [(tokens := block(tokens).tanh()).movedim(3, 1) for block in self.blocks]
        chosen = [maps[index] for index in indices]
        return chosen if intermediates_only else (maps[-1], chosen)

    def forward_features(self, images):
        return self.forward_intermediates(images)[0]

    def forward_head(self, last, pre_logits):
        return last.mean((2, 3))


def use_stand_in_encoder(monkeypatch):
    """For every name. Its sizes are cached apart from those of the real encoders."""
    for module in ("capsie_hub.layers.encoders.backbones", "capsie_hub.layers.architecture"):
        monkeypatch.setattr(f"{module}.create_encoder", StandInEncoder)
    trial_features = functools.cache(backbones.trial_features.__wrapped__)
    monkeypatch.setattr("capsie_hub.layers.architecture.trial_features", trial_features)

"""Backbones: images in, a feature map out."""

import timm
import torch
from timm.models import ResNet
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.sie_resnet import SIE_RESNET, create_sie_resnet
from capsie_hub.layers.encoders.small_map_conv import runs_eagerly_on_cpu, use_small_map_convs

CACHED_PIXELS = 1 << 16  # of the images whose largest maps fit a CPU's cache together


def create_encoder(name: str) -> nn.Module:
    """An untrained timm backbone without its classifier."""
    if name == SIE_RESNET:
        return create_sie_resnet().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    # timm also takes "hf-hub:" and "local-dir:" names, which would let a config start a download or read files.
    if not name.replace("_", "").isalnum() or not timm.is_model(name):
        raise CapsIEError(f"encoder is {name!r}; it must be an architecture of timm.list_models(), such as 'resnet18'.")
    encoder = timm.create_model(name, pretrained=False, num_classes=0).to(memory_format=torch.channels_last)
    use_small_map_convs(encoder)
    return encoder


def feature_map(encoder: nn.Module, images: Tensor) -> Tensor:
    """(N, 3, S, S) to (N, channels, height, width)."""
    inferring = not (encoder.training or torch.is_grad_enabled())
    if type(encoder) is ResNet and inferring and runs_eagerly_on_cpu(images) and not _is_watched(encoder):
        return _in_pieces(encoder, images)
    features = encoder.forward_features(images)  # type: ignore[operator]
    return features.permute(0, 3, 1, 2) if getattr(encoder, "output_fmt", None) == "NHWC" else features


def _is_watched(network: nn.Module) -> bool:
    """A user's hook expects to see the whole batch, once."""
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in network.modules())


def _in_pieces(resnet: ResNet, images: Tensor) -> Tensor:
    """The early stages have large maps and small weights, so they take a few images at a time; the late, many."""
    count = max(1, CACHED_PIXELS // (images.shape[2] * images.shape[3]))
    early = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)  # type: ignore[arg-type]
    halfway = torch.cat([early(piece) for piece in images.split(count)])
    return torch.cat([resnet.layer4(resnet.layer3(piece)) for piece in halfway.split(16 * count)])  # type: ignore[operator]


def feature_shape(encoder: nn.Module, name: str, image_size: int) -> tuple[int, int, int]:
    """The channels, height and width of the feature map, found by trying a fresh encoder."""
    try:
        with torch.no_grad():
            shape = feature_map(encoder.eval(), torch.zeros(1, 3, image_size, image_size)).shape
    except (RuntimeError, AssertionError) as error:
        raise CapsIEError(f"The encoder {name!r} cannot take {image_size} px ({error}). Change image_size.") from None
    if len(shape) != 4:
        raise CapsIEError(f"The encoder {name!r} gives tokens, not a feature map. Choose one such as 'resnet18'.")
    encoder.train()
    return shape[1], shape[2], shape[3]

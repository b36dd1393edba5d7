"""timm's networks as encoders: building one for an image size, and reading its features."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import timm
import torch
from timm.models import ResNet
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.positions import FullPositionsViT, for_any_size
from capsie_hub.layers.encoders.sie_resnet import SIE_RESNET, create_sie_resnet

CACHED_PIXELS = 1 << 16  # of the images whose largest maps fit a CPU's cache together
_WRONG_SIZE = (RuntimeError, AssertionError, ValueError)  # what timm's layers raise


class Features(NamedTuple):
    maps: Tensor  # (N, channels, height, width); a transformer's patch tokens are laid out as a map
    embedding: Tensor  # (N, D): the mean of a convolutional map, or what a transformer gives its classifier


def create_encoder(name: str, image_size: int | None) -> nn.Module:
    """An untrained timm backbone without its classifier. Without a size, a vision transformer that takes any."""
    if image_size is None:
        encoder = for_any_size(timm.create_model(name, pretrained=False, num_classes=0), FullPositionsViT)
    elif name == SIE_RESNET:
        encoder = create_sie_resnet()
    else:
        encoder = timm.create_model(name, pretrained=False, num_classes=0, **size_arguments(name, image_size))
    return encoder.to(memory_format=torch.channels_last)


def check_encoder_name(name: str) -> None:
    # timm also takes "hf-hub:" and "local-dir:" names, which would let a config start a download or read files.
    if not name.replace("_", "").isalnum() or not timm.is_model(name):
        raise CapsIEError(f"encoder is {name!r}; it must be an architecture of timm.list_models(), such as 'resnet18'.")


@functools.cache
def size_arguments(name: str, image_size: int) -> dict[str, Any]:
    """What timm must be told for this size: nothing, unless the network has weights for each position."""
    check_encoder_name(name)
    errors = []
    choices: list[dict[str, Any]] = [{}, {"img_size": image_size}]
    for arguments in choices:
        try:
            with torch.device("meta"), torch.no_grad():
                network: Any = timm.create_model(name, pretrained=False, num_classes=0, **arguments)
                _check_patches(network, name, image_size)
                network.eval().forward_features(torch.zeros(1, 3, image_size, image_size))
            return arguments
        except CapsIEError:
            raise
        except (*_WRONG_SIZE, TypeError) as error:
            errors.append(error)
    raise CapsIEError(f"The encoder {name!r} cannot take {image_size} px ({errors[0]}). Change image_size.")


def _check_patches(network: nn.Module, name: str, image_size: int) -> None:
    """timm would silently cut the right and bottom edges off every picture."""
    embed = getattr(network, "patch_embed", None)
    if isinstance(embed, timm.layers.PatchEmbed) and embed.img_size == (image_size, image_size):
        patch = embed.patch_size[0]
        if image_size % patch and image_size != network.pretrained_cfg["input_size"][-1]:  # type: ignore[index]
            raise CapsIEError(f"{name!r} has {patch} px patches, which do not divide {image_size}. Change image_size.")


def encoder_features(encoder: Any, images: Tensor, blocks: Sequence[int] = (), *, embed: bool = True) -> Features:
    """The map of the last block, or those of the numbered `blocks` joined. `images` are (N, 3, S, S).

    With `blocks` and without `embed`, the later blocks are not run and the embedding has no columns.
    """
    if blocks:
        wanted = {"indices": [block - 1 for block in blocks], "norm": True, "output_fmt": "NCHW"}
        if not embed:
            maps = encoder.forward_intermediates(images, **wanted, stop_early=True, intermediates_only=True)
            return Features(_joined(maps), images.new_zeros(images.shape[0], 0))
        last, maps = encoder.forward_intermediates(images, **wanted)
        return Features(_joined(maps), encoder.forward_head(last, pre_logits=True))
    last = _in_pieces(encoder, images) if _suits_pieces(encoder, images) else encoder.forward_features(images)
    if isinstance(last, Tensor) and last.ndim == 4:
        maps = last.permute(0, 3, 1, 2) if getattr(encoder, "output_fmt", None) == "NHWC" else last
        return Features(maps, maps.mean((2, 3)))
    tokens = last if isinstance(last, Tensor) else last[0]  # CrossViT has two branches, of which the first is finer
    side = math.isqrt(tokens.shape[1] - getattr(encoder, "num_prefix_tokens", 0))
    maps = tokens[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)
    return Features(maps, encoder.forward_head(last, pre_logits=True))


def pooled(features: Features, side: int) -> Features:
    """With the map averaged down to `side` cells a side, unless that is 0."""
    if side > (largest := min(features.maps.shape[2:])):
        raise CapsIEError(f"map_size is {side}, but the encoder's map has only {largest} cells a side. Lower it.")
    return features._replace(maps=nn.functional.adaptive_avg_pool2d(features.maps, side)) if side else features


def _joined(maps: list[Tensor]) -> Tensor:
    """On the grid of the middle map. A CNN's coarser stages are enlarged, and its finer ones folded into channels."""
    side = maps[len(maps) // 2].shape[2]

    def on_grid(one: Tensor) -> Tensor:
        fold = max(1, round(one.shape[2] / side))
        if one.shape[2] != fold * side:
            one = nn.functional.interpolate(one, (fold * side, fold * side), mode="bilinear")
        return (nn.functional.pixel_unshuffle(one, fold) if fold > 1 else one).permute(0, 2, 3, 1)

    return torch.cat([on_grid(one) for one in maps], dim=3).permute(0, 3, 1, 2)  # channels last


@functools.cache
def trial_features(name: str, encoder_size: int | None, image_size: int, blocks: tuple[int, ...]) -> Features:
    """The features of one blank image, which give the sizes of what follows the encoder. Call it on the meta device."""
    encoder = create_encoder(name, encoder_size).eval()
    depth = len(getattr(encoder, "feature_info", ()))
    if blocks and not (hasattr(encoder, "forward_intermediates") and max(blocks) <= depth):
        raise CapsIEError(f"blocks is {blocks}, but {name!r} has {depth} blocks or stages to read. Leave it out.")
    try:
        with torch.no_grad():
            return encoder_features(encoder, torch.zeros(1, 3, image_size, image_size), blocks)
    except _WRONG_SIZE as error:
        raise CapsIEError(f"The encoder {name!r} cannot take {image_size} px ({error}). Change image_size.") from None


def _suits_pieces(encoder: nn.Module, images: Tensor) -> bool:
    """Compilers and exporters should see the plain network, and a user's hook expects the whole batch, once."""
    if type(encoder) is not ResNet or encoder.training or torch.is_grad_enabled():
        return False
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or type(images) is not Tensor or not images.is_cpu:
        return False
    return not any(layer._forward_hooks or layer._forward_pre_hooks for layer in encoder.modules())


def _in_pieces(resnet: Any, images: Tensor) -> Tensor:
    """The early stages have large maps and small weights, so they take a few images at a time; the late, many."""
    count = max(1, CACHED_PIXELS // (images.shape[2] * images.shape[3]))
    early = nn.Sequential(resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool, resnet.layer1, resnet.layer2)
    halfway = torch.cat([early(piece) for piece in images.split(count)])
    return torch.cat([resnet.layer4(resnet.layer3(piece)) for piece in halfway.split(16 * count)])

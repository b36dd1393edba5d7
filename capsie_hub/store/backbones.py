"""Fetching the weights of a pretrained encoder."""

import os
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from timm.layers import resample_abs_pos_embed
from timm.models import PretrainedCfg
from torch import Tensor

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.encoders.backbones import check_encoder_name, size_arguments
from capsie_hub.store.files import sha256
from capsie_hub.store.hub import reported_as
from capsie_hub.store.zoo import BACKBONES, Backbone

LOCAL_COPY_VARIABLE = "CAPSIE_BACKBONE"
RANDOM_START = "Training can also start from random weights, with --encoder-weights None."
BUNDLED_MODEL = "Or use a model that needs no download: --model capsie-32."
# Parts of transformers' names, and timm's for them. They are replaced in this order.
RENAMED = {
    "embeddings.cls_token": "cls_token",
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "encoder.layer": "blocks",
    "attention.attention": "attn",
    "attention.output.dense": "attn.proj",
    "layer_scale": "ls",
    "lambda1": "gamma",
    "layernorm": "norm",
}


def pretrained_settings(architecture: str, tag: str) -> PretrainedCfg:
    """timm's record of a set of weights, with its input size, mean and std. An empty tag means timm's default."""
    check_encoder_name(architecture)
    tags = [name.partition(".")[2] for name in timm.list_pretrained(f"{architecture}.*")]
    if not tags or (tag and tag not in tags):
        known = ", ".join(tags) or "none"
        raise CapsIEError(f"timm has no weights {tag!r} for {architecture}. It has: {known}. {RANDOM_START}")
    return timm.models.get_pretrained_cfg(f"{architecture}.{tag}" if tag else architecture)  # type: ignore[return-value]


def pretrained_encoder_weights(architecture: str, tag: str, image_size: int | None) -> dict[str, Tensor]:
    """The state dict of timm's `architecture.tag` without its classifier. Positions are fitted to any `image_size`."""
    settings = pretrained_settings(architecture, tag)
    if backbone := BACKBONES.get((architecture, str(settings.tag))):
        return backbone_weights(backbone, image_size, alternative=RANDOM_START)
    name = f"{architecture}.{settings.tag}"
    size = size_arguments(architecture, image_size) if image_size else {}
    remedy = f"Check the connection and the cache in HF_HOME. {RANDOM_START}"
    with reported_as(f"timm's {name} could not be downloaded", remedy), torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=True, num_classes=0, **size).state_dict()


def backbone_weights(
    backbone: Backbone, image_size: int | None, *, alternative: str = BUNDLED_MODEL
) -> dict[str, Tensor]:
    """The pinned file's tensors, as the state dict of timm's VisionTransformer for `image_size`, or its own."""
    tensors = {}
    for name, tensor in load_file(_checked_file(backbone, alternative)).items():
        for theirs, timms in RENAMED.items():
            name = name.replace(theirs, timms)
        tensors[name] = tensor
    del tensors["embeddings.mask_token"]  # only DINOv2's own training reads it
    for name in [name for name in tensors if ".query." in name]:
        parts = [tensors.pop(name.replace("query", part)) for part in ("query", "key", "value")]
        tensors[name.replace("query", "qkv")] = torch.cat(parts)
    if image_size is not None:
        grid = image_size // tensors["patch_embed.proj.weight"].shape[-1]
        tensors["pos_embed"] = resample_abs_pos_embed(tensors["pos_embed"], [grid, grid])
    return tensors


def _checked_file(backbone: Backbone, alternative: str) -> Path:
    address = f"https://huggingface.co/{backbone.repo_id}/resolve/{backbone.revision}/{backbone.file}"
    if local := os.environ.get(LOCAL_COPY_VARIABLE):
        path = Path(local).expanduser()
        path = path / backbone.file if path.is_dir() else path
        remedy = f"Set {LOCAL_COPY_VARIABLE} to a copy of {address}, or unset it."
    else:
        with reported_as(
            f"{backbone.repo_id} ({backbone.size / 1e6:.0f} MB) is not cached and could not be downloaded",
            f"Check the connection, HF_HUB_OFFLINE and the cache in HF_HOME, or download {address} elsewhere, "
            f"and set {LOCAL_COPY_VARIABLE} to that file or its folder. {alternative}",
        ):  # since the revision is a commit, a cached file is found without the network
            path = Path(hf_hub_download(backbone.repo_id, backbone.file, revision=backbone.revision))
        remedy = f"Delete {path.resolve()}, and it will be downloaded again."
    if not path.is_file() or sha256(path) != backbone.sha256:
        raise CapsIEError(f"{path} is missing, or does not have the checksum of {backbone.repo_id}'s weights. {remedy}")
    return path

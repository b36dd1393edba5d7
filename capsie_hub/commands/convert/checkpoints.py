"""Reading the checkpoints that SIE's and EquiCaps' own training code saves."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from capsie_hub.config import PAPER_MODEL, ModelConfig
from capsie_hub.errors import CapsIEError
from capsie_hub.model import CapsIE
from capsie_hub.store.checkpoint import first_non_finite
from capsie_hub.store.storage import describe_mismatch

SIE = replace(PAPER_MODEL, projector="split")
EQUICAPS = replace(SIE, projector="capsule", predictor="matrix")
STRIDE = 32

# How our keys begin, and how theirs do.
PREFIXES = {
    "encoder.": "backbone.",
    "projector.invariant.": "projector_inv.",
    "projector.equivariant.": "projector_equi.",
    "predictor.weight": "predictor.hypernet.net.0.weight",
    "projector.primary.activation_conv.": "projector.conv_a.",
    "projector.primary.activation_norm.": "projector.bn_a.",
    "projector.primary.pose_conv.": "projector.conv_pose.",
    "projector.primary.pose_norm.": "projector.bn_pose.",
    "projector.routing.pose_weight": "projector.fc.W1",
    "projector.routing.route_weight": "projector.fc.W2",
    "projector.routing.route_bias": "projector.fc.b2",
}
# Views of our tensors in their layout. Copying into such a view converts.
LAYOUTS: dict[str, Callable[[Tensor], Tensor]] = {
    "predictor.weight": lambda weight: weight.flatten(1).T,  # (output * input, component)
    "projector.routing.pose_weight": lambda weight: weight.flatten(1, 2),
    "projector.routing.route_bias": lambda bias: bias[None, None],
}


def convert_checkpoint(path: str | Path) -> CapsIE:
    """The model in an SIE or EquiCaps checkpoint, in eval mode. The file's online probes and optimiser are dropped."""
    path = Path(path).expanduser()
    theirs = _read_weights(path)
    kind, config = _recognise(theirs, path)
    with torch.device("meta"):  # no memory is taken until the file is known to fit
        expected = _in_their_terms(CapsIE(config))
    if problems := describe_mismatch(_shapes(theirs), _shapes(expected)):
        raise CapsIEError(f"{path} is like an {kind} checkpoint, but these keys do not fit: {problems}.")
    if broken := first_non_finite(theirs):
        raise CapsIEError(f"{broken} in {path} holds NaN or infinity. Convert an earlier checkpoint.")
    with torch.random.fork_rng(devices=[]):
        model = CapsIE(config)
    for name, tensor in _in_their_terms(model).items():
        tensor.copy_(theirs[name])
    return model.eval()


def _read_weights(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is no file. Pass the .pth that SIE's or EquiCaps' training saved.")
    with path.open("rb") as file:
        try:
            saved = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # on a damaged file the unpickler raises errors of almost any type
            raise CapsIEError(
                f"{path} is truncated, is no PyTorch checkpoint, or holds objects other than tensors and plain "
                "values, which are not loaded since they could run code. Download it again, or save only its weights."
            ) from None
    if isinstance(saved, Mapping) and isinstance(saved.get("model"), Mapping):
        saved = saved["model"]
    if not isinstance(saved, Mapping):
        raise CapsIEError(f"{path} holds a {type(saved).__name__}. Pass a checkpoint that holds a state dict.")
    if others := [str(name) for name, value in saved.items() if not isinstance(value, Tensor)]:
        raise CapsIEError(f"{path} is no SIE or EquiCaps checkpoint: these keys hold no tensor: {_some(others)}.")
    weights = {str(name).removeprefix("module."): tensor for name, tensor in saved.items()}
    return {name: tensor.detach() for name, tensor in weights.items() if not name.startswith("evaluator.")}


def _recognise(weights: Mapping[str, Tensor], path: Path) -> tuple[str, ModelConfig]:
    """The kind, and the sizes that its keys show. Where the telling key is amiss, the published sizes."""
    try:
        if any(name.startswith(("projector_inv.", "projector_equi.")) for name in weights):
            first = weights.get("projector_equi.0.bias")
            return "SIE", SIE if first is None else replace(SIE, projector_width=first.numel())
        if any(re.match(r"projector\.(fc|conv_a|conv_pose)\.", name) for name in weights):
            routes = weights.get("projector.fc.W2")
            if routes is None or routes.ndim != 3 or not routes.numel():
                return "EquiCaps", EQUICAPS
            inputs, capsules, values = routes.shape
            size = STRIDE * math.isqrt(inputs // capsules)
            return "EquiCaps", replace(EQUICAPS, capsules=capsules, pose_size=math.isqrt(values), image_size=size)
    except CapsIEError as error:
        raise CapsIEError(f"The projector in {path} has sizes that no model here can have: {error}") from None
    if {"conv1.weight", "layer1.0.conv1.weight"} <= {name.removeprefix("backbone.") for name in weights}:
        raise CapsIEError(
            f"{path} holds a ResNet without a projector, as SIE's final_weights.pth does. Convert the model.pth that "
            "the same training run saved."
        )
    unknown = [name for name in weights if not name.startswith("backbone.")] or list(weights)
    raise CapsIEError(
        f"{path} is no SIE or EquiCaps checkpoint: it has neither projector_equi.* nor projector.fc.* keys. "
        f"Its keys: {_some(unknown) or 'none'}."
    )


def _in_their_terms(model: CapsIE) -> dict[str, Tensor]:
    views = {}
    for name, tensor in model.state_dict().items():
        ours = next(prefix for prefix in PREFIXES if name.startswith(prefix))
        views[PREFIXES[ours] + name.removeprefix(ours)] = LAYOUTS[name](tensor) if name in LAYOUTS else tensor
    return views


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

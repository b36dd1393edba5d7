"""Reading the checkpoints that SIE's and EquiCaps' own training code saves."""

import math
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
    config = _recognise(theirs, path)
    with torch.device("meta"):  # no memory is taken until the file is known to fit
        expected = _in_their_terms(CapsIE(config))
    if problems := describe_mismatch(_shapes(theirs), _shapes(expected)):
        raise CapsIEError(f"{path} is like an SIE or EquiCaps checkpoint, but these keys do not fit: {problems}.")
    if broken := first_non_finite(theirs):
        raise CapsIEError(f"{broken} in {path} holds NaN or infinity. Convert an earlier checkpoint.")
    with torch.random.fork_rng(devices=[]):
        model = CapsIE(config)
    for name, tensor in _in_their_terms(model).items():
        tensor.copy_(theirs[name])
    return model.eval()


def _read_weights(path: Path) -> dict[str, Tensor]:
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
    if not isinstance(saved, Mapping) or not all(isinstance(value, Tensor) for value in saved.values()):
        raise CapsIEError(f"{path} is no SIE or EquiCaps checkpoint: it holds no state dict, alone or as 'model'.")
    weights = {str(name).removeprefix("module."): tensor for name, tensor in saved.items()}
    return {name: tensor.detach() for name, tensor in weights.items() if not name.startswith("evaluator.")}


def _recognise(weights: Mapping[str, Tensor], path: Path) -> ModelConfig:
    """The kind and its sizes, from one telling key."""
    try:
        if (first := weights.get("projector_equi.0.bias")) is not None:
            return replace(SIE, projector_width=first.numel())
        if (routes := weights.get("projector.fc.W2")) is not None and routes.ndim == 3 and routes.numel():
            inputs, capsules, values = routes.shape
            size = STRIDE * math.isqrt(inputs // capsules)
            return replace(EQUICAPS, capsules=capsules, pose_size=math.isqrt(values), image_size=size)
    except CapsIEError as error:
        raise CapsIEError(f"The projector in {path} has sizes that no model here can have: {error}") from None
    raise CapsIEError(
        f"{path} has neither SIE's projector (projector_equi.0.bias) nor EquiCaps' (projector.fc.W2). "
        "SIE's final_weights.pth has none. Convert the model.pth that the same training run saved."
    )


def _in_their_terms(model: CapsIE) -> dict[str, Tensor]:
    views = {}
    for name, tensor in model.state_dict().items():
        ours = next(prefix for prefix in PREFIXES if name.startswith(prefix))
        views[PREFIXES[ours] + name.removeprefix(ours)] = LAYOUTS[name](tensor) if name in LAYOUTS else tensor
    return views


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}

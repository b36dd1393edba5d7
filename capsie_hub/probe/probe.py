"""A model with a supervised head."""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import compress
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Images
from capsie_hub.inference import model_batches, run_batches
from capsie_hub.model import CapsIE, checked_model
from capsie_hub.precision import resolve_device
from capsie_hub.probe.features import CAPSULE_GRID, read_features
from capsie_hub.probe.fitting import seeded
from capsie_hub.probe.heads import HeadKind, create_head
from capsie_hub.probe.labels import Task, as_list, from_json, guess_task
from capsie_hub.probe.losses import CAPSULE_LOSSES, CapsuleLoss, Loss, standard_loss
from capsie_hub.probe.targets import Classes, Numbers
from capsie_hub.probe.training import finetune_copy, fit_head, hold_out
from capsie_hub.store.checkpoint import first_non_finite, load_model
from capsie_hub.store.storage import RESTORE, read_manifest, write_folder

Features = Literal["embedding", "activations", "poses", "primary"]

BATCH = 64


class Probe:
    """Made by `Probe.fit` or `Probe.from_pretrained`. `validation` holds the scores on the examples held out.

    After a fit to classes, `held_out` holds the true and the predicted class of each of those. It is not saved.
    """

    def __init__(
        self, model: CapsIE, head: nn.Module, targets: Classes | Numbers, layout: dict[str, Any], validation: dict
    ) -> None:
        self.model = model
        self.validation = validation
        self.held_out: list[tuple[Hashable, Hashable]] = []
        self._head = head
        self._targets = targets
        self._layout = layout

    @classmethod
    def fit(
        cls,
        model: CapsIE,
        images: Images,
        labels: Iterable[Any],
        *,
        second: Images | None = None,
        crop: bool = False,
        task: Task | None = None,
        features: Features | None = None,
        head: HeadKind = "linear",
        loss: CapsuleLoss | None = None,
        finetune: bool = False,
        epochs: int | None = None,
        learning_rate: float | None = None,
        validation: float = 0.2,
        seed: int = 0,
        progress: bool = True,
    ) -> "Probe":
        """Learn one label for each image, or for each pair of `images` and `second`. `model` is left as it was.

        Floats and rows of numbers are regressed and any other labels are classes, unless `task` says otherwise.
        `features` is the embedding by default, and the primary capsules for the capsule head.
        `loss` gives the capsule head the margin or the spread loss in place of the cross entropy.
        `finetune` goes on to train a copy of the model, and `epochs` and `learning_rate` then apply to that.
        """
        model = checked_model(model)
        labels = as_list(labels)
        task = task or guess_task(labels)
        features = features or ("primary" if head == "capsule" else "embedding")
        _check_choices(task, features, head)
        _check_numbers(len(labels), epochs, learning_rate, validation)
        feature = _feature_name(features, head)
        criterion = _named_loss(loss, head)
        with seeded(seed):
            kind = Classes.of(labels) if task == "classification" else Numbers.of(labels)
            targets = kind.encode(labels)
            sides: list[Iterable[Tensor]] = [
                _pixels(model, side, crop) for side in (images, second) if side is not None
            ]
            if finetune:
                sides = [list(side) for side in sides]
            inputs = _extract(model, feature, sides, len(labels), progress)
            held = hold_out(targets, validation)

            shared: dict[str, Any] = {"loss": criterion, "progress": progress}
            options: dict[str, Any] = shared | {"epochs": epochs, "learning_rate": learning_rate}
            frozen: dict[str, Any] = {"device": model.device, **(shared if finetune else options)}
            network = fit_head(head, inputs[~held], targets[~held], kind.outputs, **frozen)
            checked = inputs[held]
            if finetune:
                pixels = torch.stack([torch.cat(list(side)) for side in sides], dim=1)
                del sides
                model = finetune_copy(model, feature, network, pixels[~held], targets[~held], **options)
                if held.any():
                    checked = _extract(model, feature, [side.split(BATCH) for side in pixels[held].unbind(1)])

            probe = cls(model, network, kind, {"features": features, "head": head, "shape": [*inputs.shape[1:]]}, {})
            if held.any():
                outputs = probe._outputs(checked)
                probe.validation = kind.score(outputs, targets[held]) | {"examples": int(held.sum())}
                if isinstance(kind, Classes):
                    probe.held_out = list(zip(compress(labels, held.tolist()), kind.decode(outputs), strict=True))
                if not finetune:  # a head is cheap, so the final one learns from every example
                    probe._head = fit_head(head, inputs, targets, kind.outputs, **frozen)
        if progress and probe.validation:
            tqdm.write("Validation: " + ", ".join(f"{name} {round(v, 3)}" for name, v in probe.validation.items()))
        return probe

    @property
    def classes(self) -> list[Hashable]:
        """In the order of the columns of `probabilities`. Assign a list of the same length to rename them."""
        return list(self._classifier().classes)

    @classes.setter
    def classes(self, names: Iterable[Hashable]) -> None:
        renamed = as_list(names)
        count = self._classifier().outputs
        if len(renamed) != count or (kind := Classes.of(renamed)).outputs != count:
            raise CapsIEError(f"This probe has {count} classes. Give as many different names.")
        self._targets = kind

    def predict(self, images: Images, *, second: Images | None = None, crop: bool = False) -> list[Any] | Tensor:
        """A list of the labels as they were given; or, for numbers, a float32 tensor of shape (N,) or (N, D)."""
        return self._targets.decode(self._run(images, second, crop))

    def probabilities(self, images: Images, *, second: Images | None = None, crop: bool = False) -> Tensor:
        """(N, classes)"""
        self._classifier()
        return self._run(images, second, crop).softmax(1)

    def score(
        self, images: Images, labels: Iterable[Any], *, second: Images | None = None, crop: bool = False
    ) -> dict[str, float]:
        """Accuracy and chance, or R^2 and the mean absolute error, on examples of your choice."""
        if not (labels := as_list(labels)):
            raise CapsIEError("labels is empty. Give at least one image and its label.")
        targets = self._targets.encode(labels)
        return self._targets.score(self._run(images, second, crop, len(labels)), targets)

    def save_pretrained(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the head together with its model, so that it outlives any change of those weights elsewhere."""
        fields = {
            "model": self.model.config.to_dict(),
            "probe": self._layout | self._targets.describe(),
            "validation": {name: value for name, value in self.validation.items() if math.isfinite(value)},
        }
        tensors = self.model.state_dict() | _parts(self._head, self._targets).state_dict(prefix="probe.")
        return write_folder(folder, "probe", fields, tensors, overwrite=overwrite)

    @classmethod
    def from_pretrained(cls, folder: str | Path, *, device: str | torch.device = "cpu") -> "Probe":
        """The probe that `save_pretrained` wrote, with its model on `device`."""
        target = resolve_device(device)
        manifest = read_manifest(folder, "probe")
        stored = manifest.field("probe", dict)
        try:
            with torch.device("meta"):  # no memory is taken until the files are known to fit
                head, kind = _rebuild(stored)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise CapsIEError(f"{manifest.path} is damaged: it describes no probe ({error}). {RESTORE}") from None
        parts = _parts(head, kind)
        shapes = {name: tensor.shape for name, tensor in parts.state_dict(prefix="probe.").items()}
        model, tensors = load_model(CapsIE, manifest, shapes)
        blank = _extract(model, _feature_name(stored["features"], stored["head"]), [[]])
        if first_non_finite(tensors) or list(blank.shape[2:]) != stored["shape"][1:]:
            raise CapsIEError(f"The head in {folder} holds NaN, or does not fit the model saved with it. {RESTORE}")
        parts.load_state_dict({name.removeprefix("probe."): v.float() for name, v in tensors.items()}, assign=True)
        layout = {name: stored[name] for name in ("features", "head", "shape")}
        return cls(model.to(target), head.to(target), kind, layout, manifest.field("validation", dict))

    def _classifier(self) -> Classes:
        if not isinstance(self._targets, Classes):
            raise CapsIEError("This probe predicts numbers and has no classes. Fit with task='classification'.")
        return self._targets

    def _run(self, images: Images, second: Images | None, crop: bool, labels: int | None = None) -> Tensor:
        views = self._layout["shape"][0]
        if (second is not None) != (views == 2):
            advice = "pairs of views. Pass the other view as" if views == 2 else "single views. Leave out"
            raise CapsIEError(f"This probe was fitted on {advice} second.")
        sides = [_pixels(self.model, side, crop) for side in (images, second) if side is not None]
        feature = _feature_name(self._layout["features"], self._layout["head"])
        return self._outputs(_extract(self.model, feature, sides, labels))

    @torch.no_grad()
    def _outputs(self, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return torch.empty(0, self._targets.outputs)
        device = next(self._head.parameters()).device
        return torch.cat([self._head(part.to(device)).cpu() for part in inputs.split(BATCH)])


def _feature_name(features: str, head: str) -> str:
    return CAPSULE_GRID if head == "capsule" else features


def _parts(head: nn.Module, targets: nn.Module) -> nn.Module:
    return nn.ModuleDict({"head": head, "targets": targets})


def _rebuild(stored: dict[str, Any]) -> tuple[nn.Module, Classes | Numbers]:
    if stored["head"] not in get_args(HeadKind) or stored["features"] not in get_args(Features):
        raise ValueError("unknown head or features")
    is_classifier = "classes" in stored
    kind = Classes([*map(from_json, stored["classes"])]) if is_classifier else Numbers(tuple(stored["label_shape"]))
    return create_head(stored["head"], stored["shape"], kind.outputs), kind


def _pixels(model: CapsIE, images: Images, crop: bool) -> Iterator[Tensor]:
    return (batch.pixels for batch in model_batches(model, images, crop=crop))


def _extract(
    model: CapsIE, feature: str, sides: Iterable[Iterable[Tensor]], labels: int | None = None, progress: bool = False
) -> Tensor:
    """(N, views, ...): the feature of each side's images."""

    def read(model: CapsIE, batch: Tensor) -> list[Tensor]:
        if not (found := read_features(model, batch, [feature])):
            lacking = "primary capsules" if feature in ("primary", CAPSULE_GRID) else feature
            raise CapsIEError(f"This model has no {lacking}. Use features='embedding' with a linear or MLP head.")
        return [found[feature]]

    views = []
    for side in sides:
        batches = math.ceil((labels or 0) / BATCH)
        shown = tqdm(side, "Encoding", batches, leave=False, unit="batch", disable=None if progress else True)
        views.append(cast(Tensor, run_batches(model, shown, read)[0]))
        if len(views[-1]) != len(views[0]):
            raise CapsIEError(f"images holds {len(views[0])} images and second {len(views[-1])}. Pass equally many.")
        if labels not in (None, len(views[0])):
            raise CapsIEError(f"There are {len(views[0])} images and {labels} labels. Give one label for each image.")
    return torch.stack(views, dim=1)


def _check_choices(task: str, features: str, head: str) -> None:
    for name, value, kind in (("task", task, Task), ("features", features, Features), ("head", head, HeadKind)):
        if value not in get_args(kind):
            raise CapsIEError(f"{name} is {value!r}. Choose from: {', '.join(get_args(kind))}.")
    if head == "capsule" and (task, features) != ("classification", "primary"):
        raise CapsIEError("The capsule head routes the primary capsules to classes. For other uses, pass head='mlp'.")


def _named_loss(loss: CapsuleLoss | None, head: str) -> Loss:
    if loss is None:
        return standard_loss
    if loss not in get_args(CapsuleLoss):
        raise CapsIEError(f"loss is {loss!r}. Choose from: {', '.join(CAPSULE_LOSSES)}; or leave it out.")
    if head != "capsule":
        raise CapsIEError(f"The {loss} loss compares the activations of class capsules. Pass head='capsule'.")
    return CAPSULE_LOSSES[loss]


def _check_numbers(examples: int, epochs: int | None, learning_rate: float | None, validation: float) -> None:
    if examples < 2:
        raise CapsIEError(f"labels holds {examples} labels. Give at least two images, each with its label.")
    if epochs is not None and not (isinstance(epochs, Integral) and epochs >= 1):
        raise CapsIEError(f"epochs is {epochs!r}. Give a whole number, 1 or more.")
    if learning_rate is not None and not (isinstance(learning_rate, Real) and 0 < learning_rate < math.inf):
        raise CapsIEError(f"learning_rate is {learning_rate!r}. Give a number above 0.")
    if not (isinstance(validation, Real) and 0 <= validation < 1):
        raise CapsIEError(f"validation is {validation!r}. Give the share to hold out, from 0 to below 1.")

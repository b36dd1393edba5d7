"""A model with a supervised head."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping
from itertools import compress
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from tqdm import tqdm

from capsie_hub.errors import CapsIEError
from capsie_hub.layers.precision import resolve_device
from capsie_hub.layers.projector import CAPSULE_GRID
from capsie_hub.matching.provenance import WeightSample, was_cropped
from capsie_hub.model import CapsIE, Views, checked_model
from capsie_hub.probe.columns import Columns, Period, Targets, encode_labels, read_labels, stored_targets, targets_for
from capsie_hub.probe.features import BATCH, Extracted, extract, read_sides
from capsie_hub.probe.heads import HeadKind, create_head
from capsie_hub.probe.labels import Task, as_list
from capsie_hub.probe.targets import Classes
from capsie_hub.probe.training import (
    CAPSULE_LOSSES,
    CapsuleLoss,
    Settings,
    finetune_copy,
    fit_head,
    seeded,
    standard_loss,
)
from capsie_hub.probe.validation import held_examples, read_groups
from capsie_hub.store.checkpoint import first_non_finite, load_model, stored_config
from capsie_hub.store.storage import RESTORE, read_manifest, write_folder

Features = Literal["embedding", "activations", "poses", "primary"]
FINDER = "finder."  # how the names of its stored tensors begin


class Probe:
    """A supervised head on a model's features, made by `Probe.fit` or `Probe.from_pretrained`.

    Wherever a probe takes images, it also takes what `model.extract` or `model.encode` returned for them.

    Attributes:
        model: The model under the head. Once its weights change, the probe refuses to work.
        crop: Whether images are cropped to their object, as they were for the fit.
        finder: The model that finds those crops. Fine-tuning spoils the masks, so it is the one from before.
        validation: The scores on the examples that were held out.
        held_out: After a fit to classes, the true and the predicted class of each of those. It is not saved.
        held_out_groups: The groups that were held out. It is not saved.

    Example:
        >>> from capsie_hub.samples import load_samples
        >>> chair, fan = (load_samples()[name].images for name in ("chair", "fan"))
        >>> model = CapsIE.from_pretrained("capsie-16")
        >>> probe = Probe.fit(model, [*chair[:4], *fan[:4]], ["chair"] * 4 + ["fan"] * 4, progress=False)
        >>> Probe.from_pretrained(probe.save_pretrained("saved")).predict([fan[9], chair[9]])
        ['fan', 'chair']
        >>> probe.probabilities(fan[9]).shape, probe.score(fan[8:10], ["fan", "fan"])["accuracy"]
        (torch.Size([1, 2]), 1.0)
    """

    def __init__(self, model: CapsIE, head: nn.Module, targets: Targets, layout: dict[str, Any]) -> None:
        self.model = self.finder = model
        self.crop: bool | None = None
        self.validation: dict[str, float] = {}
        self.held_out: list[tuple[Hashable, Hashable]] = []
        self.held_out_groups: list[Hashable] = []
        self._weights = WeightSample(model)
        self._head = head
        self._targets = targets
        self._layout = layout

    @classmethod
    def fit(
        cls,
        model: CapsIE,
        images: Views,
        labels: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        second: Views | None = None,
        crop: bool | None = None,
        task: Task | None = None,
        period: Period = None,
        groups: Iterable[Hashable] | None = None,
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
        """Learn one label for each image, or for each pair of images.

        Args:
            model: The model whose features are read. It is left as it was.
            images: The examples.
            labels: One for each image, or a mapping from the names of several columns to their labels.
            second: The other view of each pair, for labels that belong to two views.
            crop: Crop each image to its object, now and in later calls. Features keep the setting that made them.
            task: By default, floats and rows of numbers are regressed, and any other labels are classes.
            period: Makes the labels angles that wrap round, as in 360 for degrees. A mapping gives it by column.
            groups: Each example's object or session. Validation holds a group out whole, or not at all.
            features: By default the embedding, or the primary capsules for the capsule head.
            head: The network on top of the features.
            loss: For the capsule head, the margin or the spread loss in place of the cross entropy.
            finetune: After the head, also train a copy of the model.
            epochs: Passes over the examples; with `finetune`, those of the fine-tuning.
            learning_rate: Adam's learning rate; with `finetune`, that of the fine-tuning.
            validation: The share of each class to hold out and score.
            seed: Chooses the held-out examples and the order of training.
            progress: Show progress bars and the validation score.

        Returns:
            The fitted probe.
        """
        if crop is None:
            crop = isinstance(images, Extracted) and bool(was_cropped(images.embedding))
        model = untuned = checked_model(model)
        heading = str(getattr(labels, "name", ""))  # of a data frame's column
        labels, count = read_labels(labels)
        features = features or ("primary" if head == "capsule" else "embedding")
        _check_numbers(count, epochs, learning_rate, validation)
        _check_choices(features, head, task, loss)
        feature = _feature_name(features, head)
        with seeded(seed):
            kind = targets_for(labels, task, period, heading)
            if head == "capsule" and not (features == "primary" and isinstance(kind, Classes)):
                raise CapsIEError("The capsule head routes primary capsules to classes. Otherwise pass head='mlp'.")
            targets = encode_labels(kind, labels)
            groups = None if groups is None else read_groups(groups, count)
            columns = kind.targets(targets).values() if isinstance(kind, Columns) else [targets]
            held = held_examples(
                [column for column in columns if not column.is_floating_point()], count, validation, groups
            )
            sides: list[Any] = read_sides(model, images, second, crop, finder=model)
            if finetune:
                if any(isinstance(side, Extracted) for side in sides):
                    raise CapsIEError("Fine-tuning needs the images themselves, not their features. Give the images.")
                sides = [list(side) for side in sides]
            inputs = extract(model, feature, sides, count, progress)

            criterion = kind.loss if isinstance(kind, Columns) else CAPSULE_LOSSES[loss] if loss else standard_loss
            settings = Settings(epochs or 0, learning_rate or 0, loss=criterion, progress=progress)
            for_head = Settings(loss=criterion, progress=progress) if finetune else settings
            network = fit_head(head, inputs[~held], targets[~held], kind.outputs, model.device, for_head)
            checked = inputs[held]
            if finetune:
                pixels = torch.stack([torch.cat(list(side)) for side in sides], dim=1)
                del sides
                model = finetune_copy(model, feature, network, pixels[~held], targets[~held], settings)
                if held.any():
                    checked = extract(model, feature, [side.split(BATCH) for side in pixels[held].unbind(1)])

            probe = cls(model, network, kind, {"features": features, "head": head, "shape": [*inputs.shape[1:]]})
            probe.crop = crop
            if finetune and model.projector.finds_object:
                probe.finder = copy.deepcopy(untuned)
            if held.any():
                outputs = probe._outputs(checked)
                probe.validation = kind.score(outputs, targets[held]) | {"examples": int(held.sum())}
                probe.held_out_groups = list(dict.fromkeys(compress(groups or [], held.tolist())))
                if isinstance(kind, Classes):
                    probe.held_out = list(zip(compress(labels, held.tolist()), kind.decode(outputs), strict=True))
                if not finetune:  # a head is cheap, so the final one learns from every example
                    probe._head = fit_head(head, inputs, targets, kind.outputs, model.device, settings)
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

    def predict(self, images: Views, *, second: Views | None = None, crop: bool | None = None) -> Any:
        """Predict the label of each image.

        Args:
            images: The images to label.
            second: The other view of each pair, if the probe was fitted on pairs.
            crop: Overrides the probe's setting, for example for pictures that are cropped already.

        Returns:
            A list of classes as they were given, or for numbers a float32 tensor of shape (N,) or (N, D). After a
            fit to named columns, a dict with one of those for each.
        """
        return self._targets.decode(self._run(images, second, crop))

    def probabilities(self, images: Views, *, second: Views | None = None, crop: bool | None = None) -> Tensor:
        """The (N, classes) probabilities, in the order of `classes`. The arguments are those of `predict`."""
        self._classifier()
        return self._run(images, second, crop).softmax(1)

    def score(
        self,
        images: Views,
        labels: Iterable[Any] | Mapping[str, Iterable[Any]],
        *,
        second: Views | None = None,
        crop: bool | None = None,
    ) -> dict[str, float]:
        """Score the probe on examples of your choice.

        Args:
            images: The examples. `second` and `crop` are as for `predict`.
            labels: Their true labels, in the form that `fit` was given.

        Returns:
            The accuracy and chance, or R^2 and the mean absolute error.
        """
        labels, count = read_labels(labels)
        if not count:
            raise CapsIEError("labels is empty. Give at least one image and its label.")
        targets = encode_labels(self._targets, labels)
        return self._targets.score(self._run(images, second, crop, count), targets)

    def save_pretrained(self, folder: str | Path, *, overwrite: bool = False) -> Path:
        """Write the head together with its model, so that it outlives any change of those weights elsewhere.

        Args:
            folder: Where to write. It is made if need be.
            overwrite: Replace a probe that is already there.

        Returns:
            The folder, for `Probe.from_pretrained`.
        """
        self._weights.check(self.model, "probe")
        has_finder = bool(self.crop) and self.finder is not self.model
        fields = {
            "model": self.model.config.to_dict(),
            "probe": self._layout | self._targets.describe() | {"crop": self.crop, "has_finder": has_finder},
            "validation": {name: value for name, value in self.validation.items() if math.isfinite(value)},
        }
        tensors = self.model.state_dict() | _parts(self._head, self._targets).state_dict(prefix="probe.")
        tensors |= self.finder.state_dict(prefix=FINDER) if has_finder else {}
        return write_folder(folder, "probe", fields, tensors, overwrite=overwrite)

    @classmethod
    def from_pretrained(cls, folder: str | Path, *, device: str | torch.device = "cpu") -> "Probe":
        """Open a probe that any release saved.

        Args:
            folder: The folder that `save_pretrained` wrote.
            device: Where its model and head run.

        Returns:
            The probe, with its own copy of the model.
        """
        target = resolve_device(device)
        manifest = read_manifest(folder, "probe")
        stored = manifest.field("probe", dict)
        try:
            _check_choices(stored["features"], stored["head"])
            with torch.device("meta"):  # no memory is taken until the files are known to fit
                kind = stored_targets(stored)
                head = create_head(stored["head"], stored["shape"], kind.outputs)
        except (LookupError, TypeError, ValueError, RuntimeError) as error:
            raise CapsIEError(f"{manifest.path} is damaged: it describes no probe ({error}). {RESTORE}") from None
        parts = _parts(head, kind)
        with torch.device("meta"):
            finder = CapsIE(stored_config(manifest)).state_dict() if stored.get("has_finder") else {}
        shapes = {name: tensor.shape for name, tensor in parts.state_dict(prefix="probe.").items()}
        shapes |= {FINDER + name: tensor.shape for name, tensor in finder.items()}
        model, tensors = load_model(CapsIE, manifest, shapes)
        blank = extract(model, _feature_name(stored["features"], stored["head"]), [[]])
        if first_non_finite(tensors) or list(blank.shape[2:]) != stored["shape"][1:]:
            raise CapsIEError(f"The head in {folder} holds NaN, or does not fit the model saved with it. {RESTORE}")
        finder = {name: tensors.pop(FINDER + name) for name in finder}
        parts.load_state_dict({name.removeprefix("probe."): v.float() for name, v in tensors.items()}, assign=True)
        layout = {name: stored[name] for name in ("features", "head", "shape")}
        probe = cls(model.to(target), head.to(target), kind, layout)
        probe.validation = manifest.field("validation", dict)
        probe.crop = stored.get("crop")  # unknown before version 3
        if finder:
            probe.finder = copy.deepcopy(model)
            probe.finder.load_state_dict(finder)
        return probe

    def _classifier(self) -> Classes:
        if not isinstance(self._targets, Classes):
            raise CapsIEError(
                "This probe predicts numbers or named columns. For classes and their probabilities, fit one on a "
                "single list of labels, with task='classification'."
            )
        return self._targets

    def _run(self, images: Views, second: Views | None, crop: bool | None, labels: int | None = None) -> Tensor:
        views = self._layout["shape"][0]
        if (second is not None) != (views == 2):
            advice = "pairs of views. Pass the other view as" if views == 2 else "single views. Leave out"
            raise CapsIEError(f"This probe was fitted on {advice} second.")
        self._weights.check(self.model, "probe")
        sides = read_sides(self.model, images, second, self.crop if crop is None else crop, finder=self.finder)
        feature = _feature_name(self._layout["features"], self._layout["head"])
        return self._outputs(extract(self.model, feature, sides, labels))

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


def _check_choices(features: str, head: str, task: str | None = None, loss: str | None = None) -> None:
    optional = [("task", task, Task), ("loss", loss, CapsuleLoss)]
    given = [choice for choice in optional if choice[1] is not None]
    for name, value, kind in [("features", features, Features), ("head", head, HeadKind), *given]:
        if value not in get_args(kind):
            raise CapsIEError(f"{name} is {value!r}. Choose from: {', '.join(get_args(kind))}.")
    if loss and head != "capsule":
        raise CapsIEError(f"The {loss} loss compares the activations of class capsules. Pass head='capsule'.")


def _check_numbers(examples: int, epochs: int | None, learning_rate: float | None, validation: float) -> None:
    if examples < 2:
        raise CapsIEError(f"labels holds {examples} labels. Give at least two images, each with its label.")
    if epochs is not None and not (isinstance(epochs, Integral) and epochs >= 1):
        raise CapsIEError(f"epochs is {epochs!r}. Give a whole number, 1 or more.")
    if learning_rate is not None and not (isinstance(learning_rate, Real) and 0 < learning_rate < math.inf):
        raise CapsIEError(f"learning_rate is {learning_rate!r}. Give a number above 0.")
    if not (isinstance(validation, Real) and 0 <= validation < 1):
        raise CapsIEError(f"validation is {validation!r}. Give the share to hold out, from 0 to below 1.")

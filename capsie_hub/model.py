"""`CapsIE`: loading, saving, and the calls for users' images."""

import tempfile
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, cast, overload

import numpy as np
import torch
from torch import Tensor, nn

from capsie_hub.errors import CapsIEError
from capsie_hub.images import Images
from capsie_hub.images.transform import Transform
from capsie_hub.layers.architecture import Architecture
from capsie_hub.layers.precision import Precision, resolve_device
from capsie_hub.matching.features import ViewFeatures, extract_features
from capsie_hub.matching.provenance import is_from_another, note_crop, note_origin
from capsie_hub.matching.relative import PAIRS_AT_ONCE, RelativeRotations, match_batches
from capsie_hub.matching.running import foreground, in_eval_mode, model_batches, run_batches
from capsie_hub.rotations import RotationLike, as_quaternions
from capsie_hub.store.card import default_card
from capsie_hub.store.checkpoint import first_non_finite, load_model
from capsie_hub.store.registry import find_model
from capsie_hub.store.storage import reduce_precision, write_folder
from capsie_hub.store.zoo import resolve_name

PREDICT_BATCH = 4096


class Encoding(NamedTuple):
    """A model that lacks an output, as the baselines do, has None in its place."""

    embedding: Tensor  # (N, 512) in capsie-16, -32 and -64, and (N, 384) in the capsie-dino models
    activations: Tensor  # (N, C)
    poses: Tensor  # (N, C, 4, 4), or (N, D) from an MLP


Views: TypeAlias = Images | ViewFeatures | Encoding


class CapsIE(Architecture):
    """A pose-aware image model: an encoder, a capsule projector, and a predictor that turns poses by a rotation.

    The calls on images resize, normalise and batch, run in eval mode without gradients, and return float32 tensors on
    the CPU. They share the arguments of `encode`. For gradients, call the model itself.

    Args:
        config: The architecture, which gets random weights. `from_pretrained` loads trained ones.

    Example:
        >>> model = CapsIE.from_pretrained("capsie-32")
        >>> turn = model.relative_rotation(chair.images[0], chair.images[1])
        >>> model.predict(model.poses(chair.images[0]), turn).shape
        torch.Size([1, 32, 4, 4])
    """

    name: str | None = None  # what `from_pretrained` loaded; a zoo name has its tag

    @classmethod
    def from_pretrained(
        cls, source: str | Path, *, device: str | torch.device = "cpu", revision: str | None = None
    ) -> "CapsIE":
        """Load trained weights.

        Args:
            source: A zoo name (see `list_models`), a folder or a Hub id. A name with a tag, such as "capsie-32.v1", is
                one set of weights for good. A plain name means its newest tag.
            device: Such as "cpu", "cuda" or "auto".
            revision: A commit, branch or tag of a Hub repository.

        Returns:
            The model, in eval mode.
        """
        target = resolve_device(device)
        model, _ = load_model(cls, find_model(source, revision))
        model.name = resolve_name(source) if isinstance(source, str) else str(source)
        return model.to(target)

    def save_pretrained(
        self, folder: str | Path, *, overwrite: bool = False, dtype: Literal["float32", "float16", "int8"] = "float32"
    ) -> Path:
        """Write config.json and model.safetensors, and return the folder.

        Args:
            folder: It is made if need be.
            overwrite: Replace a model that is there.
            dtype: How the weights are stored. They load as float32.

        Example:
            >>> CapsIE.from_pretrained(model.save_pretrained("saved", dtype="float16")).config == model.config
            True
        """
        tensors = reduce_precision(self.state_dict(), dtype)
        if broken := first_non_finite(tensors):
            raise CapsIEError(f"{broken} holds NaN or infinity as {dtype}, so nothing was saved. Check the training.")
        return write_folder(folder, "model", {"model": self.config.to_dict()}, tensors, overwrite=overwrite)

    def push_to_hub(self, repo_id: str, *, card: str | Path | None = None, private: bool | None = None) -> str:
        """Upload weights, config and card in one commit. Returns its id, for `from_pretrained(revision=...)`.

        Args:
            repo_id: Such as "org/name".
            card: The path of a Markdown file. Without it, the card only lists the config.
            private: For a new repository; None leaves it to the Hub. True refuses an existing public one.
        """
        from capsie_hub.store.hub import upload_model

        text = default_card(self.config, repo_id) if card is None else Path(card).read_text(encoding="utf-8")
        with tempfile.TemporaryDirectory() as scratch:
            folder = self.save_pretrained(scratch)
            (folder / "README.md").write_text(text, encoding="utf-8")
            return upload_model(folder, repo_id, private=private)

    @property
    def transform(self) -> Transform:
        """For a torch Dataset: turns one image into its part of the batch that `forward` takes."""
        return Transform(self.config.image_size, self.config.resize, self.config.mean, self.config.std)

    def forward(self, batch: Tensor) -> Encoding:
        """The differentiable pass, over a normalised (N, 3, S, S) batch from `transform` or `normalize`.

        Example:
            >>> model(model.transform(chair.images[0]).unsqueeze(0)).poses.requires_grad
            True
        """
        size = self.config.image_size
        if batch.shape[1:] != (3, size, size) or not batch.is_floating_point():
            raise CapsIEError(
                f"forward takes normalised floats of shape (N, 3, {size}, {size}), not {batch.dtype} "
                f"{tuple(batch.shape)}. For any other images, call encode."
            )
        features = self.features(batch)
        invariant, poses = self.head(features)
        return Encoding(features.embedding, cast(Tensor, invariant if self.config.has_capsules else None), poses)

    def extract(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool | None = None
    ) -> ViewFeatures:
        """Run the model once on each picture, for any number of calls to `relative_rotation`.

        The arguments are those of `encode`, but by default a model that can crop does so.

        Returns:
            The outputs of `encode`, each crop's box and, with geometric votes, the dense outputs.

        Example:
            >>> views = model.extract(chair.images[:3])
            >>> model.relative_rotation(views[0], views[1:]).shape
            torch.Size([2, 4])
        """
        views = extract_features(self, model_batches(self, images, batch_size=batch_size, crop=crop), precision)
        note_crop(views.embedding, self.projector.finds_object if crop is None else crop)
        return views

    def encode(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Encoding:
        """Run the model once for all three of its outputs.

        Args:
            images: A path, a folder, a PIL image, an array, a tensor, or a sequence or iterator of those.
            batch_size: The number of images in one pass of the model.
            precision: "fast" uses bf16 or fp16 where the hardware has it.
            crop: Find the object in each picture, and crop to it. The model must have `masks`.

        Returns:
            What `embed`, `activations` and `poses` return, as a named tuple.

        Example:
            >>> [tuple(output.shape) for output in model.encode(chair.images[:2])]
            [(2, 512), (2, 32), (2, 32, 4, 4)]
        """
        outputs = run_batches(
            self, self._pixels(images, batch_size, crop), lambda model, batch: model(batch), precision
        )
        encoding = Encoding._make(outputs)
        note_origin(encoding.embedding, self)
        note_crop(encoding.embedding, crop)
        return encoding

    def embed(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Tensor:
        """(N, embedding_size): general-purpose features. The arguments are those of `encode`."""
        return self._output(lambda model, batch: model.features(batch).embedding, images, batch_size, precision, crop)

    def activations(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Tensor:
        """(N, C): what the object is, however it is turned. Rows sum to 1. The arguments are those of `encode`."""
        if not self.config.has_capsules:
            raise CapsIEError("This model has no capsules, so it has no activations. Call embed instead.")
        return self._output(lambda model, batch: model._projected(batch)[0], images, batch_size, precision, crop)

    def poses(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Tensor:
        """(N, C, 4, 4): how the object is turned, as learned codes and not rotation matrices. See `encode`."""
        if not self.config.has_capsules and self.config.predictor == "none":
            raise CapsIEError("This model has no equivariant output, so it has no poses. Call embed instead.")
        return self._output(lambda model, batch: model._projected(batch)[1], images, batch_size, precision, crop)

    def masks(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Tensor:
        """(N, h, w) in 0..1: where the object is in the model's square input, which with `crop` is the crop."""
        if not self.projector.finds_object:
            raise CapsIEError("This model has no masks, which need geometric votes. Use one like capsie-32.v2.")
        return self._output(foreground, images, batch_size, precision, crop)

    def capsule_maps(
        self, images: Images, *, batch_size: int = 64, precision: Precision = "full", crop: bool = False
    ) -> Tensor:
        """(N, C, h, w): the weight that each place of the square input routes to each capsule. An image's sum is 1."""
        if not self.config.has_capsules:
            raise CapsIEError("This model has no capsules, so it has no maps of them. Use one like capsie-32.")

        def routed(model: CapsIE, batch: Tensor) -> Tensor:
            return model.projector.capsule_maps(model.features(batch, embed=False).maps)

        return self._output(routed, images, batch_size, precision, crop)

    @torch.no_grad()
    def predict(self, poses: Tensor, rotation: RotationLike) -> Tensor:
        """Turn poses by a rotation in `config.frame`.

        Args:
            poses: What `poses` returned.
            rotation: An xyzw quaternion, a 3x3 matrix or a SciPy Rotation. Give one for all the poses, one for each,
                or many for a single sample's poses.

        Returns:
            The poses expected after each rotation.

        Example:
            >>> model.predict(model.poses(chair.images[0]), [[0, 0.26, 0, 0.97], [0, 0.5, 0, 0.87]]).shape
            torch.Size([2, 32, 4, 4])
        """
        predictor = self._rotation_predictor()
        shape = self.projector.pose_shape
        try:
            poses = poses if isinstance(poses, Tensor) else torch.from_numpy(np.array(poses, dtype=np.float32))
        except (TypeError, ValueError):
            raise CapsIEError(f"poses is of type {type(poses).__name__}. Pass what poses() returned.") from None
        if poses.shape[-len(shape) :] != shape or poses.ndim > len(shape) + 1:
            raise CapsIEError(
                f"poses has shape {tuple(poses.shape)}; pass this model's poses(), each of shape {shape}."
            )
        if not poses.isfinite().all():
            raise CapsIEError("poses holds NaN or infinity. Pass what poses() returned.")
        poses = poses.reshape(-1, *shape)
        quaternions = as_quaternions(rotation, None if len(poses) == 1 else len(poses))
        chunks = zip(
            poses.expand(len(quaternions), *shape).split(PREDICT_BATCH), quaternions.split(PREDICT_BATCH), strict=True
        )
        like = self.pixel_mean
        return torch.cat([predictor(part.to(like), turns.to(like)).to("cpu", torch.float32) for part, turns in chunks])

    @overload
    def relative_rotation(self, a: Views, b: Views, *, crop: bool | None = None) -> Tensor: ...
    @overload
    def relative_rotation(self, a: Views, b: Views, *, modes: int, crop: bool | None = None) -> RelativeRotations: ...

    def relative_rotation(
        self, a: Views, b: Views, *, modes: int | None = None, crop: bool | None = None
    ) -> Tensor | RelativeRotations:
        """Find the rotation in `config.frame` that takes view a to view b.

        Args:
            a: Images, or what `extract` or `encode` returned. An `Encoding` has too little for the pair stage.
            b: As many views as in `a`. Either side may instead be a single view.
            modes: Return this many answers for each pair, as a symmetric object needs, and the uncertainty.
            crop: Whether to crop images to their object. By default a model that can crop does so.

        Returns:
            (N, 4) xyzw quaternions. With `modes=k`, the (N, k, 4) `rotations`, their (N, k) `scores`, and the (N,)
            `uncertainty`: the degrees that the best one's error stays below in about two cases of three.

        Example:
            >>> found = model.relative_rotation(chair.images[0], chair.images[:2], modes=3)
            >>> found.rotations.shape, round(found.rotations[0, 0, 3].item(), 3)
            (torch.Size([2, 3, 4]), 1.0)
        """
        self._rotation_predictor()
        if crop is not None and all(isinstance(side, ViewFeatures | Encoding) for side in (a, b)):
            raise CapsIEError("Features cannot be cropped again. Pass crop to extract or encode instead.")
        first, second = (self._feature_batches(side, crop) for side in (a, b))
        found = match_batches(self, first, second, 1 if modes is None else modes)
        return found.rotations[:, 0] if modes is None else found

    def _feature_batches(self, views: Views, crop: bool | None) -> Iterator[ViewFeatures]:
        """At least one batch, which may be empty."""
        if isinstance(views, Encoding):
            views = ViewFeatures(*views)
        if isinstance(views, ViewFeatures):
            sample = views[:0]
            fits = sample.poses is not None and sample.poses.shape[1:] == self.projector.pose_shape
            if not fits or is_from_another(sample.embedding, self):
                raise CapsIEError("The features come from another model. Pass what this model's extract returned.")
            yield from views.split(PAIRS_AT_ONCE)
            return
        batches = model_batches(self, views, batch_size=PAIRS_AT_ONCE, crop=crop)
        yield extract_features(self, islice(batches, 1))
        yield from (extract_features(self, [batch]) for batch in batches)

    def _pixels(self, images: Images, batch_size: int, crop: bool) -> Iterator[Tensor]:
        return (batch.pixels for batch in model_batches(self, images, batch_size=batch_size, crop=crop))

    def _projected(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return self.head(self.features(batch, embed=False))

    def _output(
        self,
        output: Callable[["CapsIE", Tensor], Tensor],
        images: Images,
        batch_size: int,
        precision: Precision,
        crop: bool,
    ) -> Tensor:
        pixels = self._pixels(images, batch_size, crop)
        return cast(Tensor, run_batches(self, pixels, lambda model, batch: [output(model, batch)], precision)[0])

    def _rotation_predictor(self) -> nn.Module:
        if self.config.transformation == "hue":
            raise CapsIEError("This model predicts changes of hue, so it cannot work with rotations. Use another.")
        if self.predictor is None:
            raise CapsIEError("This model has no predictor, so it cannot work with rotations. Use one like capsie-32.")
        return in_eval_mode(self.predictor)


def checked_model(model: object) -> CapsIE:
    """The model that a user passed, out of any wrapper from `torch.compile`."""
    model = getattr(model, "_orig_mod", model)
    if not isinstance(model, CapsIE):
        raise CapsIEError(f"model is of type {type(model).__name__}. Pass what CapsIE.from_pretrained returns.")
    return model

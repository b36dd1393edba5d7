"""Batches whose pictures a teacher has labelled. The pool keeps the labels on disk, with their pictures."""

import math

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.layers.geometric import DESCRIPTOR_SIZE
from capsie_train.data.views.fingerprints import fingerprint_of
from capsie_train.data.views.view_set import NORMAL
from capsie_train.evaluation.features.cache import weights_key
from capsie_train.methods import Method
from capsie_train.methods.batches import Sample, StepBatches
from capsie_train.run.feature_cache import CachedBatches

KEPT_SIZE = 1.25  # of the student's pictures, so that they are still sharp after a zoom


class TaughtBatches(CachedBatches):
    encoded = "teacher_cells"

    def __init__(self, batches: StepBatches, method: Method, gigabytes: float, teacher: CapsIE) -> None:
        self.teacher = teacher.to(method.models[0].device)
        self.taught = method.recipe.taught_views + bool(batches.photographs)
        if not self.taught:
            raise CapsIEError("The teacher has nothing to label. Give --photographs, or --taught-views 1.")
        self.keeps_features = method.recipe.freezes_encoder  # in place of the pictures
        self.side = round((1 if self.keeps_features else KEPT_SIZE) * method.models[0].config.image_size)
        super().__init__(batches, method, gigabytes)

    def _take_images(self, sample: Sample) -> Tensor:
        images = super()._take_images(sample)
        if not self.keeps_features:
            sample["images"] = self._resized(images)
        return images

    def _resized(self, images: Tensor) -> Tensor:
        pictures = interpolate(images.permute(0, 3, 1, 2).float(), self.side, mode="bicubic", antialias=True)
        return pictures.round().clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1)

    def _encode_all(self, images: list[Tensor]) -> Sample:
        labels = self._in_batches(self._label, [some[-self.taught :] for some in images])
        return labels | (super()._encode_all([*map(self._resized, images)]) if self.keeps_features else {})

    def _label(self, images: Tensor) -> Sample:
        teacher = self.teacher
        features = teacher.features(teacher.normalize(images))
        parts = teacher.projector.parts(features.maps)
        mask = parts.foreground.sigmoid().unsqueeze(2)
        cells = torch.cat([mask, mask * parts.positions, mask * parts.normals, parts.descriptors], dim=2)
        return {
            "teacher_cells": cells.unflatten(1, teacher.projector.grid).half(),
            "teacher_embedding": features.embedding.float(),
        }

    def _view_bytes(self) -> int:
        labels = 2 * math.prod(self.teacher.projector.grid) * (NORMAL.stop + DESCRIPTOR_SIZE)
        views = self.method.recipe.views_per_object
        pictures = views + bool(self.batches.photographs)
        picture_bytes = super()._view_bytes() if self.keeps_features else 3 * self.side**2
        return (pictures * picture_bytes + self.taught * labels) // views

    def _key(self) -> str:
        folders = [folder.fingerprint for folder in self.batches.photographs]
        kept = [self.taught, self.side]
        return fingerprint_of(super()._key(), weights_key(self.teacher), kept, folders)

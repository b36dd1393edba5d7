"""The geometric objective, with a teacher's parts and embedding as further targets.

The renderer's geometry is exact and cheap, so it labels every view. The teacher is slow, so it labels only the last
pictures of each object: some of its views, and the photographs that come with them, which have no other label.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from capsie_hub import CapsIE, CapsIEError, Encoding
from capsie_hub.layers.geometric import DESCRIPTOR_SIZE, Parts
from capsie_hub.layers.precision import at_least_float32, autocast
from capsie_train.data.views.view_set import MASK
from capsie_train.methods.augment_pictures import Warp, recoloured
from capsie_train.methods.base import Terms, total_loss
from capsie_train.methods.batches import Batch
from capsie_train.methods.geometric import GeometricMethod
from capsie_train.objectives import DistillationObjective
from capsie_train.recipe import Recipe

BACKGROUND_WEIGHT = 0.1  # of a descriptor off the object, which still teaches the encoder about photographs


class Distillation(GeometricMethod):
    objective: DistillationObjective
    loss_settings = DistillationObjective(
        equivariance=1.0,
        temperature=0.07,
        other_objects=0.02,
        rotation=1.0,
        identity=1.5,
        embedding_identity=0.7,  # the teacher's embedding alone does not keep an object's views together
        embedding_temperature=0.1,
        embedding_memory=12,
    )
    takes_extra_capsules = True
    takes_teacher = True
    reads_embedding = True

    def __init__(self, models: Sequence[CapsIE], recipe: Recipe, classes: int) -> None:
        super().__init__(models, recipe, classes)
        assert recipe.teacher is not None
        teacher = CapsIE.from_pretrained(recipe.teacher)
        if teacher.config.projector != "geometric":
            raise CapsIEError(f"The teacher {recipe.teacher} has no geometric votes. Use one like capsie-dino-224.")
        self.to_teacher = nn.Linear(models[0].embedding_size, teacher.embedding_size)
        # A step has too few objects to teach identity. The logits' batch norm keeps old activations comparable.
        self.memories = nn.ModuleList(self.create_memory(model.config.capsules + 1) for model in models)  # type: ignore[misc]

    def activation_identity(self, model: CapsIE, deviations: Tensor, batch: Batch) -> Tensor:
        memory = self.memories[[*self.models].index(model)]
        return self.identity_contrast(deviations, self.objective.identity_temperature, batch, memory)

    @property
    def grid(self) -> tuple[int, int]:
        """Twice as fine as the cells, since the geometry is resampled."""
        rows, columns = super().grid
        return 2 * rows, 2 * columns

    def forward(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        assert batch.teacher_cells is not None
        first = self.models[0]
        views = slice(0, self.recipe.views_per_object)
        taught = slice(-batch.teacher_cells.shape[1], None)
        is_cached = batch.maps is not None  # a frozen encoder's features, which cannot be warped
        objects, pictures = batch.images.shape[:2]
        warp = Warp.random(objects, pictures, first.device, mirror=self.recipe.mirror, moves=not is_cached)
        cells = warp.of(taught).geometry(batch.teacher_cells, first.projector.grid)
        if not is_cached:
            size = first.config.image_size
            batch = batch._replace(images=recoloured(warp.maps(batch.images, (size, size))))
        with autocast(first.device, self.recipe.compute_dtype(first.device)):
            features = self.batch_features(batch)
            parts = first.projector.parts(self.augmented_maps(features.maps, batch) if is_cached else features.maps)

        def of(values: Tensor, which: slice) -> Tensor:
            return at_least_float32(values).unflatten(0, (objects, pictures))[:, which].flatten(0, 1)

        terms = self._teacher_terms(
            Parts._make(of(values, taught) for values in parts), of(features.embedding, taught), cells, batch
        )
        embedding = batch.gather(of(features.embedding, views).unflatten(0, batch.rotations.shape[:2]))
        identity = self.identity_contrast(embedding, self.objective.embedding_temperature, batch, self.memory)
        terms["embedding_identity"] = (self.objective.embedding_identity, identity)
        batch = batch._replace(rotations=warp.of(views).rotations(batch.rotations))
        if batch.geometry is not None:
            geometry = warp.of(views).geometry(batch.geometry.unflatten(2, self.grid), first.projector.grid)
            batch = batch._replace(geometry=geometry)
        return total_loss(terms | self._view_terms(Parts._make(of(values, views) for values in parts), batch))

    def _view_terms(self, parts: Parts, batch: Batch) -> Terms:
        terms = self.part_terms(parts, batch)
        outputs = [model.projector.route(parts) for model in self.models]
        for model, routed in zip(self.models, outputs, strict=True):
            suffix = "" if model is self.models[0] else f"-{model.config.capsules}"
            whole = (batch.gather(values.unflatten(0, batch.rotations.shape[:2])) for values in routed)
            for name, (weight, value) in self.terms(model, Encoding._make([None, *whole]), batch).items():
                terms[name + suffix] = (weight / len(self.models), value)
        # The heads share one pair stage, which learns from each in turn.
        turn = batch.step % len(self.models)
        activations, poses = outputs[turn]
        return terms | self.pair_terms(self.models[turn], parts, activations, poses, batch)

    def _teacher_terms(self, parts: Parts, embedding: Tensor, cells: Tensor, batch: Batch) -> Terms:
        """`cells` is (objects, pictures, cells, channels): the teacher's geometry, and then its descriptors."""
        assert batch.teacher_embedding is not None
        weights = self.objective
        parts = Parts._make(values.unflatten(0, cells.shape[:2]) for values in parts)
        errors = {
            f"teacher_{name}": (weights.teacher_geometry * weight, error)
            for name, (weight, error) in self.geometry_errors(parts, cells).items()
        }
        shares = nn.functional.normalize((cells[..., MASK] + BACKGROUND_WEIGHT).flatten(1), p=1)
        cosines = torch.cosine_similarity(parts.descriptors, cells[..., -DESCRIPTOR_SIZE:], dim=3).flatten(1)
        errors["teacher_descriptors"] = (weights.teacher_descriptors, 1 - (shares * cosines).sum(1))
        mapped = self.to_teacher(embedding).view_as(batch.teacher_embedding)
        cosines = torch.cosine_similarity(mapped, batch.teacher_embedding, dim=2)
        errors["teacher_embedding"] = (weights.teacher_embedding, 1 - cosines.mean(1))
        return {name: (weight, batch.gather(error).mean()) for name, (weight, error) in errors.items()}

"""The objective of the geometric projector: the fast pose terms, and per-cell mask, position and normal losses.

Data without geometry, such as photographs or 3DIEBench, trains it from the rotations alone.
"""

from torch import Tensor
from torch.nn.functional import pad

from capsie_hub import CapsIE, Encoding
from capsie_hub.layers.encoders.backbones import Features
from capsie_hub.layers.geometric import Parts
from capsie_hub.layers.precision import no_autocast
from capsie_train.data.views.view_set import CLUTTERED_SCENES, GEOMETRY_CHANNELS, MASK, NORMAL, POINT, POSITION
from capsie_train.methods import losses, part_losses
from capsie_train.methods.augment_features import augment_features
from capsie_train.methods.base import Terms
from capsie_train.methods.batches import Batch
from capsie_train.methods.capsie_contrastive import AllPairsMethod
from capsie_train.methods.pair_losses import pair_errors
from capsie_train.objectives import GeometricObjective

PAIR_WEIGHT = 2.0  # the stage's own weights learn from nothing else, so this only sets its pull on the parts


class GeometricMethod(AllPairsMethod):
    objective: GeometricObjective
    loss_settings = GeometricObjective(
        equivariance=2.5, temperature=0.07, other_objects=0.02, rotation=2.5, identity=0.1
    )
    projectors = ("geometric",)
    predictors = ("wigner",)
    takes_extra_capsules = False
    reads_embedding = False
    partners = 2  # of each view, for the pair stage

    @property
    def grid(self) -> tuple[int, int]:
        return self.models[0].projector.grid

    def augmented_maps(self, maps: Tensor, batch: Batch) -> Tensor:
        """The 3DIEBench scene stays as it is: the shift that an object's views share would give its identity away."""
        if batch.geometry is None or batch.in_studio is None:
            return maps
        photographs = batch.images.shape[1] - batch.geometry.shape[1]  # these count as background
        masks = pad(batch.geometry[..., MASK], (0, 0, 0, photographs)).unflatten(2, self.grid)
        with no_autocast(maps.device):
            shifted = augment_features(maps, masks, self.models[0].projector.input_norm.running_mean)
        return maps.where(batch.in_studio.repeat_interleave(masks.shape[1]).view(-1, 1, 1, 1), shifted)

    def project(self, model: CapsIE, features: Features, batch: Batch) -> tuple[tuple[Tensor, Tensor], Terms]:
        parts = model.projector.parts(self.augmented_maps(features.maps, batch))
        activations, poses = model.projector.route(parts)
        with no_autocast(model.device):
            terms = self.part_terms(parts, batch) | self.pair_terms(model, parts, activations, poses, batch)
        return (activations, poses), terms

    def terms(self, model: CapsIE, outputs: Encoding, batch: Batch) -> Terms:
        identity = self.activation_identity(model, losses.deviations(outputs.activations), batch)
        return {"identity": (self.objective.identity, identity), **self.pose_terms(model, outputs.poses, batch)}

    def activation_identity(self, model: CapsIE, deviations: Tensor, batch: Batch) -> Tensor:
        return self.identity_contrast(deviations, self.objective.temperature, batch)

    def pair_terms(self, model: CapsIE, parts: Parts, activations: Tensor, poses: Tensor, batch: Batch) -> Terms:
        if not model.config.pair_layers:
            return {}
        errors = pair_errors(model, parts.packed(), activations, poses, batch, self.partners)
        return {name: (PAIR_WEIGHT, batch.gather(error).mean()) for name, error in errors.items()}

    def part_terms(self, parts: Parts, batch: Batch) -> Terms:
        if self.recipe.scene not in CLUTTERED_SCENES:
            return {}
        weights = self.objective
        parts = Parts._make(values.unflatten(0, batch.rotations.shape[:2]) for values in parts)
        geometry = batch.geometry
        if geometry is None:  # every rank must give the same terms, also one that has only stored images this step
            geometry = parts.foreground.new_zeros(*parts.foreground.shape, GEOMETRY_CHANNELS)
        geometry = geometry.to(parts.foreground.dtype)
        mask = geometry[..., MASK]
        points = _on_object(geometry, POINT)
        matching = part_losses.correspondence_error(parts.descriptors, points, mask, weights.correspondence_temperature)
        errors = self.geometry_errors(parts, geometry) | {"correspondence": (weights.correspondence, matching)}
        is_known = mask.flatten(1).any(1)
        return {name: (weight, batch.gather(error * is_known).mean()) for name, (weight, error) in errors.items()}

    def geometry_errors(self, parts: Parts, geometry: Tensor) -> Terms:
        """Both are (objects, views, cells, ...), and the errors are (objects,)."""
        weights = self.objective
        mask = geometry[..., MASK]
        positions, normals = (_on_object(geometry, channels) for channels in (POSITION, NORMAL))
        return {
            "mask": (weights.mask, part_losses.mask_error(parts.foreground, mask)),
            "position": (weights.position, part_losses.position_error(parts.positions - positions, mask)),
            "normal": (weights.normal, part_losses.vector_error(parts.normals - normals, mask)),
        }


def _on_object(geometry: Tensor, channels: slice) -> Tensor:
    """Each cell's mean over the part of it that shows the object."""
    return geometry[..., channels] / geometry[..., MASK, None].clamp_min(1e-3)

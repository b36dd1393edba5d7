"""What the flags of `capsie-train pretrain` mean together, and which of them have no effect."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, replace

import torch
from torch import nn

from capsie_hub import ModelConfig
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_train.data.views.view_set import CLUTTERED_SCENES, ViewSet
from capsie_train.methods import METHODS
from capsie_train.recipe import Recipe
from capsie_train.run.int8 import runs_int8
from capsie_train.run.options import RunOptions

Unused = Iterator[tuple[str, str]]  # a setting such as model.pose_size, and why it has no effect

# The settings of a model that only some projectors read.
PROJECTOR_SETTINGS = {
    "capsules": ("capsule", "geometric"),
    "blocks": ("capsule", "geometric"),
    "pose_size": ("capsule",),
    "primary_kernel": ("capsule",),
    "standardize_poses": ("capsule",),
    "neck_layers": ("geometric",),
    "routed_activations": ("geometric",),
    "pair_layers": ("geometric",),
    "projector_width": ("geometric", "mlp", "split", "dual"),
}
# The settings of the objective that only shape other terms, and the weights of those terms.
SHAPED_TERMS = {
    "temperature": ("invariance", "identity", "equivariance"),
    "other_objects": ("equivariance",),
    "rotation_temperature": ("rotation",),
    "embedding_temperature": ("embedding_identity",),
    "embedding_memory": ("embedding_identity", "identity_temperature"),  # where that is set, activations use it too
    "identity_temperature": ("identity",),
    "correspondence_temperature": ("correspondence",),
    "sharpening": ("invariance", "entropy", "balance"),
    "final_sharpening": ("invariance", "entropy", "balance"),
    "target_sharpening": ("invariance",),
    "final_target_sharpening": ("invariance",),
}
GEOMETRY_SETTINGS = ("mask", "position", "normal", "correspondence", "correspondence_temperature")
REPLACED_BY_INIT = [*(f"model.{name}" for name in asdict(ModelConfig())), "encoder_weights", "follows", "grows_from"]
METHODS_WITHOUT_ROTATIONS = ("vicreg", "simclr", "supervised-class", "supervised-colour")

logger = logging.getLogger(__name__)


def with_method(recipe: Recipe, method: str | None = None) -> Recipe:
    """With exactly the loss settings of this method, or else of its own. Another method brings its own weights."""
    method = method or recipe.method
    kept = vars(recipe.objective) if method == recipe.method else {}
    return replace(recipe, method=method, objective=METHODS[method].default_objective().with_values(kept))


def apply_overrides(recipe: Recipe, typed: Collection[str]) -> Recipe:
    """A number of epochs that was typed takes the place of the recipe's steps."""
    return replace(recipe, steps=None) if "epochs" in typed and "steps" not in typed else recipe


def review_flags(recipe: Recipe, options: RunOptions, views: ViewSet, device: torch.device) -> None:
    """Warn of each typed flag that has no effect on this run, and of a missing --backgrounds or --init."""
    drawn = [views.draws_afresh(index) for index in range(len(views))]
    has_meshes = any(drawn)
    if recipe.scene in CLUTTERED_SCENES and has_meshes and options.backgrounds is None:
        logger.warning(
            "The cluttered scene has no --backgrounds, so drawn patterns stand in for photographs. "
            "For a model that is to work on photographs, give a folder of varied ones."
        )
    if recipe.freezes_encoder and not (recipe.encoder_weights or recipe.follows or options.init):
        logger.warning("The encoder is frozen with random weights. Give --init or --encoder-weights.")
    if options.flags is not None:
        reasons = [
            *_unused_in_run(recipe, options, drawn, device),
            *_unused_in_objective(recipe, has_meshes=has_meshes and not recipe.fixed_views),
            *unused_in_model(recipe),
            *_replaced_by_start(recipe, options),  # last, since a later reason replaces an earlier one
        ]
        warn_of_unused({name: reason for name, reason in reasons if name in options.flags.typed})


def warn_of_unused(reasons: Mapping[str, str]) -> None:
    flags = defaultdict(list)
    for name, reason in reasons.items():
        flags[reason].append(f"--{name.replace('_', '-')}")
    for reason, names in flags.items():
        logger.warning("%s %s no effect: %s.", ", ".join(names), "has" if len(names) == 1 else "have", reason)


def unused_in_model(recipe: Recipe) -> Unused:
    config = recipe.model
    for name, projectors in PROJECTOR_SETTINGS.items():
        is_read_map = name == "blocks" and config.map_size and config.projector != "none"
        if config.projector not in projectors and not is_read_map:
            yield f"model.{name}", f"the projector {config.projector!r} has no such setting"
    if replace(config, full_positions=True).encoder_size is not None:
        yield "model.full_positions", f"{config.encoder} is no plain vision transformer"
    if config.predictor != "hypernetwork":
        yield "hypernetwork_scale", "the model has no hypernetwork"
    if config.projector == "none":
        yield "model.map_size", "the model has no projector"
    if (recipe.method in METHODS_WITHOUT_ROTATIONS or config.transformation == "hue") and not recipe.mirror:
        yield "model.frame", "this run learns nothing from rotations"


def _replaced_by_start(recipe: Recipe, options: RunOptions) -> Unused:
    if options.init:
        for name in REPLACED_BY_INIT + ([] if recipe.extra_capsules else ["routing_noise", "hypernetwork_scale"]):
            yield name, "--init gives the model and its weights"
    elif recipe.follows:
        yield "encoder_weights", f"the encoder comes from the first stage, {recipe.follows} (--follows None skips it)"


def _unused_in_run(recipe: Recipe, options: RunOptions, drawn: list[bool], device: torch.device) -> Unused:
    """`drawn` says of each object whether it is a mesh."""
    frozen, int8 = recipe.freezes_encoder, recipe.int8_encoder
    repeats_views = recipe.renders_per_object or recipe.pool or recipe.fixed_views or not all(drawn)
    lacks_fast_dtype = recipe.precision == "fast" and recipe.compute_dtype(device) == torch.float32
    on_images = "the data is stored images, and no meshes are drawn"
    rules = [  # a setting, whether it has no effect, and why
        ("epochs", recipe.steps, f"the run's length is set in steps, to {recipe.steps}"),
        ("warmup", 0 < recipe.warmup * recipe.total_steps(len(drawn)) <= 1, "that share is at most one step"),
        ("evaluate_every", options.evaluate_objects <= 0, "--evaluate-objects 0 skips all scores"),
        ("evaluate_every", not options.hold_out, "--no-hold-out leaves no objects to score"),
        ("evaluate_objects", not options.hold_out, "--no-hold-out leaves no objects to score"),
        ("encoder_rate", frozen, "the whole encoder is frozen"),
        ("cache_gigabytes", not (frozen or recipe.teacher), "only --frozen all and a --teacher cache features"),
        ("cache_gigabytes", frozen and not repeats_views, "only --renders-per-object and --pool repeat a mesh's views"),
        ("taught_views", not recipe.teacher, "the run has no --teacher"),
        ("precision", lacks_fast_dtype, "this hardware and torch have no fast bf16 or fp16 for such a run"),
        ("int8_encoder", int8 and not _has_linear_layers(recipe.model), f"{recipe.model.encoder} has no linear layers"),
        ("int8_encoder", int8 and not runs_int8(device), "it needs an x86 CPU as the device"),
        ("pool_uses", not recipe.pool, "the run has no --pool"),
        *((name, not any(drawn), on_images) for name in ("scene", "backgrounds", "renders_per_object")),
        ("same_rotation", recipe.views_per_object == 1, "a step has one view of each object"),
    ]
    return ((name, reason) for name, is_unused, reason in rules if is_unused)


def _has_linear_layers(config: ModelConfig) -> bool:
    with torch.device("meta"):
        return any(type(layer) is nn.Linear for layer in create_encoder(config.encoder, config.image_size).modules())


def _unused_in_objective(recipe: Recipe, *, has_meshes: bool) -> Unused:
    values = asdict(recipe.objective)
    for name in values:
        weights = [weight for weight in SHAPED_TERMS.get(name, ()) if weight in values]
        if recipe.method == "pair-stage":
            yield f"objective.{name}", "only the pair stage trains, and its losses have no settings"
        elif name in ("rotation", "rotation_temperature") and recipe.model.predictor != "wigner":
            yield f"objective.{name}", "the rotation term needs the wigner predictor"
        elif name in GEOMETRY_SETTINGS and not recipe.teacher and not (has_meshes and recipe.scene in CLUTTERED_SCENES):
            yield f"objective.{name}", "the terms on geometry need fresh views of meshes in the cluttered scene"
        elif name == "variance" and recipe.method == "capsie-contrastive" and recipe.model.standardize_poses:
            yield f"objective.{name}", "the model's standardize_poses already gives the poses unit variance"
        elif weights and not any(values[weight] for weight in weights):
            yield f"objective.{name}", f"the weight of {' and of '.join(weights)} is 0"
        elif name == "final_target_sharpening" and values.get("target_sharpening") is None:
            yield f"objective.{name}", "the objective's target_sharpening is None"

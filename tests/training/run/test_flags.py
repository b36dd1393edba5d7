"""No flag of `pretrain` is accepted and then ignored."""

import functools
import hashlib
import re
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from capsie_hub import CapsIE, CapsIEError
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.methods import METHODS
from capsie_train.recipe import Recipe
from capsie_train.recipes import RECIPES
from capsie_train.run import flags, pretrain
from capsie_train.run.options import Flags, RunOptions
from helpers.command_lines import parsed, typed_settings
from helpers.mesh_samples import wedge
from helpers.tiny import StandInEncoder, random_images, tiny_config, use_stand_in_encoder
from helpers.tiny_runs import arguments, write_views

# Values to try for the settings that are no plain numbers or switches. The first that is new is taken.
CHOICES = {
    "method": ["capsie", "capsie-contrastive"],
    "extra_capsules": [(2,)],
    "encoder_weights": ["other"],
    "follows": ["first"],
    "grows_from": ["capsie-32.v1"],
    "teacher": ["capsie-32.v1"],
    "frozen": [("all",), ("stem",)],
    "classes": [("class1",)],
    "scene": ["random"],
    "rotation_range": [30.0],
    "renders_per_object": [1],
    "fixed_views": [2],
    "pool": [4],
    "pool_uses": [1],
    "steps": [4],
    "optimizer": ["muon", "adam"],
    "schedule": ["cosine", "constant"],
    "precision": ["fast"],
    "model.encoder": ["wider"],
    "model.blocks": [(1,)],
    "model.image_size": [24],
    "model.map_size": [1],
    "model.resize": ["pad", "stretch"],
    "model.mean": [(0.1, 0.2, 0.3)],
    "model.std": [(0.1, 0.2, 0.3)],
    "model.projector": ["capsule", "mlp"],
    "model.projector_width": [64],
    "model.pose_size": [3],
    "model.primary_kernel": [5],
    "model.routing": ["dynamic"],
    "model.routing_settings": [("iterations=1",)],
    "model.predictor": ["hypernetwork", "mlp"],
    "model.transformation": ["hue"],
    "model.frame": ["camera", "object"],
}


def small(name, **changes):
    recipe = RECIPES[name]
    model = replace(recipe.model, encoder="tiny", image_size=16, blocks=(), capsules=3, projector_width=32)
    sizes = {"objects_per_step": 2, "views_per_object": 2, "steps": 3, "epochs": 1, "precision": "full"}
    start = {"encoder_weights": None, "extra_capsules": (), "frozen": (), "int8_encoder": False}
    return replace(recipe, model=replace(model, neck_layers=0), **sizes | start | changes)


def with_another(recipe, setting):
    group, _, name = setting.rpartition(".")
    owner = getattr(recipe, group) if group else recipe
    old = getattr(owner, name)
    if setting in CHOICES:
        new = next(value for value in CHOICES[setting] if value != old)
    elif isinstance(old, int):
        new = not old if isinstance(old, bool) else old + 1
    else:
        new = (old or 0) + 0.7
    changed = replace(owner, **{name: new})
    return replace(recipe, **{group: changed}) if group else changed


def named_as_unused(caplog):
    subjects = [message.partition(" no effect")[0] for message in caplog.messages if " no effect" in message]
    return typed_settings(" ".join(subjects).replace(",", "").split())


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return write_views(tmp_path_factory.mktemp("stored"))


@pytest.fixture(scope="module")
def meshes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("meshes")
    for name in ("class0/door.obj", "class1/wedge.obj"):
        wedge(folder / name)
    return folder


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Gives a digest of what a run learns: its weights, and its models' outputs for oblong pictures."""

    def finish(trainer, *_):
        oblong = random_images(2)[:, :20]
        parts = [part for model in trainer.method.models for part in model.encode(oblong) if part is not None]
        parts += [parameter.detach() for parameter in trainer.method.parameters()]
        digests.append(hashlib.sha256(b"".join(part.numpy().tobytes() for part in parts)).digest())

    def train(recipe, options):
        pretrain.pretrain(recipe, options)
        return digests.pop()

    digests = []
    use_stand_in_encoder(monkeypatch)
    monkeypatch.setattr(flags, "create_encoder", StandInEncoder)
    monkeypatch.setattr("capsie_train.methods.capsie_contrastive.NEGATIVE_STEPS", 2)
    monkeypatch.setattr(pretrain, "finish", finish)
    monkeypatch.setattr("capsie_train.run.trainer.write_state", lambda *_: None)
    monkeypatch.setattr(pretrain, "write_text", lambda *_: None)
    monkeypatch.setattr(pretrain, "open_views", functools.cache(open_views))
    monkeypatch.setattr(pretrain, "pretrained_encoder_weights", lambda name, *_: StandInEncoder(name, 16).state_dict())
    monkeypatch.setitem(RECIPES, "first", small("quick"))
    torch.manual_seed(1)
    CapsIE(RECIPES["first"].model).save_pretrained(tmp_path / "first/model")
    return train


@pytest.mark.slow
def test_every_recipe_flag_either_changes_the_run_or_is_named(train, stored, meshes, tmp_path, caplog):
    on_the_map = replace(small("vicreg").model, map_size=2)  # since the embedding is the map at a size of 1
    on_images = RunOptions(out=tmp_path, data=(str(stored),), hold_out=False, device="cpu", evaluate_objects=0)
    on_meshes = replace(on_images, data=(str(meshes),))
    from_a_model = replace(on_images, init=str(tmp_path / "first/model"))
    situations = [
        (small("zoo"), on_images, ""),
        (small("dino", frozen=("all",), renders_per_object=None), on_meshes, ""),
        (small("paper-16"), on_meshes, ("model.", "objective.", "rotation_range", "method", "hypernetwork")),
        (with_another(small("quick"), "model.routing"), on_images, "model.routing_"),
        (small("quick", pool=4), on_images, "pool_uses"),
        (replace(small("vicreg"), model=on_the_map), on_images, ("model.", "objective.")),
        (small("supervised-class"), on_images, "model.projector"),
        (
            small("paper-16", objective=Recipe().objective | {"target_sharpening": 0.5}),
            on_images,
            "objective.final_target",
        ),
        (small("finetune"), from_a_model, ("model.", "encoder_weights", "follows", "routing_noise")),
    ]
    effective = set()
    ignored = []
    for named, options, prefixes in situations:
        usual = train(named, options)
        views = pretrain._open_split(named, options, "all")
        with_all_unused = named
        for setting in (setting for setting in named.setting_names() if setting.startswith(prefixes)):
            with suppress(CapsIEError):  # a refusal is no silence
                given = Flags(frozenset([setting]))
                recipe = flags.apply_overrides(with_another(named, setting), given.typed)
                caplog.clear()
                flags.review_flags(recipe, replace(options, flags=given), views, torch.device("cpu"))
                if setting in named_as_unused(caplog):
                    with_all_unused = with_another(with_all_unused, setting)
                elif train(recipe, options) == usual:
                    ignored.append((named.method, setting))
                else:
                    effective.add(setting)
        assert train(with_all_unused, options) == usual, f"A warning is false for {named.method}"
    assert not ignored
    tested_elsewhere = {"teacher", "taught_views", "model.depth", "model.full_positions", "model.ranks_rotations"}
    tested_elsewhere.add("model.uncertainty_margin")
    # Two depend on the hardware. grows_from needs numbered blocks, and is refused without them.
    offered = {setting for named, *_ in situations for setting in named.setting_names()}
    assert offered - effective <= {"precision", "int8_encoder", "grows_from"} | tested_elsewhere


def test_each_spelling_of_each_flag_gives_its_setting(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    with pytest.raises(SystemExit):
        main(["pretrain", "--help"])
    offered = typed_settings(re.findall(r"--[\w.-]*\w", capsys.readouterr().out))
    assert offered >= set(RECIPES["quick"].setting_names()) and not any("flags" in name for name in offered)
    typed = parsed("--model.no-standardize-poses --no-mirror --objective.other_objects=2 --up=-y")[1].flags.typed
    assert typed == {"model.standardize_poses", "mirror", "objective.other_objects", "up"}


def test_epochs_take_the_place_of_a_recipes_steps():
    assert parsed("quick --epochs 1")[0].total_steps(80) == 10
    assert parsed("quick --epochs 1 --steps 7")[0].total_steps(80) == 7


def test_another_method_brings_its_own_weights():
    objective = parsed("quick --method vicreg --objective.covariance 0.05")[0].objective
    assert objective == replace(METHODS["vicreg"].default_objective(), covariance=0.05) and objective.variance == 10
    assert parsed("zoo --method capsie-contrastive")[0] == RECIPES["zoo"]


def test_a_loss_setting_of_another_method_is_refused(capsys):
    with pytest.raises(SystemExit, match="1"):
        parsed("quick --objective.mask 1")
    assert "--objective.mask" in capsys.readouterr().err and parsed("dino --objective.mask 1")[0].objective.mask == 1


def test_the_command_names_its_unused_flags_and_no_others(stored, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(pretrain, "finish", lambda *_: None)
    useless = "--epochs 3 --scene cluttered --backgrounds . --cache-gigabytes 1 --evaluate-every 5"
    useless += " --objective.rotation-temperature 1"
    main(arguments(stored, tmp_path, 1, *useless.split()))
    assert named_as_unused(caplog) == typed_settings(useless.split())
    assert "--scene, --backgrounds have no effect: the data is stored images" in caplog.text


@pytest.mark.parametrize(
    ("changes", "setting", "device"),
    [
        ({"frozen": ("all",), "int8_encoder": True}, "int8_encoder", "meta"),
        ({"frozen": ("all",), "int8_encoder": True}, "int8_encoder", "cpu"),  # a ResNet has no linear layers
        ({"frozen": ("all",)}, "cache_gigabytes", "cpu"),  # no view is seen twice
        ({"follows": "zoo"}, "encoder_weights", "cpu"),
        ({"precision": "fast"}, "precision", "meta"),
        ({"method": "pair-stage"}, "objective.identity", "cpu"),
        ({"warmup": 0.001}, "warmup", "cpu"),
        ({"method": "supervised-class", "views_per_object": 1}, "same_rotation", "cpu"),
    ],
)
def test_flags_that_other_settings_or_the_device_leave_unused(changes, setting, device, meshes, caplog):
    recipe = replace(RECIPES["quick"], model=tiny_config(), **changes)
    options = RunOptions(flags=Flags(frozenset([setting, "seed"])))
    flags.review_flags(recipe, options, open_views([meshes], "all", image_size=16), torch.device(device))
    assert named_as_unused(caplog) == {setting}


def test_clutter_without_photographs_is_named(meshes, stored, caplog):
    def is_named(data, backgrounds):
        caplog.clear()
        views = open_views([data], "all", image_size=16)
        flags.review_flags(RECIPES["dino"], RunOptions(backgrounds=backgrounds), views, torch.device("cpu"))
        return "no --backgrounds" in caplog.text

    assert is_named(meshes, None) and not is_named(meshes, stored) and not is_named(stored, None)


def test_init_picks_a_recipe_that_can_train_the_model(train, stored, tmp_path):
    CapsIE(small("dino").model).save_pretrained(tmp_path / "geometric")
    recipe, options = parsed(f"--init={tmp_path / 'geometric'} --steps 2 --objects-per-step 2 --data", stored)
    assert options.out.name == "finetune-dino" and recipe.freezes_encoder
    assert train(recipe, replace(options, out=tmp_path, device="cpu", evaluate_objects=0))
    assert parsed("--init", tmp_path / "first")[0] == RECIPES["finetune"]
    assert parsed("finetune --init", tmp_path / "geometric")[0] == RECIPES["finetune-dino"]
    assert parsed("--init capsie-dino-paper")[0] == RECIPES["dino-paper-continued"]


@pytest.mark.parametrize("init", [None, "capsie-dino-paper"])
def test_a_frozen_encoder_without_weights_is_named(init, stored, caplog):
    views = open_views([stored], "all", image_size=16)
    flags.review_flags(RECIPES["dino-paper-continued"], RunOptions(init=init), views, torch.device("cpu"))
    assert ("random weights" in caplog.text) == (init is None)

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from capsie_hub import CapsIE, CapsIEError, Gallery
from capsie_hub.layers.architecture import SkipInitialisation
from capsie_hub.layers.encoders.backbones import create_encoder
from capsie_hub.store import registry
from capsie_hub.store.card import as_text
from capsie_hub.store.files import atomic_path, sha256, write_text
from helpers.tiny import random_images, tiny_model

IMAGES = random_images(3)


@pytest.fixture(scope="module")
def model():
    return tiny_model(predictor="hypernetwork", frame="object")


@pytest.fixture
def folder(model, tmp_path):
    return model.save_pretrained(tmp_path / "model")


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def link_outside(folder):
    shutil.move(folder / "model.safetensors", folder.parent)
    (folder / "model.safetensors").symlink_to(folder.parent / "model.safetensors")


def test_round_trip_is_exact_and_leaves_the_random_stream_alone(model, folder):
    stream = torch.get_rng_state()
    loaded = CapsIE.from_pretrained(str(folder))
    assert torch.equal(torch.get_rng_state(), stream)
    assert loaded.config == model.config and not any(module.training for module in loaded.modules())
    assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("dtype", "share"), [("float16", 0.55), ("int8", 0.32)])
def test_reduced_precision_is_small_and_close(model, folder, tmp_path, dtype, share):
    small = model.save_pretrained(tmp_path / dtype, dtype=dtype)
    assert (small / "model.safetensors").stat().st_size < share * (folder / "model.safetensors").stat().st_size
    poses = CapsIE.from_pretrained(small).poses(IMAGES)
    assert torch.cosine_similarity(poses.flatten(), model.poses(IMAGES).flatten(), dim=0) > 0.98


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: os.truncate(f / "model.safetensors", 50_000), "truncated"),
        (lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"), "LFS pointer"),
        (lambda f: (f / "model.safetensors").unlink(), "is missing"),
        (lambda f: edit_tensors(f, lambda t: t.pop("predictor.weight")), "missing: predictor.weight"),
        (lambda f: edit_tensors(f, lambda t: t.update(stray=torch.ones(1))), "extra: stray"),
        (lambda f: edit_tensors(f, lambda t: t["predictor.weight"].add_(1)), "checksum"),
        (lambda f: edit_config(f, lambda c: c["model"].update(capsules=5)), "wrong shape"),
        (lambda f: edit_config(f, lambda c: c.update(format_version=2)), "newer than 1"),
        (lambda f: edit_config(f, lambda c: c.update(format="capsie-gallery")), "a capsie-gallery"),
        (lambda f: edit_config(f, lambda c: c.pop("model")), "'model' is missing"),
        (lambda f: edit_config(f, lambda c: c["model"].update(novelty=1)), "novelty.*upgrade"),
        (lambda f: edit_config(f, lambda c: c["model"].update(encoder="hf-hub:org/name")), "architecture"),
        (lambda f: edit_config(f, lambda c: c.update(files={"../other.safetensors": ""})), "its own folder"),
        (lambda f: edit_config(f, lambda c: c.update(files={"model.pth": ""})), "Only .safetensors"),
        (link_outside, "outside its folder"),
        (lambda f: edit_config(f, lambda c: c.update(padding=" " * 2**20)), "over 1 MB"),
        (lambda f: (f / "config.json").write_text("{"), "not valid JSON"),
        (lambda f: (f / "config.json").write_text("[]"), "something else"),
        (lambda f: (f / "config.json").unlink(), "holds no config.json"),
    ],
)
def test_each_kind_of_damage_has_its_message(folder, damage, message):
    damage(folder)
    with pytest.raises((CapsIEError, FileNotFoundError), match=message):
        CapsIE.from_pretrained(folder)


def test_loading_gives_every_tensor_though_no_initial_weights_are_drawn(tmp_path):
    model = tiny_model(encoder="test_vit", blocks=(1,), projector="geometric", projector_width=32, pair_layers=1)
    loaded = CapsIE.from_pretrained(model.save_pretrained(tmp_path))
    for tensors in (CapsIE.named_parameters, CapsIE.named_buffers):  # some buffers are computed, not stored
        torch.testing.assert_close(dict(tensors(loaded)), dict(tensors(model)), atol=0, rtol=0)
    before = torch.get_rng_state()
    with SkipInitialisation():
        create_encoder("test_vit", 32)
    assert torch.equal(before, torch.get_rng_state())


def test_int8_weights_without_their_scale_are_refused(model, tmp_path):
    folder = model.save_pretrained(tmp_path, dtype="int8")
    edit_tensors(folder, lambda t: t.pop("predictor.weight:scale"))
    edit_config(folder, lambda c: c.update(files={"model.safetensors": sha256(folder / "model.safetensors")}))
    with pytest.raises(CapsIEError, match="scale is missing"):
        CapsIE.from_pretrained(folder)


def test_the_zoo_loads_where_the_installer_links_each_file(model, folder, tmp_path, monkeypatch):
    (folder / "config.json").rename(folder / "capsie-16.v1.json")
    for file in folder.iterdir():
        (tmp_path / file.name).symlink_to(file)
    monkeypatch.setattr(registry, "WEIGHTS_FOLDER", tmp_path)
    assert CapsIE.from_pretrained("capsie-16.v1").config == model.config


def test_only_a_plain_file_is_ever_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(FileExistsError, match="device"):
        write_text(pipe, "text")
    assert pipe.is_fifo()


def test_unknown_names_and_devices_are_explained(folder):
    with pytest.raises(CapsIEError, match="capsie-16, capsie-32, capsie-64"):
        CapsIE.from_pretrained("capsie-48")
    with pytest.raises(CapsIEError, match="There is no model"):
        CapsIE.from_pretrained("~no-such-user/model")
    with pytest.raises(CapsIEError, match="is a file"):
        CapsIE.from_pretrained(folder / "model.safetensors")
    with pytest.raises(CapsIEError, match="'abacus' cannot be used"):
        CapsIE.from_pretrained(folder, device="abacus")


def test_nothing_is_overwritten_unasked(model, folder):
    other = tiny_model(seed=1)
    with pytest.raises(FileExistsError, match="overwrite"):
        other.save_pretrained(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        other.save_pretrained(folder)
    model.save_pretrained(folder)  # completes what an interrupted save of the same model left
    assert CapsIE.from_pretrained(folder).config == model.config


@pytest.mark.parametrize("renames", range(5))
def test_a_save_cut_off_at_any_point_leaves_a_whole_model(model, folder, monkeypatch, renames):
    other, allowed, replace = tiny_model(seed=1), iter(range(renames)), Path.replace

    def replace_until_cut_off(path, target):
        if next(allowed, None) is None:
            raise KeyboardInterrupt
        return replace(path, target)

    (folder / "notes.txt").write_text("mine")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_until_cut_off)
        try:
            other.save_pretrained(folder, overwrite=True)
        except KeyboardInterrupt:
            assert renames < 4
    assert_close(CapsIE.from_pretrained(folder).state_dict(), (model if renames < 2 else other).state_dict())
    model.save_pretrained(folder, overwrite=True)
    assert sorted(path.name for path in folder.iterdir()) == ["config.json", "model.safetensors", "notes.txt"]
    assert_close(CapsIE.from_pretrained(folder).state_dict(), model.state_dict())


def test_a_full_disk_or_nan_weights_keep_the_old_model(model, folder):
    other, limits = tiny_model(seed=1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match="free space"):
            other.save_pretrained(folder, overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    other.projector.routing.route_bias.data[0, 0] = float("nan")
    with pytest.raises(CapsIEError, match="route_bias holds NaN"):
        other.save_pretrained(folder, overwrite=True)
    assert len(list(folder.iterdir())) == 2
    assert_close(CapsIE.from_pretrained(folder).state_dict(), model.state_dict())


def test_colleagues_can_read_what_is_saved(model, tmp_path):
    previous = os.umask(0o022)
    try:
        model.save_pretrained(tmp_path)
    finally:
        os.umask(previous)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o644}


def test_a_replaced_file_keeps_its_mode_and_its_link(model, folder, tmp_path):
    (tmp_path / "real.txt").write_text("old")
    (tmp_path / "link.txt").symlink_to("real.txt")
    files = [tmp_path / "real.txt", *folder.iterdir()]
    for path in files:
        path.chmod(0o600)
    write_text(tmp_path / "link.txt", "new")
    model.save_pretrained(folder, overwrite=True)
    assert (tmp_path / "link.txt").is_symlink() and (tmp_path / "real.txt").read_text() == "new"
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}
    link_outside(folder)
    with pytest.raises(FileExistsError, match="is a link"):
        model.save_pretrained(folder, overwrite=True)


def test_overwrite_replaces_only_the_same_kind(model, folder):
    with pytest.raises(FileExistsError, match="not a capsie-gallery file"):
        Gallery(model).save(folder, overwrite=True)
    os.truncate(folder / "config.json", 100)
    assert CapsIE.from_pretrained(model.save_pretrained(folder, overwrite=True)).config == model.config
    (folder / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(FileExistsError, match="not a capsie-model file"):
        model.save_pretrained(folder, overwrite=True)


@pytest.mark.parametrize("place", ["cache", "mine"])
def test_a_failed_write_names_the_users_path_and_for_the_cache_its_variable(place, tmp_path, monkeypatch):
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))
    path = tmp_path / place / "out.safetensors"
    (tmp_path / place).write_text("a file, where a folder must be")
    with pytest.raises(OSError) as unwritable:
        write_text(path, "text")
    (tmp_path / place).unlink()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"\(File too large\)") as full, atomic_path(path) as partial:
            save_file({"values": torch.zeros(1000)}, partial)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    for message in (str(unwritable.value), str(full.value)):
        assert f"write {path} " in message and "/." not in message and ("CAPSIE_CACHE" in message) == (place == "cache")


def test_an_unfinished_run_points_to_export(tmp_path):
    (tmp_path / "state.pt").touch()
    with pytest.raises(FileNotFoundError, match="capsie-train export"):
        CapsIE.from_pretrained(tmp_path)


def test_names_in_cards_stay_text():
    assert as_text("<b>[a](b)|\n# c") == r"&lt;b&gt;\[a\](b)\| \# c"

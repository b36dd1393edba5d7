"""`capsie-train render`: the layout, resuming, and the pictures that released weights were trained on."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_train.benchmarks.render import benchmark_render
from capsie_train.data.pack.command import pack
from capsie_train.data.sources import open_views
from capsie_train.render import output, workers
from capsie_train.render.live import open_meshes
from capsie_train.render.meshes import sweet_home
from helpers.command_lines import render
from helpers.paths import FIXTURES

FIXTURE = FIXTURES / "render-v1"
WEDGE = "v 0 0 0\nv 1 0 0\nv 0 2 0\nv 0 0 {}\nf 1 2 3\nf 1 2 4\nf 1 3 4\nf 2 3 4\n"
NAMES = ["fittings/door", "fittings/window", "parts/wedge"]


@pytest.fixture
def meshes(tmp_path):
    for length, name in enumerate(NAMES, 1):
        (tmp_path / "meshes" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "meshes" / f"{name}.obj").write_text(WEDGE.format(length))
    return tmp_path / "meshes"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def refusal(capsys, *arguments):
    capsys.readouterr()
    with pytest.raises(SystemExit) as error:
        render(*arguments)
    assert error.value.code == 1
    return capsys.readouterr().err.splitlines()[-1]


def contents(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("scene", ["3diebench", "random"])
def test_the_folder_holds_the_fixed_views_in_3diebench_layout(meshes, out, scene):
    render(meshes, out, "--scene", scene)
    assert np.load(out / "train_images.npy").tolist() == ["/fittings/window/"]
    assert np.load(out / "train_labels.npy").tolist() == [0]
    assert np.load(out / "val_images.npy").tolist() == ["/fittings/door/", "/parts/wedge/"]
    assert np.load(out / "val_labels.npy").tolist() == [0, 1]
    assert Image.open(out / "contact_sheet.png").width > 6 * 128

    stored = open_views([out], "val", image_size=32).read(1)
    live = open_meshes(meshes, "val", image_size=32, scene=scene, views=2).read(1)
    assert np.abs(stored.images.astype(int) - live.images).mean() < 4
    assert (Rotation.from_quat(stored.rotations) * Rotation.from_quat(live.rotations).inv()).magnitude().max() < 1e-5
    np.testing.assert_equal(stored.latents, live.latents)
    assert np.isnan(np.load(out / "parts/wedge/latent_0.npy")).sum() == (4 if scene == "random" else 0)


def test_an_interrupted_run_resumes_to_the_same_bytes(meshes, out, tmp_path, monkeypatch, capsys):
    render(meshes, tmp_path / "whole")
    save, calls = np.save, iter(range(3))

    def save_until_full(*arguments):
        if next(calls, None) is None:
            raise OSError("No space left on device")
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(output.np, "save", save_until_full)
        assert "No space" in refusal(capsys, meshes, out)
    assert [path.name for path in out.glob("*/*")] == ["door"]
    with pytest.raises(ValueError, match="unfinished render"):
        open_views([out], "train", image_size=32)
    with pytest.raises(ValueError, match="unfinished render"):
        pack(out, out=out.with_name("pack"))
    (out / ".partial-left-by-a-kill").mkdir()
    first = (out / "fittings/door/image_0.jpg").stat()
    render(meshes, out)
    assert "Rendered 2 objects, 1 were already there" in capsys.readouterr().out
    assert (out / "fittings/door/image_0.jpg").stat().st_mtime_ns == first.st_mtime_ns
    assert not list(out.glob(".partial*"))

    (out / "parts/wedge/latent_1.npy").unlink()
    render(meshes, out)
    assert contents(out) == contents(tmp_path / "whole")


def test_workers_write_the_same_bytes(meshes, out, tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "MIN_ITEMS", 1)
    render(meshes, tmp_path / "alone")
    render(meshes, out, "--workers", "2")
    assert contents(out) == contents(tmp_path / "alone")


def test_unreadable_meshes_are_skipped_and_counted(meshes, out, capsys, caplog):
    (meshes / "broken.glb").write_text("hello")
    (meshes / "broken.sh3f").write_text("hello")
    (meshes / "parts/wedge.obj").write_text("mtllib gone.mtl\n" + WEDGE.format(3))
    render(meshes, out)
    assert "Rendered 3 objects, 0 were already there, skipped 2 unreadable" in capsys.readouterr().out
    assert all(text in caplog.text for text in ("broken.glb: it is", "broken.sh3f: it is", "gone.mtl is missing"))


def test_3d_files_of_other_formats_are_counted_and_named(meshes, out, capsys, caplog):
    (meshes / "cad").mkdir()
    for name in ("arm.FBX", "leg.fbx", "lid.igs", "notes.txt"):
        (meshes / "cad" / name).write_text("hello")
    render(meshes, out)
    assert "skipped 0 unreadable and 3 of other formats" in capsys.readouterr().out
    assert "(2 .fbx, 1 .igs): arm.FBX, leg.fbx, lid.igs." in caplog.text
    assert "lid.igs" in refusal(capsys, meshes / "cad", out)
    with pytest.raises(ValueError, match=r"lid\.igs"):
        open_views([meshes / "cad"], "all", image_size=32)


def test_settings_are_never_mixed(meshes, out, capsys):
    render(meshes, out, "--views", "3")
    before = contents(out)
    assert "views 3, not 2; seed 0, not 5" in refusal(capsys, meshes, out, "--seed", "5")
    assert "does not exist" in refusal(capsys, meshes / "typo", out, "--overwrite")
    assert contents(out) == before
    (out / "notes.txt").write_text("mine")
    render(meshes / "parts", out, "--overwrite")
    assert sorted(path.name for path in out.rglob("image*")) == ["image_0.jpg", "image_1.jpg"]
    assert (out / "notes.txt").exists()


def test_meshes_may_come_and_go_but_a_changed_one_needs_overwrite(meshes, out, capsys):
    render(meshes, out)
    before = contents(out)
    (meshes / "fittings/window.obj").write_text("no longer a mesh")
    (meshes / "parts/ramp.obj").write_text(WEDGE.format(7))
    render(meshes, out)
    assert len(open_views([out], "all", image_size=32)) == 4
    (meshes / "parts/wedge.obj").write_text(WEDGE.format(10))
    assert "such as parts/wedge" in refusal(capsys, meshes, out)
    render(meshes, out, "--overwrite")
    changed = {name for name, content in before.items() if name.endswith(".jpg") and contents(out)[name] != content}
    assert changed == {"parts/wedge/image_0.jpg", "parts/wedge/image_1.jpg"}


def test_folders_that_are_not_ours_or_are_busy_are_refused(meshes, out, capsys):
    assert "new or empty folder" in refusal(capsys, meshes, meshes, "--overwrite")
    out.mkdir()
    with output.claim(out):
        assert "Another process" in refusal(capsys, meshes, out)
    (out / "render.json").write_text('{"format_version": 2}')
    assert "format version 2, newer than 1" in refusal(capsys, meshes, out)
    objects = {"../meshes": {"digest": "", "split": "val"}}
    (out / "render.json").write_text(json.dumps({"format_version": 1, "settings": {}, "objects": objects}))
    assert "is damaged" in refusal(capsys, meshes, out, "--overwrite")
    assert len(contents(meshes)) == 3


def test_the_pictures_of_a_version_1_folder_are_still_drawn(out):
    """If the pictures differ, released weights and published scores no longer match the renderer."""
    shutil.copytree(FIXTURE / "rendered", out)
    stored = open_views([out], "all", image_size=32).read(0)
    render(FIXTURE / "wedge.obj", out, "--overwrite")
    assert np.abs(open_views([out], "all", image_size=32).read(0).images.astype(int) - stored.images).mean() < 0.1

    meshes, rng = open_meshes(FIXTURE / "wedge.obj", "all", image_size=32, scene="mixed"), np.random.default_rng(0)
    images = [meshes.read(0, [0, 1]).images] + [meshes.sample(0, 2, rng).images for _ in range(9)]
    difference = np.abs(np.hstack(np.concatenate(images)).astype(int) - Image.open(FIXTURE / "samples.png"))
    assert difference.mean() < 0.1


def test_sweet_home_variants_keep_their_groups():
    groups = {
        "female": ("female01", "sitFemale02", "holdingFemale03"),
        "socket": ("plug-TypeA-whites", "rounded-double-switch", "square-RJ-45"),
        "window": ("window_2x3_arched", "window-08-02"),
        "pine": ("pine", "bluePineSnow"),
        "cardboardbox": ("cardboard-box", "open-cardboard-box"),
    }
    for group, stems in groups.items():
        assert {sweet_home._family(stem) for stem in stems} == {group}


def test_the_benchmark_prints_a_rate_for_each_scene(meshes, capsys):
    benchmark_render(meshes=str(meshes), size=16, views=1, workers=1)
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[0] for row in rows] == ["3diebench", "random"] and all(
        int(rate) > 0 for row in rows for rate in row[1:]
    )

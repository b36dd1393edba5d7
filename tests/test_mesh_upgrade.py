"""What version 0.1.0 stored of meshes that it misread: a render folder, and the inputs of a run."""

import json
import os
import shutil

import pytest

from capsie_hub import CapsIEError, ModelConfig
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.pretrain import RunOptions, pretrain
from capsie_train.recipe import Objective, Recipe
from capsie_train.run.state import read_state, write_state
from test_released_formats import unpack


@pytest.fixture
def stored(tmp_path):
    """Of the data, 0.1.0 misread two files, read two rightly, and could not read one."""
    unpack("misread-meshes-v1", tmp_path)
    return tmp_path


@pytest.fixture
def resume(stored):
    """The weights come from another stored run of the same model."""
    unpack("mesh-run-v1", stored / "other")
    inputs = json.loads((stored / "recipe.json").read_text())
    recipe = inputs.pop("recipe")
    (stored / "run").mkdir()
    write_state(stored / "run", read_state(stored / "other/run") | {"recipe": recipe, "inputs": inputs})
    nested = {"model": ModelConfig.from_dict(recipe["model"]), "objective": Objective(**recipe["objective"])}

    def resume(**options):
        options = RunOptions(out=stored / "run", data=(str(stored / "data"),), evaluate_objects=0, **options)
        pretrain(Recipe(**recipe | nested), options)
        return read_state(stored / "run")

    return resume


def test_a_run_resumes_with_a_note_and_is_checked_exactly_from_then_on(stored, resume, caplog):
    assert resume()["step"] == 2  # two epochs of the three objects that it began with
    assert "misread some meshes" in caplog.text and "4 objects, not 3" in caplog.text
    (stored / "data/concave-u.obj").write_text((stored / "data/wedge.obj").read_text())
    with pytest.raises(CapsIEError, match="--data has other content"):
        resume()


def test_a_run_is_refused_where_its_data_shows_a_change(stored, resume):
    with pytest.raises(CapsIEError, match="up was 'y' and is now 'z'"):
        resume(up="z")
    later = (stored / "run/state.pt").stat().st_mtime + 60
    os.utime(stored / "data/concave-u.obj", (later, later))
    with pytest.raises(CapsIEError, match=r"concave-u\.obj is newer"):
        resume()
    for name in ("concave-u.obj", "triangle-fan.glb"):
        (stored / "data" / name).unlink()
    with pytest.raises(CapsIEError, match="has 2 objects, and had 3"):
        resume()


def test_a_render_folder_keeps_its_pictures_until_overwrite_redraws_those_that_differ(stored, caplog):
    out = stored / "rendered"

    def render(*flags):
        caplog.clear()
        before = {file: file.stat().st_mtime_ns for file in out.glob("*/*/image_0.jpg")}
        main(["render", "--meshes", str(stored / "data"), "--out", str(out), "--views", "2", "--size", "32", *flags])
        open_views([out], "all", image_size=32)
        return {file.parent.name for file in out.glob("*/*/image_0.jpg") if file.stat().st_mtime_ns != before.get(file)}

    assert len(open_views([out], "all", image_size=32)) == 4 and "may now differ" in caplog.text
    assert render() == {"triangle-fan"}
    assert "2 of the objects" in caplog.text and "drawn differently" in caplog.text
    shutil.rmtree(out / "unlabelled/wedge")
    assert render("--overwrite") == {"concave-u", "vertex-colour-255", "wedge"}
    assert not caplog.text

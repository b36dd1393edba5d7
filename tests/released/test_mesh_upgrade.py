"""What versions 0.1.0 and 0.2.0 stored of meshes that they misread: a render folder, and the inputs of a run."""

import json
import re

import pytest

from capsie_hub import CapsIEError
from capsie_train.cli import main
from capsie_train.data.sources import open_views
from capsie_train.recipes import stored_recipe
from capsie_train.run.pretrain import RunOptions, pretrain
from capsie_train.run.state import read_state, write_state
from helpers.paths import unpack


@pytest.fixture
def stored(tmp_path, request):
    """Of its data, 0.1.0 misread two files, read two rightly, and could not read one.

    0.2.0 drew a slicer's modifier, drew a placeholder that is now refused, and read two files rightly.
    """
    unpack(getattr(request, "param", "misread-meshes-v1"), tmp_path)
    return tmp_path


@pytest.fixture
def resume(stored):
    """The weights come from another stored run of the same model."""
    unpack("mesh-run-v1", stored / "other")
    inputs = json.loads((stored / "recipe.json").read_text())
    recipe = inputs.pop("recipe")
    steps = inputs.get("steps", 2)
    (stored / "run").mkdir()
    write_state(stored / "run", read_state(stored / "other/run") | {"recipe": recipe, "inputs": inputs, "steps": steps})

    def resume(data="data", **options):
        options = RunOptions(out=stored / "run", data=(str(stored / data),), evaluate_objects=0, **options)
        pretrain(stored_recipe(recipe), options)
        return read_state(stored / "run")

    return resume


def test_a_run_resumes_with_a_note_and_is_checked_exactly_from_then_on(stored, resume, caplog):
    assert resume()["step"] == 2  # two epochs of the three objects that it began with
    assert "cannot be checked" in caplog.text and "had 3 objects, and has 4" in caplog.text
    (stored / "data/concave-u.obj").write_text((stored / "data/wedge.obj").read_text())
    with pytest.raises(CapsIEError, match="--data has other content"):
        resume()


def test_a_run_is_refused_where_its_data_shows_a_change(stored, resume):
    with pytest.raises(CapsIEError, match="up was 'y' and is now 'z'"):
        resume(up="z")
    (stored / "data").rename(stored / "others")
    with pytest.raises(CapsIEError, match="--data has other content"):
        resume("others")


def test_a_render_folder_of_0_1_0_opens_and_is_redrawn_only_when_asked(stored, capsys):
    out = stored / "rendered"
    command = ["render", "--meshes", str(stored / "data"), "--out", str(out), "--views", "2", "--size", "32"]
    with pytest.raises(SystemExit):
        main(command)
    assert "--overwrite" in capsys.readouterr().err and len(open_views([out], "all", image_size=32)) == 4
    main([*command, "--overwrite"])
    assert len(open_views([out], "all", image_size=32)) == 5


@pytest.mark.parametrize("stored", ["misread-meshes-v2"], indirect=True)
def test_a_run_of_0_2_0_resumes_without_the_file_that_is_now_refused(stored, resume, caplog):
    assert resume(hold_out=False)["step"] == 3  # the length that it began with
    assert "had 4 objects, and has 3" in caplog.text


@pytest.mark.parametrize("stored", ["misread-meshes-v2"], indirect=True)
def test_a_render_folder_of_0_2_0_names_the_mesh_that_is_now_read_differently(stored, capsys):
    out = stored / "rendered"
    command = ["render", "--meshes", str(stored / "data"), "--out", str(out), "--views", "2", "--size", "32"]
    with pytest.raises(SystemExit):
        main(command)
    assert re.search("1 of the meshes .* such as unlabelled/bambu-modifier", capsys.readouterr().err)
    main([*command, "--overwrite"])
    assert "Rendered 1 objects, 2 were already there" in capsys.readouterr().out
    assert len(open_views([out], "all", image_size=32)) == 4

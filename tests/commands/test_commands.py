import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

from capsie_hub import CapsIE, Gallery, __version__
from capsie_hub.cli import main
from capsie_hub.commands.bulk import cell_text, write_csv
from capsie_hub.images.sheet import contact_sheet
from capsie_hub.rotations import angle_between
from capsie_hub.store.zoo import ZOO
from capsie_train.data.sources import open_views
from helpers.paths import ROOT
from helpers.tiny import random_images, tiny_model

IMAGES = random_images(3)
NAMES = ["photos/=cmd 2.png", "photos/=cmd 10.PNG", "photos/żółw.png"]


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(autouse=True)
def workspace(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    Path("photos").mkdir()
    for name, pixels in zip(NAMES, IMAGES, strict=True):
        Image.fromarray(pixels).save(name)


def run(line, *more):
    main([*line.split(), *more])


def test_list_gives_size_download_and_purpose(capsys):
    run("list")
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert (
        "capsie-dino.v1 vit_small_patch14_dinov2 128 112 px wigner camera 93 MB 88 MB, facebook/dinov2-small" in lines
    )
    assert "capsie-32.v1 resnet18 32 64 px wigner camera 13 MB none" in lines
    assert f"capsie-32.v1 {ZOO['capsie-32.v1'].purpose}" in lines


def test_help_version_and_list_do_not_import_torch():
    script = """
import contextlib, sys
from capsie_hub.cli import COMMANDS, main
for line in ["--help", "--version", "list", *(f"{name} --help" for name in [*COMMANDS, "probe fit", "probe predict"])]:
    with contextlib.suppress(SystemExit):
        main(line.split())
    assert "torch" not in sys.modules, line
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert all(text in done.stdout for text in (f"capsie {__version__}\n", "capsie-64", "--axis-angle", "--finetune"))


def test_an_unknown_flag_is_named(capsys):
    with pytest.raises(SystemExit, match="1"):
        run("search photos photos --kk 3")
    assert "--kk" in capsys.readouterr().err


def test_embed_writes_both_formats_and_lists_what_it_skips(model, capsys):
    Path("photos/broken.jpg").write_text("text")
    for out in ("out.npz", "out.safetensors"):
        run(f"embed photos --model model --skip-unreadable --out {out}")
        run(f"embed photos --model model --batch-size 2 --skip-unreadable --out {out} --overwrite")
        assert "broken.jpg is not an image" in capsys.readouterr().err
    with np.load("out.npz") as npz, safe_open("out.safetensors", "np") as tensors:
        assert npz["names"].tolist() == json.loads(tensors.metadata()["capsie"])["names"] == NAMES
        for name, expected in model.encode(IMAGES)._asdict().items():
            np.testing.assert_allclose(npz[name], expected, atol=1e-4)
            np.testing.assert_array_equal(npz[name], tensors.get_tensor(name))


def test_search_prints_tabulates_draws_and_saves(monkeypatch, capsys):
    monkeypatch.chdir("photos")
    run("search . . --model ../model --k 2 --csv ../hits.csv --sheet ../hits.png")
    assert capsys.readouterr().out.splitlines()[:2] == ["=cmd 2.png", "  1.000  =cmd 2.png"]
    table = list(csv.reader(Path("../hits.csv").read_text(encoding="utf-8").splitlines()))
    assert len(table) == 7 and table[1][:3] == ["'=cmd 2.png", "1", "'=cmd 2.png"]
    assert Image.open("../hits.png").size == contact_sheet([[(None, "a\nb")] * 3] * 3, headings=["a"]).size

    run("search . . --model ../model --save-gallery ../index")
    monkeypatch.chdir("..")
    capsys.readouterr()
    run("search index", NAMES[2], "--k", "1", "--rotation", "0", "0", "0", "-1")
    assert capsys.readouterr().out.splitlines()[1] == f"  1.000  {Path(NAMES[2]).absolute()}"


def test_three_ways_to_ask_for_a_pose(model, capsys):
    def search(flags):
        run(f"search photos photos --model model {flags}")
        return capsys.readouterr()

    assert search("--by pose").out == search("--rotation 0 0 0 1").out != search("--by object").out
    turned = search("--axis-angle 0 2 0 90")
    assert turned == search("--rotation 0 0.7 0 0.7") and turned.out != search("--by pose").out
    assert "90.0 degrees about the axis 0.00 1.00 0.00" in turned.err and "Warning" not in turned.err
    mistaken = search("--rotation 0 1 0 90").err
    assert "1.3 degrees" in mistaken and "--axis-angle" in mistaken


def test_per_folder_gives_one_hit_of_every_folder(capsys):
    for number, pixels in enumerate(random_images(14)):
        Path(f"shop/product{number // 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(f"shop/product{number // 2}/{number}.png")
    run("search shop shop/product2/5.png --model model --by pose --per-folder")
    hits = [Path(line.split()[1]) for line in capsys.readouterr().out.splitlines()[1:]]
    assert hits[0].name == "5.png" and sorted(hit.parent.name for hit in hits) == [f"product{n}" for n in range(7)]


@pytest.mark.parametrize("index", ["photos", "index"])
def test_a_saved_gallery_is_refused_once_its_pictures_change(index, capsys):
    run(f"search photos {NAMES[2]} --model model --save-gallery {index}")
    run(f"search {index} {NAMES[2]}")
    Path(NAMES[0]).replace(NAMES[1])  # it keeps its old time
    shutil.copy(NAMES[2], "photos/new.png")
    with pytest.raises(SystemExit):
        run(f"search {index} {NAMES[2]}")
    assert re.search("1 new .*new.png.* 1 changed .* 1 gone .*--reindex", capsys.readouterr().err)
    run(f"search {index} {NAMES[2]} --reindex --save-gallery {index} --overwrite")
    run(f"search {index} {NAMES[2]}")
    assert capsys.readouterr().out.count("new.png") == 2


def test_a_folder_whose_pictures_were_all_replaced_is_not_taken_for_one_left_behind(capsys):
    run(f"search photos {NAMES[2]} --model model --save-gallery index")
    Path("photos").rename("queries")
    run("search index queries")
    Path("photos").mkdir()
    Image.fromarray(IMAGES[0]).save("photos/new.png")
    with pytest.raises(SystemExit):
        run("search index queries")
    assert re.search("1 new .* 3 gone", capsys.readouterr().err)


def test_a_gallery_from_python_is_checked_by_its_keys_unless_it_has_left_its_pictures(model, capsys):
    Gallery(model, "photos").save("index")
    Path(NAMES[0]).rename("query.png")
    with pytest.raises(SystemExit):
        run("search index query.png")
    assert "1 gone" in capsys.readouterr().err
    shutil.rmtree("photos")
    run("search index query.png")


def test_rendered_views_are_indexed_with_their_rotations():
    shutil.copytree(ROOT / "tests/fixtures/render-v1/rendered", "views")
    Image.fromarray(IMAGES[0]).save("views/contact_sheet.png")
    run("search views photos --k 1 --model model --save-gallery index")
    gallery = Gallery.load("index")
    assert [Path(key).name for key in gallery.keys] == ["image_0.jpg", "image_1.jpg"]
    truth = open_views(["views"], "train", image_size=32).read(0).rotations
    assert angle_between(gallery.rotations, torch.from_numpy(truth)).max() < 0.01


def test_search_reports_orientations_and_draws_keys_that_are_no_files(model, capsys):
    Gallery(model, IMAGES, keys=["a", 1, ("c", 2)], rotations=[0.6, 0, 0, 0.8]).save("index")
    run("search index photos --k 1 --csv hits.csv --sheet hits.jpg")
    rows = list(csv.DictReader(Path("hits.csv").read_text(encoding="utf-8").splitlines()))
    assert [row["key"] for row in rows] == ["a", "1", "('c', 2)"]
    assert float(rows[0]["qx"]) == pytest.approx(0.6, abs=1e-3)
    assert "3 tiles of hits.jpg are blank" in capsys.readouterr().err


def test_a_name_that_is_not_utf8_is_escaped(capsys):
    try:
        Path(NAMES[0]).rename(os.fsdecode(b"photos/\xff.png"))
    except (OSError, UnicodeError):
        pytest.skip("this file system takes only UTF-8 names")
    run("search photos photos --model model --csv hits.csv --sheet hits.png")
    assert r"photos/\udcff.png" in capsys.readouterr().out


def test_a_csv_file_holds_names_as_they_are(tmp_path):
    names = ["Screenshot 9.41\u202fAM.png", "写真\u30001.png", "a\xa0b.png", "می\u200cرود.png", "👩\u200d🔬.png"]
    write_csv(tmp_path / "names.csv", [map(cell_text, names)], overwrite=False)
    assert (tmp_path / "names.csv").read_text(encoding="utf-8").strip().split(",") == names


def test_a_name_that_the_output_stream_cannot_hold_is_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "cp1252", write_through=True))
    run("search photos photos --model model")
    assert rb"\u0142w.png" in written.getvalue()


def test_a_fault_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(CapsIE, "encode", lambda *args, **options: torch.ones(2) @ torch.ones(3))
    with pytest.raises(RuntimeError, match="size"):
        run("embed photos --model model --out out.npz")


@pytest.mark.parametrize("allocate", [bytearray, torch.empty])
def test_running_out_of_memory_is_one_line(allocate, monkeypatch, capsys):
    monkeypatch.setattr(CapsIE, "encode", lambda *args, **options: allocate(2**60))
    with pytest.raises(SystemExit):
        run("embed photos --model model --out out.npz")
    (error,) = capsys.readouterr().err.splitlines()
    assert "Out of memory" in error


def test_rotation_of_a_view_to_itself_is_none(capsys):
    run("rotation --model model --modes 2", NAMES[0], NAMES[0])
    frame, _, best, second, _ = capsys.readouterr().out.splitlines()
    assert "camera" in frame
    assert best.split()[:2] == ["1.000", "0.0"] and float(second.split()[1]) > 20


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed photos --out out.txt", ".npz or .safetensors"),
        ("embed photos --out kept.npz", "--overwrite"),
        ("embed --out out.npz", "No images"),
        ("embed absent --out out.npz", "absent"),
        ("embed model --out out.npz", "holds no images"),
        ("embed photos broken.jpg --out out.npz", "--skip-unreadable"),
        ("search photos photos --rotation 0 0 0 0", "zero quaternion"),
        ("search photos photos --k 0", "--k"),
        ("search photos photos --sheet out.svg", ".png"),
        ("search photos photos --csv kept.npz", "--overwrite"),
        ("search photos photos --csv x.png --sheet x.png", "would both write"),
        ("search photos broken.jpg --sheet broken.jpg --overwrite", "one of the images to read"),
        ("search photos photos --save-gallery model --overwrite", "not a capsie-gallery file"),
        ("search photos photos --csv model/model.safetensors --overwrite", "is no table"),
        ("search photos photos --csv photos/żółw.png --overwrite", "is no table"),
        ("search photos photos --axis-angle 0 0 0 30", "not all zeros"),
        ("search photos photos --axis-angle 0 1 0 30 --rotation 0 0 0 1", "one of them"),
        ("search photos photos --axis-angle 0 1 0 30 --by object", "takes no turn"),
        ("embed photos --out model/model.safetensors --overwrite", "did not write"),
        ("embed photos --out broken.jpg/out.npz", "Could not write broken.jpg/out.npz"),
        ("rotation broken.jpg broken.jpg", "broken.jpg is not an image"),
        ("demo --out out.txt", ".png"),
        ("rotation photos photos", "is a folder"),
    ],
)
def test_mistakes_end_in_one_line_and_write_nothing(line, message, capsys):
    Path("broken.jpg").write_text("text")
    Path("kept.npz").write_text("kept")
    with pytest.raises(SystemExit) as stop:
        run(f"{line} --model model")
    (error,) = capsys.readouterr().err.splitlines()
    assert stop.value.code == 1 and message in error
    assert sorted(path.name for path in Path().iterdir()) == ["broken.jpg", "kept.npz", "model", "photos"]
    assert Path("kept.npz").read_text() == "kept"


def test_a_contact_sheet_places_pictures_and_captions():
    red = np.full((8, 8, 3), (255, 0, 0), np.uint8)
    sheet = np.asarray(contact_sheet([[(None, ""), (red, "a very long caption")]], size=32))
    assert (sheet[8:40, 48:80] == (255, 0, 0)).all()
    assert sheet[40:, 48:80].min() < 128 and sheet[:, :46].min() == 255


@pytest.mark.parametrize("frame", ["camera", "object"])
def test_a_search_says_when_its_turn_is_about_the_objects_axes(frame, capsys):
    tiny_model(frame=frame, predictor="hypernetwork").save_pretrained("framed")
    run("search photos photos --model framed --axis-angle 0 1 0 30")
    assert ("own axes" in capsys.readouterr().err) == (frame == "object")

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from capsie_hub import CapsIEError, Probe
from capsie_hub.cli import main
from capsie_hub.commands.probe.confusion import CELL, MAX_CLASSES, RIGHT_COLOUR, WRONG_COLOUR, draw_confusion
from capsie_hub.commands.probe.examples import read_examples
from helpers.command_lines import overridden
from helpers.data_samples import workbook
from helpers.tiny import random_images, tiny_model

FILES = [f"photos/{name}/{number}.png" for name in ("=dark", "clär") for number in range(10)]
FIT = "probe fit --model model --epochs 20 --out probe"


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(autouse=True)
def workspace(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    for number, (file, pixels) in enumerate(zip(FILES, random_images(20) // 4, strict=True)):
        Path(file).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels + 190 * (number >= 10)).save(file)


def predictions():
    main(["probe", "predict", "probe", FILES[0], FILES[-1], "--csv", "out.csv", "--overwrite"])
    return list(csv.DictReader(Path("out.csv").read_text(encoding="utf-8").splitlines()))


def examples(content, column=None, task=None):
    Path("table.csv").write_bytes(content if isinstance(content, bytes) else content.format(*FILES[9:]).encode())
    return read_examples(Path("table.csv"), [column] if column else [], (), task, without=Path()).labels


def test_a_folder_for_each_class_then_a_table_of_numbers_in_its_place(model, capsys):
    Path("photos/clär/broken.png").write_text("text")
    main(f"{FIT} photos --skip-unreadable".split())
    assert "Validation: accuracy 1.0, chance 0.5, examples 4" in capsys.readouterr().out
    assert Path("probe/confusion.png").exists()
    rows = predictions()
    assert [row["label"] for row in rows] == ["'=dark", "clär"] and float(rows[0]["probability"]) > 0.9
    for refused in (f"{FIT} photos --skip-unreadable", f"probe predict probe {FILES[0]} --csv {FILES[1]} --overwrite"):
        with pytest.raises(SystemExit):
            main(refused.split())

    Path("table.csv").write_text("".join(f"{file};{n // 10 * 8},5\n" for n, file in enumerate(FILES)), encoding="utf-8")
    main(overridden(FIT.split(), ["table.csv", "--overwrite", "--finetune", "--epochs", 1]))
    assert [float(row["label"]) for row in predictions()] == pytest.approx([0.5, 8.5], abs=2)
    assert not Path("probe/confusion.png").exists()
    assert not Probe.from_pretrained("probe").model.embed(FILES[0]).equal(model.embed(FILES[0]))


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ("file,label\n{0},007\n{1},1\n", {}, ["007", "1"]),
        ("{0},target\n{1},b", {}, ["target", "b"]),
        ("Sorte;Foto\r\na, b;{0}\r\n\r\nc;{1}\r\n", {}, ["a, b", "c"]),
        ("My list\nid,Path,Class\n1,{0},a\n2,{1},b", {}, ["a", "b"]),
        ("file\tlabel\tWeight\n{0}\ta\t2\n{1}\tb\t3", {"column": "weight", "task": "regression"}, [2.0, 3.0]),
        ("file,angle\n{0},0\n{1},90", {"task": "classification"}, ["0", "90"]),
        ("file,triangle area\n{0},0.5\n{1},337.5", {}, [0.5, 337.5]),
        ("file,label\n{0},0.5\n{1},x", {"task": "classification"}, ["0.5", "x"]),
        ("file;label\n{0};1,200\n{1};0,5", {}, [1.2, 0.5]),
        ("file,label\n{0},1.250\n{1},2.125", {}, [1.25, 2.125]),
        ("file,label,note\n{0},1.250,red; worn\n{1},2.125,", {}, [1.25, 2.125]),
        ("Path,D:\\shots\nfile,label\n{0},a\n{1},b", {}, ["a", "b"]),
        (workbook(f"file,note\n{FILES[0]},blurred", f"file,label\n{FILES[0]},a"), {}, ["a"]),
        ("file,label\nphotos\\clär\\0.png,é".encode("cp1252"), {}, ["é"]),
    ],
)
def test_tables_as_people_save_them(table, options, expected):
    assert examples(table, **options) == expected


@pytest.mark.parametrize(
    ("label", "warning"),
    [
        ("Cup", "'cup' and 'Cup' differ only in case"),
        ("cup.", "only one image, such as 'cup.'"),
        ("NaN", "'NaN' counts as a class"),
        ("#DIV/0!", "'#DIV/0!' counts as a class"),
    ],
)
def test_doubtful_classes_are_named(label, warning, capsys):
    assert examples("file,label\n{0},cup\n{1},cup\n{2}," + label) == ["cup", "cup", label]
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "one column of image files"),
        ("file,label\n", "one column of image files"),
        ("file,a,b\n{0},1,2", "--label-column"),
        ("file,label\n{0},a\n{1},", "line 3 has no label"),
        ("file,label\n{0},1,5", "line 2 has more cells"),
        ("file,label\n{0},0.5\n{1},n/a", "'n/a' .* is no number"),
        ('file,label\n{0},950\n{1},"1,200"', "1,200 .* may mark thousands"),
        ("file;label\n{0};-12.500\n{1};950", "-12.500 .* may mark thousands"),
        ('file,target\n{0},"1,200"\n{1},"12,500"\n{2},"3,000"', "1,200 .* may mark thousands"),
        ("file;target\n{0};1.200\n{1};12.500", "1.200 .* may mark thousands"),
        ("file,angle\n{0},0\n{1},337.5", "under 'angle' .* --period 360"),
        ("file,Yaw (deg)\n{0},0\n{1},90", "--period 360"),
        ("file,label\n{0},10°\n{1},350°", "--period 360"),
        ("".join(f"{{{n}}},{45 * n}\n" for n in range(8)), "--period 360"),
        ("file,kind\nabsent,a\n{0},b", "line 2: there is no file absent"),
        ("target,kind\n{0},a", "'target' .* holds the files"),
        ("file,label\n{0},a\n{0},b", "a second time"),
        ("file,label\nabsent.png,a", "line 2: there is no file absent.png"),
    ],
)
def test_an_unclear_table_is_refused(table, message):
    with pytest.raises(CapsIEError, match=message):
        examples(table)


@pytest.mark.parametrize("header", ["file,kind\n", "file,label\n", "Foto,Sorte\n", "Cups\nfile,kind\n", ""])
def test_a_first_picture_without_a_suffix_is_kept(header):
    Path(FILES[0]).rename("noext")
    assert examples(header + "noext,a\n{0},a\n{1},b") == ["a", "a", "b"]


def test_lines_above_the_first_image_are_not_dropped_silently(capsys):
    assert examples("Foto,Sorte\nabsent,a\n{0},a\n{1},b") == ["a", "b"]
    assert "is read from line 3" in capsys.readouterr().err


def write_columns():
    rows = [
        f"{file};{file.split('/')[1]};{350 if n < 10 else 20}°;{n // 10},5;O{n // 2}" for n, file in enumerate(FILES)
    ]
    Path("table.csv").write_text("\n".join(["file;Kind;Azimuth;Size;Object", *reversed(rows)]), encoding="utf-8")


def test_columns_an_angle_and_groups_from_a_file_of_embed(capsys):
    write_columns()
    for stored in ("all.npz", "all.safetensors"):
        main(f"embed photos --model model --out {stored}".split())
    columns = "--label-column kind --label-column azimuth --label-column size --period Azimuth=360"
    main(f"{FIT} {columns} table.csv --group-column object --encoding all.npz".split())
    assert "kind/accuracy 1.0, kind/chance 0.5, azimuth/r2 0.9" in capsys.readouterr().out
    rows = predictions()
    assert [row["kind"] for row in rows] == ["'=dark", "clär"]
    assert [float(row["azimuth"]) for row in rows] == pytest.approx([350, 20], abs=5)
    assert [float(row["size"]) for row in rows] == pytest.approx([0.5, 1.5], abs=0.2)
    capsys.readouterr()
    main(["probe", "predict", "probe", stored])
    name, kind, azimuth, _ = capsys.readouterr().out.splitlines()[0].split("  ")
    assert (Path(name), kind, float(azimuth)) == (Path(FILES[0]), "=dark", pytest.approx(float(rows[0]["azimuth"])))


def test_folders_as_groups_and_one_column_of_angles(capsys):
    write_columns()
    main(f"{FIT} table.csv --label-column azimuth --period 360".split())
    assert [float(row["label"]) for row in predictions()] == pytest.approx([350, 20], abs=5)
    for number, file in enumerate(map(Path, FILES)):
        (file.parent / f"object{number // 5}").mkdir(exist_ok=True)
        file.rename(file.parent / f"object{number // 5}" / file.name)
    assert "Held out whole, with 4 images in all: o" in capsys.readouterr().out  # by the column headed Object
    main(f"{FIT} photos --overwrite".split())
    assert f"with 10 images in all: {Path('photos/=dark/object')}" in capsys.readouterr().out
    main(f"{FIT} photos --no-group-by-folder --overwrite".split())
    assert "Held out 4 images at random" in capsys.readouterr().out


def test_mistaken_columns_groups_and_encodings_are_named(capsys):
    write_columns()
    tiny_model(seed=1).save_pretrained("other")
    main(["embed", "photos", "--model", "other", "--out", "other.npz"])
    main(["embed", FILES[0], "--model", "model", "--out", "one.npz"])
    Path("cut.npz").write_bytes(Path("one.npz").read_bytes()[:300])
    for flags, message in {
        "photos --encoding other.npz": "written with --model other",
        "photos --encoding one.npz": "lacks 19 of the images",
        "photos --encoding cut.npz": "is damaged",
        "photos --group-by-folder": "No group can be held out",
        "photos --group-column object": "Use --group-by-folder",
        "table.csv --label-column kind --group-column thing": "Check --group-column",
        "table.csv --label-column kind --period azimuth=360": "Name it in --label-column",
        "table.csv --label-column kind --period 360": "is no number",
        "table.csv --label-column azimuth --period 360 --period 180": "two periods",
    }.items():
        with pytest.raises(SystemExit):
            main(f"{FIT} {flags}".split())
        assert message in capsys.readouterr().err


def test_splits_are_not_taken_for_classes():
    Path("data").mkdir()
    Path("photos").rename("data/train")
    with pytest.raises(CapsIEError, match="splits, not classes"):
        read_examples(Path("data"), (), (), None, without=Path())


def test_the_confusion_matrix_has_true_classes_in_its_rows_and_a_bounded_size():
    pixels = np.asarray(draw_confusion([("a", "b"), ("b", "b")]))
    wrong, right = (np.argwhere((pixels == colour).all(2)).min(0) for colour in (WRONG_COLOUR, RIGHT_COLOUR))
    assert (right - wrong).tolist() == [CELL, 0]
    assert max(draw_confusion([(n, n + 1) for n in range(5000)]).size) < (MAX_CLASSES + 5) * CELL


def test_an_unwritable_folder_is_refused_before_the_fit(capsys, monkeypatch):
    monkeypatch.setattr(Probe, "fit", lambda *_, **__: pytest.fail("the fit began"))
    Path("probe").touch()
    with pytest.raises(SystemExit):
        main(f"{FIT} photos".split())
    assert "Could not write probe" in capsys.readouterr().err

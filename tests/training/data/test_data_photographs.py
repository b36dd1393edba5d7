import itertools
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import image_batches
from capsie_hub.store import spreadsheet
from capsie_train.data.pack.command import pack
from capsie_train.data.readers.eth80 import read_eth80
from capsie_train.data.readers.photographs import parse_table, read_table
from capsie_train.data.sources import open_views
from capsie_train.data.views.latents import WORLD_TO_CAMERA, rotations_from_viewpoints
from capsie_train.evaluation.protocol import evaluate_model
from helpers.data_samples import assert_same_views, members_of, picture, workbook, write_archive, write_photographs
from helpers.tiny import tiny_model

HEADER = "file,object,label,azimuth,elevation\n"
ROWS = "mug/10.jpg,mug,cup,-45.5,30\nmug/2.jpg,mug,cup,90,22.5\ncafé/a.jpg,café,,0,45\n"
TABLE = HEADER + ROWS
EUROPEAN = TABLE.replace(",", ";").replace(".5", ",5")
QUATERNIONS = "file,object,qx,qy,qz,qw\n"


def parsed(text):
    return parse_table(text if isinstance(text, bytes) else text.encode(), "views.csv")


FORMS = {
    "plain": TABLE,
    "semicolons and decimal commas": EUROPEAN,
    "quoted decimal commas": TABLE.replace("-45.5", '"-45,5"').replace("22.5", '"22,5" '),
    "tabs in UTF-16": TABLE.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a mark": TABLE.encode("utf-16-le"),
    "a BOM and CRLF": TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows-1252": EUROPEAN.encode("cp1252"),
    "a workbook": workbook(TABLE),
    "a workbook with other sheets": workbook("", "Notes", TABLE, "Title\n\n" + TABLE, hidden=[2]),
    "old Mac line ends": TABLE.replace("\n", "\r"),
    "decomposed accents": unicodedata.normalize("NFD", TABLE),
    "header case and units": " File name,OBJECT ,Class,Azimuth (°),Elevation [deg]\n" + ROWS,
    "blank rows": "\n,,,,\n" + TABLE.replace("\n", "\n\n,,,,\n"),
    "title rows": 'sep=;\nObject, "file" list; 5" turntable;;;\n' + EUROPEAN,
    "backslashes": TABLE.replace("mug/", ".\\mug\\"),
    "spaces": TABLE.replace(",", " , "),
    "notes and totals": TABLE + "# taken on Monday, twice\nTotal,,,44.5,97.5\nEnd of list\n",
    "a repeated header": TABLE.replace("\ncafé", f"\n{HEADER}café"),
    "other columns": "".join(f"{number or ''},{row},{number or ''}\n" for number, row in enumerate(TABLE.split())),
    "typographic numbers": TABLE.replace("-45.5", "\u221245.5°").replace("90", "9E+01"),
    "no label spelled out": TABLE.replace(",,", ",N/A,"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_in_every_form(form):
    table = parsed(FORMS[form])
    assert (table.catalogue.names, table.catalogue.classes, table.catalogue.labels) == (
        ["café", "mug"],
        ["cup"],
        [-1, 0],
    )
    assert table.files == [["café/a.jpg"], ["mug/2.jpg", "mug/10.jpg"]]
    expected = rotations_from_viewpoints(np.array([0, 90, -45.5]), np.array([45, 22.5, 30]))
    np.testing.assert_allclose(np.concatenate(table.rotations), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no column file, object"),
        (ROWS, "no column file, object"),
        (HEADER, "no rows"),
        (b"\x81\0\x81", "not text"),
        (workbook(TABLE, TABLE), "several sheets"),
        (workbook("Title\n\n" + TABLE.replace("90", "ninety")), "line 5: azimuth is 'ninety'"),
        (b"PK\x03\x04", "workbook"),
        ("file,object,azimuth\na.jpg,a,0", "no column elevation"),
        ("file,object,File,azimuth,elevation\n", "two columns named file"),
        (TABLE.replace("22.5", "22,5"), "line 3: .*decimal commas"),
        ("Title\n\n" + TABLE.replace("90", "ninety"), "line 5: azimuth is 'ninety'"),
        (TABLE.replace("90", "nan"), "line 3: azimuth is 'nan'"),
        (TABLE.replace("0,45", ","), "line 4: there is no rotation"),
        (TABLE.replace("90", '"1,080"'), "line 3: .*1,080 may mark thousands"),
        (TABLE.replace("90,22.5", "22.5,120"), "line 3: the elevation"),
        (TABLE.replace("mug,cup,90", ",,90"), "line 3: object is empty"),
        (TABLE.replace("mug,cup,90", "Mug,cup,90"), "line 3: .*only in case"),
        (TABLE.replace("cup,90", "pot,90"), "line 3: .*'pot' here and 'cup' above"),
        (TABLE.replace("mug/2", "mug\\10"), "line 3: mug/10.jpg is also on line 2"),
        (TABLE.replace("mug/2", '"mug/2'), "line 3: a quotation mark"),
        (HEADER + "a.jpg,a,,1.57,0.52", "may be radians"),
        (QUATERNIONS + "a.jpg,a,0,0,0,0", "line 2: .*no unit quaternion"),
        (QUATERNIONS + "a.jpg,a,707107,0,0,707107", "line 2: .*decimal marks"),
        ("file,object,qx,qy,qz,qw,azimuth,elevation\na.jpg,a,0,0,0,1,10,10", "Remove one set"),
        (TABLE.replace("label", "split"), "line 2: the split is 'cup'"),
        (TABLE.replace("label", "split").replace("cup", "val"), "line 4: 'café' has no split"),
    ],
)
def test_an_ambiguous_or_wrong_table_names_the_cause(text, message):
    with pytest.raises(CapsIEError, match=f"^views.csv.*{message}"):
        parsed(text)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_accents_survive_every_encoding_in_short_and_padded_tables(encoding):
    names = ["café", "Größe", "½", "ÀÉ", "œuf", "5€ “x”", *([] if encoding == "cp1252" else ["杯子", "кружка", "🙂"])]
    for name, rows, padding in itertools.product(names, (0, 120), (0, 1, 4, 1000)):
        text = HEADER + "".join(f"{row}.jpg,{name if row == rows // 2 else 'a'},,{row},30\n" for row in range(rows + 1))
        assert set(parsed((text + "\0" * padding).encode(encoding)).catalogue.names) - {"a"} == {name}


def test_a_workbooks_numbers_are_not_ambiguous():
    table = parsed(workbook(HEADER + "a.jpg,7,1,1.234,30"))
    assert (table.catalogue.names, table.catalogue.classes) == (["7"], ["1"])
    np.testing.assert_allclose(table.rotations[0], rotations_from_viewpoints(np.array([1.234]), np.array([30])))


def test_a_folder_with_a_workbook_opens_and_packs(tmp_path):
    root = write_photographs(tmp_path / "photographs")
    expected = open_views([root], "all", image_size=12)
    (root / "Views.xlsx").write_bytes(workbook((root / "views.csv").read_text(encoding="utf-8")))
    (root / "views.csv").unlink()
    pack(root, out=tmp_path / "a")
    pack(write_archive(tmp_path / "set.tar", members_of(root)), out=tmp_path / "b")
    for source in (root, root / "Views.xlsx", tmp_path / "a", tmp_path / "b"):
        assert_same_views(open_views([source], "all", image_size=12), expected)


def test_a_table_over_the_limit_is_refused_unread(tmp_path, monkeypatch):
    with (tmp_path / "views.csv").open("wb") as file:
        file.truncate(257 << 20)
    monkeypatch.delattr(Path, "read_bytes")
    with pytest.raises(CapsIEError, match="the limit is 268,435,456"):
        open_views([tmp_path], "all", image_size=12)
    with pytest.raises(CapsIEError, match="the limit is 268,435,456"):
        pack(tmp_path, out=tmp_path / "pack")
    monkeypatch.setattr(spreadsheet, "MAX_DESCRIPTION_BYTES", 10_000)
    with pytest.raises(CapsIEError, match="once unzipped"):
        parsed(workbook(TABLE * 100))


def test_quaternions_go_by_their_names_and_radians_by_their_unit():
    np.testing.assert_allclose(parsed("qw;qz;qy;qx;object;file\n0,8;0;0;0,6;a;a.jpg").rotations[0], [[0.6, 0, 0, 0.8]])
    table = parsed(f"file,object,azimuth_rad,elevation_rad\na.jpg,a,0,{np.pi / 4}")
    np.testing.assert_allclose(table.rotations[0][0], WORLD_TO_CAMERA.as_quat(), atol=1e-6)


@pytest.mark.parametrize(
    ("azimuth", "elevation", "camera"), [(0, 0, [0, 1, 0]), (90, 0, [-1, 0, 0]), (180, 60, [0, -0.5, 0.75**0.5])]
)
def test_the_camera_goes_anticlockwise_from_the_front_and_stays_level(azimuth, elevation, camera):
    right, down, forward = Rotation.from_quat(
        rotations_from_viewpoints(np.array([azimuth]), np.array([elevation]))[0]
    ).as_matrix()
    np.testing.assert_allclose(-forward, camera, atol=1e-6)
    assert abs(right[2]) < 1e-6 and down[2] < 0


def test_a_split_column_decides():
    table = parsed("file,object,split,qx,qy,qz,qw\na.jpg,a,Train,0,0,0,1\nb.jpg,b,test,0,0,0,1\nc.jpg,c,val,0,0,0,1")
    assert table.catalogue.validation == [False, True, True]


def test_photographs_look_as_they_do_in_inference(tmp_path):
    views = open_views([write_photographs(tmp_path)], "all", image_size=12)
    assert (views.names, views.view_counts.tolist()) == (["café pot", "mug", "thing"], [2, 3, 1])
    for index, name in enumerate(views.names):
        np.testing.assert_array_equal(views.read(index).images, next(image_batches(tmp_path / name, 12)).pixels)
    assert views.read(1, [2]).latents is None
    np.testing.assert_allclose(views.read(1, [2]).rotations, rotations_from_viewpoints(np.array([80]), np.array([20])))
    assert views.sample(2, 2, np.random.default_rng(0)).images.shape == (2, 12, 12, 3)


def test_the_fingerprint_follows_the_photographs(tmp_path):
    def fingerprint(source):
        return open_views([source], "all", image_size=12).fingerprint

    root = write_photographs(tmp_path / "a")
    moved = shutil.copytree(root, tmp_path / "b")
    (moved / "café pot").rename(moved / unicodedata.normalize("NFD", "café pot"))
    assert fingerprint(root) == fingerprint(moved / "views.csv")
    shutil.copy(moved / "mug/10.jpg", moved / "mug/1.JPG")
    assert fingerprint(root) != fingerprint(moved)


def test_a_missing_or_broken_photograph_is_named(tmp_path):
    (write_photographs(tmp_path) / "mug/2.png").write_text("no picture")
    with pytest.raises(CapsIEError, match=r"2\.png is not an image"):
        open_views([tmp_path], "all", image_size=12).read(1)
    (tmp_path / "mug/2.png").unlink()
    with pytest.raises(CapsIEError, match=r"2\.png is missing \(1 of the 6"):
        open_views([tmp_path], "all", image_size=12)


def test_eth_80(third_party):
    views = open_views([third_party("eth-80.tar.gz") / "eth-80"], "all", image_size=32)
    assert views.classes == ["car", "cow", "cup", "dog", "horse"]
    assert (np.bincount(views.labels).tolist(), views.view_counts.tolist()) == ([10] * 5, [41] * 50)
    np.testing.assert_allclose(views.read(0, [0]).rotations, [[0.707107, 0, 0, 0.707107]], atol=1e-6)


def test_eth_80_as_published_is_read_packed_and_evaluated(tmp_path):
    root = tmp_path / "eth80-cropped256"
    for number, name in enumerate(["cup1", "car11", "car2"]):
        (root / name / "maps").mkdir(parents=True)
        for view, angles in enumerate(["000-000", "022-090", "066-027"]):
            picture(number, view).save(root / name / f"{name}-{angles}.png")
            picture(0, 0).save(root / name / "maps" / f"{name}-{angles}-map.png")
    views = open_views([root], "all", image_size=16)
    assert (views.names, views.classes, views.labels.tolist()) == (["car2", "car11", "cup1"], ["car", "cup"], [0, 0, 1])
    np.testing.assert_array_equal(views.read(1).images, [picture(1, view) for view in range(3)])
    expected = [[0.707107, 0, 0, 0.707107], [0.392847, 0.587938, 0.392847, 0.587938]]
    np.testing.assert_allclose(views.read(0).rotations[:2], expected, atol=1e-6)
    pack(root, out=tmp_path / "pack")
    assert_same_views(open_views([tmp_path / "pack"], "all", image_size=16), views)
    results = evaluate_model(tiny_model(), photographs=root, gallery_view="066-027", tasks=["photographs/identity"])
    assert "photographs/identity/embedding" in results["scores"]
    shutil.copytree(root / "car2", root / "car2 copy")
    with pytest.raises(CapsIEError, match="Keep one copy"):
        open_views([root], "all", image_size=16)


@pytest.mark.parametrize("folder", ["{name}", "1/{number}"])
def test_eth_80s_file_names_give_what_its_table_says(folder, third_party, tmp_path):
    listed = read_table(third_party("eth-80.tar.gz") / "eth-80/views.csv")
    for number, (name, files) in enumerate(zip(listed.catalogue.names, listed.files, strict=True)):
        place = tmp_path / folder.format(name=name, number=number)
        place.mkdir(parents=True)
        for file in files:
            (place / f"{name}-{Path(file).stem}.png").touch()
    found = read_eth80(tmp_path)
    assert found.catalogue == listed.catalogue
    assert [[file[-11:-4] for file in files] for files in found.files] == [
        [file[-11:-4] for file in files] for files in listed.files
    ]
    first, second = (Rotation.from_quat(np.concatenate(table.rotations)) for table in (found, listed))
    assert (first * second.inv()).magnitude().max() < 1e-5

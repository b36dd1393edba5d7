import shutil
import unicodedata

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from capsie_hub.errors import CapsIEError
from capsie_hub.images import image_batches
from capsie_train.data.readers.table import parse_table
from capsie_train.data.sources import open_views
from capsie_train.views.latents import WORLD_TO_CAMERA, rotations_from_viewpoints
from data_samples import write_photographs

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

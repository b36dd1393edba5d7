"""`capsie pose`: resuming, videos, depth and several objects. Canned answers stand in for the search."""

import csv
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from capsie_hub import PoseEstimator, SearchSettings
from capsie_hub.cli import main
from capsie_hub.commands.pose.footage import listed_frames, named_files, video_frames
from capsie_hub.commands.pose.search import declared_symmetries
from capsie_hub.errors import CapsIEError
from capsie_hub.images import read_image
from capsie_hub.mesh import TriangleMesh
from capsie_hub.pose.cameras.depth import read_depth
from capsie_hub.pose.found import Pose
from capsie_hub.pose.search import instances
from helpers.pose_samples import INTRINSICS, SHORT_SEARCH, SIZE, bracket, photograph, placed, tiny_model, write_clip

TRUTH = placed(1)
IMAGE, _, BOX = photograph(TRUTH)
BOXED = ["--box", *map(str, BOX)]
DEPTH = ["--depth", "frames/depth"]
TIMES = [0, 0.04, 0.12]  # a phone's frames are not evenly spaced


@pytest.fixture(scope="module")
def estimator():
    mesh = bracket()
    in_millimetres = TriangleMesh(mesh.vertices, mesh.faces, mesh.colours, unit=0.001)
    return PoseEstimator(tiny_model(), in_millimetres, templates=3, settings=SHORT_SEARCH)


@pytest.fixture(scope="module")
def saved(estimator, tmp_path_factory):
    return [str(estimator.save(tmp_path_factory.mktemp(name))) for name in "ab"]


@pytest.fixture(autouse=True)
def frames(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frames/depth").mkdir(parents=True)
    for number in (10, 2, 1):
        IMAGE.save(f"frames/{number}_rgb.png", compress_level=1)
        Image.fromarray(np.full(SIZE[::-1], 4000 + number, np.uint16)).save(f"frames/depth/{number}_depth.png")


class Calls(list):
    """The options of each estimate. The one numbered `fails_at` is interrupted."""

    fails_at = None
    confidence = 0.9

    def answer(self, image, **options):
        if len(self) == self.fails_at:
            self.fails_at = None
            raise KeyboardInterrupt
        self.append(options | {"depth": options["depth"] if options["depth"] is None else read_depth(options["depth"])})
        return Pose(TRUTH, BOX, self.confidence, INTRINSICS, "given", read_image(image).size, unit=0.001)


@pytest.fixture
def calls(estimator, monkeypatch):
    made = Calls()

    def track(_, images, *, depth, **start):
        return (made.answer(image, depth=one, **start) for image, one in zip(images, depth, strict=True))

    monkeypatch.setattr(PoseEstimator, "estimate", lambda _, image, **options: made.answer(image, **options))
    monkeypatch.setattr(PoseEstimator, "track", track)
    monkeypatch.setattr(PoseEstimator, "load", lambda *args, **options: estimator)
    return made


def run(meshes, *words, source="frames"):
    main(["pose", *([meshes] if isinstance(meshes, str) else meshes), source, *words])


def refused(capsys, *arguments, **options):
    with pytest.raises(SystemExit):
        run(*arguments, **options)
    return capsys.readouterr().err


def records(name):
    text = Path(name).read_text()
    return json.loads(text)["poses"] if name.endswith("json") else list(csv.DictReader(text.splitlines()))


def write_video(name, rotation=0):
    with av.open(name, "w") as container:
        stream = container.add_stream("h264", 25, {"preset": "ultrafast"})
        stored = IMAGE.rotate(-rotation, expand=True)
        stream.width, stream.height = stored.size
        stream.set_display_rotation(rotation)
        for time in TIMES:
            frame = av.VideoFrame.from_image(stored)
            frame.pts, frame.time_base = round(25 * time), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


@pytest.mark.parametrize("out", ["poses.json", "poses.csv"])
def test_an_interrupted_run_keeps_its_poses_and_resumes(saved, calls, capsys, out):
    command = [*DEPTH, "--out", out, "--overlay", "drawn", "--save", "kept"]
    calls.fails_at = 2
    refused(capsys, saved[0], *command)
    assert [Path(record["image"]).name for record in records(out)] == ["1_rgb.png", "2_rgb.png"]
    assert out.endswith("csv") or json.loads(Path(out).read_text())["complete"] is False
    assert not Path("kept").exists()
    for name in (out, f".{out}.progress"):  # as a kill in the middle of a write leaves them
        with Path(name).open("a") as file:
            file.write('{"files": [["fra')
    run(saved[0], *command)
    assert len(calls) == 3 and len(list(Path("drawn").glob("*.jpg"))) == 3
    run(saved[0], *DEPTH, "--out", f"whole-{out}")
    assert Path(out).read_bytes() == Path(f"whole-{out}").read_bytes()
    assert not list(Path().glob(".*"))
    assert "already exists" in refused(capsys, saved[0], *command)


@pytest.mark.parametrize("change", ["picture", "depth", "order", "flag", "mesh"])
def test_a_run_does_not_resume_after_a_change(saved, calls, capsys, change):
    command = [*DEPTH, "--out", "poses.json"]
    calls.fails_at = 2
    refused(capsys, saved[0], *command)
    before = Path("poses.json").read_bytes()
    if change == "picture":
        IMAGE.rotate(1).save("frames/2_rgb.png")
    elif change == "depth":
        Path("frames/depth/1_depth.png").write_bytes(Path("frames/depth/2_depth.png").read_bytes())
    elif change == "order":
        Path("frames/1_rgb.png").unlink()
    command += BOXED * (change == "flag")
    assert "cannot be resumed" in refused(capsys, saved[change == "mesh"], *command)
    assert Path("poses.json").read_bytes() == before
    run(saved[change == "mesh"], *command, "--overwrite")
    assert len(calls) - 2 == len(records("poses.json")) == 3 - (change == "order")


def test_depth_of_another_shape_is_found_before_the_work_starts(saved, calls, capsys):
    Image.fromarray(np.full((10, 10), 4000, np.uint16)).save("frames/depth/10_depth.png")
    assert "10 x 10" in refused(capsys, saved[0], *DEPTH) and not calls
    run(saved[0], *DEPTH, "--skip-unreadable")
    assert len(calls) == 2


def test_a_failed_overlay_loses_no_pose(saved, calls, capsys):
    Path("file").touch()
    refused(capsys, saved[0], *DEPTH, "--out", "poses.json", "--overlay", "file/drawn")
    assert len(records("poses.json")) == 1
    run(saved[0], *DEPTH, "--out", "poses.json", "--overlay", "drawn")
    assert len(calls) == len(records("poses.json")) == len(list(Path("drawn").glob("*.jpg"))) == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out frames/1_rgb.png/poses.json", "Could not write"),
        ("--out notes.csv --overwrite", "not a table of poses"),
        ("--depth-scale 2", "needs --depth"),
        ("--depth frames/depth/1_depth.png", "one file, for"),
        ("--all --track", "Give one of them"),
        ("--all --box 1 1 50 50", "Give one of them"),
        ("--camera notes.csv --intrinsics 1 1 1 1", "Give one of them"),
        ("--camera notes.csv", "no camera matrix"),
        ("--symmetries notes.csv", "Omit --symmetries"),
        ("--track --distance 1 2", "Give one of them"),
        ("--overlay drawn.avi", "takes a folder or"),
    ],
)
def test_mistakes_are_refused_before_any_work(saved, calls, capsys, flags, message):
    Path("notes.csv").write_text("mine")
    assert message in refused(capsys, saved[0], *flags.split())
    assert not calls


def test_depth_is_paired_and_scaled_and_each_box_and_mesh_is_used(saved, calls, capsys):
    second = ["--box", "1", "2", "60", "70"]
    run(saved[0], *DEPTH, "--depth-scale", "0.1", *BOXED, *second, "--distance", "9", "900", "--out", "one.csv")
    assert calls[0]["distance"] == (9, 900)
    assert [call["depth"][0, 0] for call in calls[::2]] == pytest.approx([400.1, 400.2, 401])
    assert [call["box"] for call in calls] == [BOX, (1, 2, 60, 70)] * 3
    row = records("one.csv")[3]
    assert [row[name] for name in ("frame", "instance", "found", "unit")] == ["1", "1", "1", "mm"]
    assert [float(row[name]) for name in "xyz"] == TRUTH[:3, 3].tolist()
    run(saved, *BOXED, *second, "--out", "two.json", source="frames/1_rgb.png")
    assert [record["mesh"] for record in records("two.json")] == saved
    assert "one --box each" in refused(capsys, saved, *BOXED)


def test_a_picture_is_paired_with_itself_only_if_there_is_no_other_file():
    picture = Path("frames/1_rgb.png")
    assert listed_frames([picture], None, Path("frames"))[0].depth == Path("frames/depth/1_depth.png")
    Path("frames/depth/1_depth.png").unlink()
    assert listed_frames([picture], Path("frames"), None)[0].mask == picture


def test_fast_replaces_the_saved_settings(saved, monkeypatch):
    used = []
    monkeypatch.setattr(PoseEstimator, "estimate_all", lambda self, *args, **options: used.append(self.settings))
    run(saved[0], "--fast", "--all", source="frames/1_rgb.png")
    assert used == [SearchSettings.fast()]


def test_an_absent_object_is_said_and_marked(saved, calls, capsys, monkeypatch):
    calls.confidence = 0.2
    monkeypatch.setattr(PoseEstimator, "estimate_all", lambda *args, **options: [])
    for out, flags in (("best.json", []), ("all.json", ["--all"])):
        run(saved[0], *flags, "--out", out, "--overlay", out[:3], source="frames/1_rgb.png")
        assert "1_rgb.png: not found" in capsys.readouterr().out
        assert [record["found"] for record in records(out)] == [False]


def test_a_phones_video_is_tracked_upright_and_resumes_with_a_whole_overlay(saved, calls, capsys):
    write_video("phone.mov", rotation=-90)
    command = ["--track", *BOXED, *DEPTH, "--out", "poses.csv", "--overlay", "out.mp4"]
    calls.fails_at = 2
    refused(capsys, saved[0], *command, source="phone.mov")
    run(saved[0], *command, source="phone.mov")
    assert [call["depth"][0, 0] for call in calls] == [4001, 4002, 4002, 4010]  # a pose starts in its own frame
    assert calls[0]["box"] == BOX and calls[2]["pose"] == TRUTH.tolist()
    assert [(int(row["frame"]), float(row["time"])) for row in records("poses.csv")] == list(enumerate(TIMES))
    drawn = list(video_frames(listed_frames([Path("out.mp4")], None, None)))
    assert [frame.time for frame in drawn] == TIMES
    for frame in drawn:
        changed = np.abs(np.asarray(frame.image, int) - IMAGE).max(2) > 80
        assert Image.fromarray(changed).getbbox() == pytest.approx(BOX, abs=20) and changed.mean() < 0.02


def test_each_tracked_instance_avoids_the_latest_pose_of_the_others(saved, calls):
    run(saved[0], "--track", *BOXED, *BOXED)
    assert [len(call["avoid"]) for call in calls[-2:]] == [1, 1]
    assert calls[-2]["avoid"][0] is not calls[-1]["avoid"][0]


def test_a_cut_video_is_an_error_and_its_poses_are_kept(saved, calls, capsys):
    write_clip(Path("cut.mkv"), count=20, codec="mjpeg", pixel_format="yuvj420p")
    Path("cut.mkv").write_bytes(Path("cut.mkv").read_bytes()[:-2000])
    assert "cut.mkv is cut short" in refused(capsys, saved[0], "--out", "poses.json", source="cut.mkv")
    assert 0 < len(records("poses.json")) < 20 and json.loads(Path("poses.json").read_text())["complete"] is False


def test_a_videos_depth_is_counted_against_the_frames_that_it_shows():
    write_clip(Path("trimmed.mp4"), count=5, first=-2)
    assert listed_frames([Path("trimmed.mp4")], None, Path("frames/depth"))[0].depth.name == "1_depth.png"
    write_clip(Path("short.mkv"), count=2)
    with pytest.raises(CapsIEError, match="shows 2 frames, and frames/depth has 3 files"):
        listed_frames([Path("short.mkv")], None, Path("frames/depth"))


def touched(folder, names):
    Path(folder).mkdir()
    for name in names.split():
        Path(folder, f"{name}.png").touch()
    return Path(folder)


@pytest.mark.parametrize("names", ["9.5 12.0 12.05 12.1", "t9s t9.05s t9.1s", "1.1 1.2 1.10", "view2 view10"])
def test_pictures_are_in_the_order_of_their_times(names):
    assert [file.stem for file in named_files([touched("rgb", names)])] == names.split()


@pytest.mark.parametrize(
    ("pictures", "depths", "paired"),
    [
        ("7.1 7.133 7.166 7.2", "7.07 7.104 7.137 7.204", ["7.104", "7.137", None, "7.204"]),
        ("1.25 1.28", "1.26 1.29 12.5 12.8", ["1.26", "1.29"]),
        ("rgb_1700000000100 rgb_1700000000133", "d_1700000000096 d_1700000000129", None),
    ],
)
def test_depth_that_is_named_by_time_is_paired_with_the_nearest_picture(pictures, depths, paired):
    frames = listed_frames(named_files([touched("rgb", pictures)]), None, touched("depth", depths))
    assert [frame.depth and frame.depth.stem for frame in frames] == (paired or depths.split())


@pytest.mark.parametrize(
    ("pictures", "depths"),
    [("12-00-01.1 12-00-01.2 12-01-01.1", "12-00-01.11 12-00-01.21"), ("20240101_1200", "20240101_1300")],
)
def test_a_part_of_a_date_or_of_a_clocks_time_pairs_nothing(pictures, depths):
    with pytest.raises(CapsIEError, match="0 depth files named"):
        listed_frames(named_files([touched("rgb", pictures)]), None, touched("depth", depths))


def test_numbered_pictures_do_not_borrow_a_neighbours_depth():
    with pytest.raises(CapsIEError, match="0 depth files named 0000010"):
        listed_frames(named_files([touched("rgb", "0000010 0000020")]), None, touched("depth", "0000011 0000020"))


def test_the_longest_names_are_written(saved, calls):
    IMAGE.save(source := f"{'é' * 124}.png")
    run(saved[0], "--out", out := f"{'é' * 124}.csv", "--overlay", "drawn", source=source)
    assert len(records(out)) == len(list(Path("drawn").glob("*-pose.jpg"))) == 1


def test_the_real_calls_take_what_the_command_gives_them(saved):
    write_video("clip.mp4")
    Path("camera.yaml").write_text("K: [300, 0, 158.5, 0, 305, 121, 0, 0, 1]\nD: [-0.1, 0, 0, 0, 0]")
    run(saved[0], "--track", *BOXED, "--camera", "camera.yaml", "--out", "a.json", "--overlay", "a", source="clip.mp4")
    assert [(one["unit"], one["distortion"]["coefficients"][0]) for one in records("a.json")] == [("mm", -0.1)] * 3
    assert len(list(Path("a").glob("clip-pose-00000?.jpg"))) == 3


def test_a_frame_is_encoded_once_for_all_meshes(estimator, saved, monkeypatch):
    encoded = []
    encode = instances.FrameTokens
    monkeypatch.setattr(instances, "FrameTokens", lambda *arguments: encoded.append(1) or encode(*arguments))
    monkeypatch.setattr(PoseEstimator, "load", lambda *args, **options: estimator)
    run(saved, "--out", "poses.json", source="frames/1_rgb.png")
    assert (len(encoded), len(records("poses.json"))) == (1, 2)


def test_symmetries_are_chosen_by_the_meshs_number():
    file = Path("models_info.json")
    file.write_text(json.dumps({"7": {"diameter": 7}, "10": {"diameter": 10}}))
    assert declared_symmetries(file, Path("obj_000010.ply"), 1) == {"diameter": 10}
    with pytest.raises(CapsIEError, match="no entry 'part'"):
        declared_symmetries(file, Path("part.ply"), 1)
    file.write_text(json.dumps({"diameter": 3}))
    assert declared_symmetries(file, Path("part.ply"), 1) == {"diameter": 3}

"""`refine`, `track`, `estimate_all`, depth and symmetries."""

from types import SimpleNamespace

import numpy as np
import OpenEXR
import pytest
import torch
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE, CapsIEError, PoseEstimator, SearchSettings
from capsie_hub.mesh import TriangleMesh, render
from capsie_hub.pose.alignment.surface import depth_evidence
from capsie_hub.pose.cameras.depth import aligned_depth, read_depth
from capsie_hub.pose.cameras.geometry import Photograph, degrees_between, rigid
from capsie_hub.pose.found import Pose
from capsie_hub.pose.search.pipeline import Hypothesis
from capsie_hub.pose.target.shape import Shape
from capsie_hub.pose.tracking import tracker
from capsie_hub.pose.tracking.tracker import Tracker
from capsie_train.benchmarks import tracking
from helpers.pose_samples import INTRINSICS, SIZE, bracket, placed, tiny_model
from helpers.tiny import skip_offline

QUICK = SearchSettings(looks=2, candidates=3, place_candidates=1, finalists=1, rounds=1, frame_tokens=300, windows=4)
WALL = np.kron(np.random.default_rng(0).integers(90, 170, (15, 20, 3), np.uint8), np.ones((16, 16, 1), np.uint8))
POSE = placed(2, (-40, 0, 330))
HALF_TURN = np.diag([-1.0, -1, 1, 1])


@pytest.fixture(scope="module")
def estimator():
    return PoseEstimator(
        skip_offline(CapsIE.from_pretrained, "capsie-dino.v1"), bracket(), templates=16, settings=QUICK
    )


@pytest.fixture(scope="module")
def untrained():
    return PoseEstimator(tiny_model(), bracket(), templates=2, settings=QUICK)


def scene(*poses, mesh=None):
    """A picture and its depth, with 1 mm of noise and some holes."""
    image, depth = WALL.copy(), np.full(SIZE[::-1], 600.0)
    for pose in poses:
        view = render(mesh or bracket(), pose, INTRINSICS, SIZE)
        shown = view.mask & (view.depth < depth)
        image[shown], depth[shown] = view.image[shown], view.depth[shown]
    rng = np.random.default_rng(1)
    return image, np.where(rng.random(depth.shape) < 0.1, np.nan, depth + rng.normal(size=depth.shape))


def nudged(pose, degrees, shift):
    turn = Rotation.from_rotvec(degrees * np.array([0.6, 0.8, 0]), degrees=True).as_matrix()
    return rigid(turn @ pose[:3, :3], pose[:3, 3] + shift)


def is_near(found, truth, degrees, millimetres):
    distance = np.linalg.norm(found.translation - truth[:3, 3])
    return degrees_between(found.matrix, truth) < degrees and distance < millimetres


def test_a_track_holds_says_when_the_object_is_gone_and_finds_it_again(estimator):
    path = [nudged(POSE, 4 * step, (6 * step, 0, 0)) for step in range(6)]
    elsewhere = nudged(path[-1], 0, (70, 30, 0))
    truths = [*path, None, elsewhere, elsewhere]
    read = []

    def camera():
        for truth in truths:
            read.append(truth)
            yield WALL if truth is None else scene(truth)[0]

    poses = []
    for found in estimator.track(camera(), pose=POSE, intrinsics=INTRINSICS):
        poses.append(found)
        assert len(read) == len(poses)
    assert all(
        is_near(found, truth, 3, 10) and found.confidence > 0.5 for found, truth in zip(poses[:6], path, strict=True)
    )
    assert poses[6].confidence < 0.5
    assert is_near(poses[-1], elsewhere, 5, 15) and poses[-1].confidence > 0.5


def test_the_confidence_drops_at_once_after_a_jump_that_the_fit_did_not_follow(estimator):
    jumped = nudged(POSE, 35, (25, 0, 0))
    *_, found = estimator.track([scene(POSE)[0], scene(jumped)[0]], pose=POSE, intrinsics=INTRINSICS)
    assert is_near(found, jumped, 5, 15) or not found.is_confident


@pytest.mark.parametrize("is_held_by_another", [True, False])
def test_a_covered_instance_does_not_take_over_its_twin(estimator, monkeypatch, is_held_by_another):
    """Either another track holds the twin, or the twin was in view together with the instance."""
    twin = nudged(POSE, 0, (130, 10, 0))
    start = estimator._target.shape.camera_from_shape(twin)
    monkeypatch.setattr(tracker, "find_one", lambda target, frame, _: tracker.find_from(target, frame, start))
    first = scene(POSE) if is_held_by_another else scene(POSE, twin)
    avoid = [Pose(twin, None, 1.0, INTRINSICS, "given", SIZE)] * is_held_by_another
    frames = [first[0], scene(twin)[0], scene(POSE, twin)[0]]
    _, covered, again = estimator.track(frames, pose=POSE, intrinsics=INTRINSICS, avoid=avoid)
    assert not covered.is_confident
    assert is_near(again, POSE, 3, 10) and again.is_confident


@pytest.mark.parametrize(("doubt_passes", "searches"), [(True, 0), (False, 1)])
def test_only_a_doubt_that_lasts_starts_a_search(monkeypatch, doubt_passes, searches):
    elsewhere = nudged(POSE, 0, (70, 30, 0))
    scores = iter([0.95, 0.4, 0.95 if doubt_passes else 0.4])
    searched = []

    class Holding:
        matches_keyframe = is_still = False
        inliers = 1

        def __init__(self, shape, photograph, pose):
            self.camera_from_shape, self.keyframe = pose, object()

        def follow(self, photograph):
            return True

    monkeypatch.setattr(tracker, "LocalTracker", Holding)
    monkeypatch.setattr(tracker, "confidence_of", lambda *_: next(scores))
    monkeypatch.setattr(tracker, "find_from", lambda *_: Hypothesis(POSE, 0.6))
    monkeypatch.setattr(tracker, "find_one", lambda *_: searched.append(1) or Hypothesis(elsewhere, 0.97))
    frame = SimpleNamespace(allows=lambda pose: True)
    state = tracker.Tracker(SimpleNamespace(shape=SimpleNamespace(overlaps=np.array_equal)), frame, POSE, None)
    for _ in range(30):
        state.update(frame)
    assert len(searched) == searches and state.confidence > 0.9
    assert state.camera_from_shape is (POSE if doubt_passes else elsewhere)


def test_refining_with_depth_corrects_the_distance_behind_something_nearer(estimator):
    image, depth = scene(POSE)
    image[:, 118:128], depth[:, 118:128] = 20, 250
    found = estimator.refine(image, nudged(POSE, 8, (0, 0, 30)), intrinsics=INTRINSICS, depth=depth)
    assert is_near(found, POSE, 1, 1) and found.confidence > 0.9


def test_a_poster_of_the_object_is_not_confident_with_depth(estimator):
    image, _ = scene(POSE)
    assert estimator.refine(image, POSE, intrinsics=INTRINSICS).confidence > 0.9
    assert estimator.refine(image, POSE, intrinsics=INTRINSICS, depth=np.full(SIZE[::-1], 330.0)).confidence < 0.5


def test_every_instance_is_found_once_though_depth_is_missing_around_one_and_on_the_other(estimator, monkeypatch):
    monkeypatch.setattr(estimator._target, "settings", SearchSettings(candidates=4, finalists=1, rounds=1, windows=6))
    far = placed(5, (70, 30, 380))
    depth = scene(POSE)[1]
    found = estimator.estimate_all(scene(POSE, far)[0], intrinsics=INTRINSICS, depth=np.where(depth < 500, depth, 0))
    assert len(found) == 2 and found[0].confidence >= found[1].confidence
    assert any(is_near(one, POSE, 2, 1.5) for one in found) and any(is_near(one, far, 5, 20) for one in found)


def test_a_void_around_the_object_tells_poses_apart_as_a_wall_does():
    shape = Shape(bracket())
    image, depth = scene(POSE)
    photograph = Photograph(Image.fromarray(image), INTRINSICS)
    photograph.depth = np.where(depth < 500, depth, 0) / shape.radius
    poses = POSE, nudged(POSE, 0, (15, 0, 0))
    true, shifted = (depth_evidence(shape, photograph, shape.camera_from_shape(pose)) for pose in poses)
    assert true.support > 0.8 and true.confidence(0.3) > 0.9
    assert shifted.support < 0.35 and shifted.confidence(0.3) < 0.5


def test_depth_reads_alike_from_files_and_arrays(tmp_path):
    depth = np.array([[0, 400, 70], [1000, 65534, 300]], np.uint16)
    Image.fromarray(np.where(depth, depth, 65535)).save(tmp_path / "depth.png")
    sky = np.where(depth, depth, 1e10).astype(np.float32)
    for name, channels in {"grey": dict.fromkeys("RGB", sky), "layers": {"R": 0 * sky, "Layer.Depth.Z": sky}}.items():
        OpenEXR.File({}, channels).write(str(tmp_path / f"{name}.exr"))
    np.save(tmp_path / "depth.npy", np.where(depth, depth, np.nan))
    tensor = torch.from_numpy(np.where(depth, depth, np.inf))[None]
    for source in (*tmp_path.iterdir(), depth[..., None], tensor, Image.fromarray(depth)):
        assert np.array_equal(read_depth(source), depth)
    assert np.array_equal(aligned_depth(depth, (6, 4)), depth.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize(
    ("depth", "cause"),
    [
        (np.full((240, 320), 0.4), "unit does not fit"),
        (np.full((240, 320), 400_000.0), "unit does not fit"),
        (np.full((90, 160), 400.0), "160 x 90, and the picture 320 x 240"),
        (np.full((240, 320), -400.0), "negative"),
        (np.full((240, 320), 200, np.uint8), "8-bit"),
        (np.full((240, 320, 3), 400.0), "colour"),
    ],
)
def test_depth_that_does_not_fit_is_refused(untrained, depth, cause):
    with pytest.raises(CapsIEError, match=cause):
        untrained.estimate(WALL, intrinsics=INTRINSICS, depth=depth)


def test_a_far_wall_in_a_later_frame_is_no_mistake_of_unit(untrained, monkeypatch):
    monkeypatch.setattr(Tracker, "update", lambda *_: None)
    image, depth = scene(POSE)
    depths = [depth, np.full_like(depth, 400_000)]
    assert len(list(untrained.track([image, WALL], pose=POSE, intrinsics=INTRINSICS, depth=depths))) == 2


@pytest.mark.parametrize(("colour", "is_colourless"), [(0.5, True), (0.906, True), (1.0, True), (0.1, False)])
def test_the_greys_and_the_white_of_cad_files_are_no_colour(colour, is_colourless):
    mesh = bracket()
    assert Shape(TriangleMesh(mesh.vertices, mesh.faces, [colour] * 3)).is_colourless == is_colourless


@pytest.mark.parametrize(
    ("frames", "options", "cause"),
    [
        ("video.mp4", {}, "frames is one str"),
        (WALL, {}, "frames is one ndarray"),
        ([WALL], {"depth": np.ones((240, 320))}, "depth is one ndarray"),
        ([WALL], {"depth": []}, "depth ended at frame 0"),
        ([WALL], {"pose": POSE, "box": (0, 0, 50, 50)}, "Both"),
        ([WALL], {"pose": POSE.T}, "transposed"),
        ([WALL], {"pose": rigid(POSE[:3, :3], (0, 0, -400))}, "behind"),
        ([WALL, WALL[:230]], {"pose": POSE}, "Frame 1 has the size"),
    ],
)
def test_a_track_refuses_what_it_cannot_follow(untrained, frames, options, cause):
    with pytest.raises(CapsIEError, match=cause):
        list(untrained.track(frames, intrinsics=INTRINSICS, **options))


def test_declared_symmetries_choose_the_least_turned_pose_and_are_saved(tmp_path):
    cone = trimesh.creation.cone(30, 90, sections=48)
    mesh = TriangleMesh(cone.vertices + np.array([10, 0, 0]), cone.faces)
    symmetries = {"diameter": 95, "symmetries_continuous": [{"axis": [0, 0, 1], "offset": [10, 0, 0]}]}
    PoseEstimator(tiny_model(), mesh, symmetries=symmetries, templates=2, settings=QUICK).save(tmp_path / "cone")
    truth = rigid(Rotation.from_euler("x", 120, degrees=True).as_matrix(), (0, 30, 350))
    image, depth = scene(truth, mesh=mesh)
    found = PoseEstimator.load(tmp_path / "cone").estimate(
        image, box=(120, 60, 215, 170), intrinsics=INTRINSICS, depth=depth
    )
    assert is_near(found, truth, 4, 2)


@pytest.mark.parametrize(
    ("symmetries", "cause"),
    [
        ({"7": {"diameter": 100}}, "one object's entry"),
        ([np.eye(3)], "cannot be read"),
        ([np.diag([-1, 1, 1, 1])], "mirrored"),
        ({"symmetries_discrete": [HALF_TURN.ravel().tolist()]}, "not this mesh's"),
        ({"symmetries_continuous": [{"axis": [0, 0, 0]}]}, "no length"),
    ],
)
def test_wrong_symmetries_are_refused(untrained, symmetries, cause):
    with pytest.raises(CapsIEError, match=cause):
        PoseEstimator(untrained.model, bracket(), symmetries=symmetries, templates=1)


def test_the_benchmark_scores_poses_against_the_rendered_truth(monkeypatch, capsys):
    class Still:
        """It never moves from the first pose, and finds nothing in a bin."""

        def __init__(self, model, mesh):
            self.estimate = self.estimate_all = lambda image, **options: []

        def track(self, frames, pose, **options):
            return (SimpleNamespace(matrix=pose, is_confident=True) for _ in frames)

    monkeypatch.setattr(tracking, "PoseEstimator", Still)
    monkeypatch.setattr(tracking, "CLASSES", ("house", "piano"))
    tracking.benchmark_tracking(model="capsie-16.v1", frames=5)
    lines = capsys.readouterr().out.splitlines()
    rows = dict([cell.strip() for cell in line.split("|")[1:3]] for line in lines if line.startswith("|"))
    assert float(rows["Frames: within 5 degrees"]) <= 0.25
    assert rows["Bins without depth around the objects: well visible instances found"] == "0"

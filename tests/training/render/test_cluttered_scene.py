"""The cluttered scene's pictures agree with the rotations and the geometry that come with them."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError
from capsie_train.data.sources import open_views
from capsie_train.data.views.view_set import MASK, NORMAL, POINT, POSITION
from capsie_train.methods.batches import mirrored
from capsie_train.render.builtin import SHAPES, build
from capsie_train.render.cluttered import scene
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.cluttered.printing import printed
from capsie_train.render.cluttered.styles import STYLES

SIZE = 48


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photographs")
    for number in range(10):
        Image.new("RGB", (60, 40), (255, number, 255)).save(folder / f"{number}.png")
    return folder


def drawn(mesh, seed, count=12, neighbours=(), style="cluttered"):
    rng = np.random.default_rng(seed)
    subject = scene.ClutteredScene(
        mesh, neighbours, PhotographPool(None, "all"), STYLES[style]._replace(printed=0.5), rng
    )
    return subject.views(subject.rotations(count, rng), SIZE, [rng] * count)


@pytest.mark.parametrize(("seed", "style"), [(0, "cluttered"), (1, "cluttered"), (2, "cluttered"), (1, "handheld")])
def test_positions_are_the_objects_points_under_the_views_rotation(seed, style):
    views = drawn(build("box", seed), seed, neighbours=[build("can", 0)], style=style)
    for geometry, rotation in zip(views.geometry, Rotation.from_quat(views.rotations), strict=True):
        rows, columns = np.nonzero(geometry[..., MASK])
        seen = geometry[rows, columns]
        turned = rotation.apply(seen[:, POINT])
        scale = np.linalg.norm(seen[:, POSITION]) / np.linalg.norm(turned)
        np.testing.assert_allclose(seen[:, POSITION], scale * turned, atol=1e-3)
        # The normals are a box's, and point outwards.
        assert abs(rotation.inv().apply(seen[:, NORMAL])).max(1).min() > 0.999
        assert ((seen[:, NORMAL] * seen[:, POSITION]).sum(1) <= 0).sum() <= 1  # the outline's edge may show a back face
        # Positions are in half widths of the picture, to within the perspective.
        assert np.std(2 * columns / SIZE - seen[:, POSITION.start]) < 0.4 * np.std(2 * columns / SIZE) + 0.03


def test_the_mask_is_where_the_object_shows(monkeypatch):
    monkeypatch.setattr(scene, "_background", lambda photographs, size, rng: np.zeros((size, size, 3)))
    monkeypatch.setattr(scene, "photographed", lambda image, mask, rng: image)
    views = drawn(build("lump", 0), 0)
    assert ((views.images.max(3) > 0) == views.geometry[..., MASK]).mean() > 0.96
    assert (views.images.max(3) > 0)[views.geometry[..., MASK] > 0].all()


def test_views_have_every_roll_and_framing():
    views = [drawn(build("lump", 0), seed, 4) for seed in range(25)]
    ups = np.concatenate([Rotation.from_quat(one.rotations).apply([0, 0, 1]) for one in views])
    masks = np.concatenate([one.geometry[..., MASK] for one in views])
    assert 0.1 < (ups[:, 1] > 0).mean() < 0.45  # upside down
    assert masks.mean((1, 2)).min() < 0.1 and masks[:, 0].any()


def test_a_mirror_keeps_the_geometry_true():
    views = mirrored(drawn(build("box", 0), 0, 1))
    seen = views.geometry[views.geometry[..., MASK] > 0]
    turned = Rotation.from_quat(views.rotations[0]).apply(seen[:, POINT] * [-1, 1, 1])
    assert (turned * seen[:, POSITION]).sum() > 0.999 * np.linalg.norm(turned) * np.linalg.norm(seen[:, POSITION])


@pytest.mark.parametrize("name", SHAPES)
def test_print_changes_the_colours_and_not_the_shape(name, photographs):
    mesh = build(name, 1)
    after = printed(mesh, PhotographPool(photographs, "all"), np.random.default_rng(4))
    np.testing.assert_array_equal(after.vertices[after.faces], mesh.vertices[mesh.faces])
    assert (after.face_textures == 0).any() and np.ptp(after.uv) > 0.2
    assert abs(after.textures[0, :, :3].astype(int) - (255, 0, 255)).sum(1).min() < 12


def test_held_out_objects_get_held_out_photographs(photographs):
    train, val = (set(PhotographPool(photographs, split).files) for split in ("train", "val"))
    assert train and val and not train & val and len(train | val) == 10


def test_the_photographs_are_part_of_the_data(photographs, tmp_path):
    for name in "abc":
        (tmp_path / f"{name * 3}.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 1\nf 1 2 3\n")
    bare, pictured = (
        open_views([tmp_path], "all", image_size=SIZE, scene="cluttered", backgrounds=folder)
        for folder in (None, photographs)
    )
    assert bare.fingerprint != pictured.fingerprint
    images = pictured.read(0, range(8)).images
    assert ((images[..., 0] > 120) & (images[..., 1] < 30) & (images[..., 2] > 120)).mean() > 0.2
    np.testing.assert_array_equal(pictured.read(0, [5]).images[0], images[5])
    with pytest.raises(CapsIEError, match="--scene cluttered"):
        open_views([tmp_path], "all", image_size=SIZE, backgrounds=photographs)

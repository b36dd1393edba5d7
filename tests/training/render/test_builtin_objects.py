import numpy as np
import pytest

from capsie_train.render.builtin import CLASSES, build
from capsie_train.render.builtin.sketch import DARK, PALE, Sketch


def test_there_are_at_least_twenty_classes():
    assert len(set(CLASSES)) >= 20


@pytest.mark.parametrize("name", CLASSES)
def test_every_object_is_a_small_sound_mesh_of_its_own(name):
    meshes = [build(name, seed) for seed in range(8)]
    for mesh in meshes:
        assert mesh.vertices.shape == mesh.normals.shape == mesh.colours.shape
        assert (mesh.vertices.dtype, mesh.faces.dtype) == (np.float32, np.int32)
        assert 0 < len(mesh.faces) <= 2000
        assert 0 <= mesh.faces.min() <= mesh.faces.max() < len(mesh.vertices)
        assert 0.99 < np.linalg.norm(mesh.vertices, axis=1).max() < 1
        assert 0 <= mesh.colours.min() <= mesh.colours.max() <= 1
        np.testing.assert_allclose(mesh.vertices.min(0), -mesh.vertices.max(0), atol=1e-6)
        np.testing.assert_allclose(np.linalg.norm(mesh.normals, axis=1), 1, atol=1e-5)
    assert len({mesh.vertices.tobytes() for mesh in meshes}) == 8
    assert len({mesh.colours.mean(0).tobytes() for mesh in meshes}) == 8
    np.testing.assert_array_equal(build(name, 3).vertices, meshes[3].vertices)


@pytest.mark.parametrize("name", CLASSES)
def test_no_half_turn_maps_an_object_onto_itself(name):
    from scipy.spatial import KDTree

    vertices = build(name, 0).vertices
    tree = KDTree(vertices)
    for half_turn in ([1, -1, -1], [-1, 1, -1], [-1, -1, 1]):
        assert tree.query(vertices * half_turn)[0].max() > 0.1


@pytest.mark.parametrize(
    ("name", "side"), [("chair", -1), ("bed", -1), ("laptop", -1), ("airplane", -1), ("horse", 1), ("bird", 1)]
)
def test_objects_share_an_orientation(name, side):
    """A chair's back and a tail fin are behind, and a head is in front."""
    for seed in range(4):
        vertices = build(name, seed).vertices
        assert side * vertices[vertices[:, 2].argmax(), 1] > 0


def test_normals_point_outward_and_are_smooth_only_on_round_parts():
    sketch = Sketch(np.random.default_rng(0))
    sketch.rod((-1, 0, 0), (1, 0, 0), 0.5, DARK)
    with sketch.mirrored(), sketch.turned("x", 30):
        sketch.prism("y", 0.2, [(-0.3, -0.3), (0, 0.4), (0.3, -0.3)], PALE)
    mesh = sketch.finish()
    assert ((mesh.vertices * mesh.normals).sum(1) > 0).all()
    corners = mesh.normals[mesh.faces]
    bent = np.abs(corners - corners[:, :1]).max((1, 2)) > 1e-3
    on_the_barrel = (mesh.colours[mesh.faces[:, 0], 0] < 0.5) & (np.abs(corners[:, 0, 0]) < 1e-6)
    np.testing.assert_array_equal(bent, on_the_barrel)

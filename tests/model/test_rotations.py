import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError, rotations
from capsie_hub.layers.predictors import WignerPredictor

component = st.sampled_from([0.0, 1.0, -1.0]) | st.floats(-1, 1, width=32)
any_rotation = st.tuples(*[component] * 4).filter(lambda q: np.linalg.norm(q) > 0.1).map(Rotation.from_quat)
quick = settings(derandomize=True, deadline=None, max_examples=40, database=None)


def tensor(rotation):
    return torch.tensor(rotation.as_quat())


def assert_same(quaternion, rotation):
    assert np.max((Rotation.from_quat(quaternion.numpy()) * rotation.inv()).magnitude()) < 1e-5


@quick
@given(any_rotation, any_rotation)
def test_algebra_agrees_with_scipy(a, b):
    np.testing.assert_allclose(rotations.to_matrix(tensor(a)), a.as_matrix(), atol=1e-12)
    assert_same(rotations.from_matrix(torch.tensor(a.as_matrix())), a)
    assert rotations.angle_between(tensor(a), tensor(b)) == pytest.approx(np.degrees((b * a.inv()).magnitude()))
    for frame, expected in (("camera", b * a.inv()), ("object", a.inv() * b)):
        between = rotations.relative(tensor(a), tensor(b), frame)
        assert_same(between, expected)
        assert_same(rotations.turn(tensor(a), between, frame), b)


@quick
@given(any_rotation)
def test_every_form_of_a_rotation_is_read_alike(rotation):
    quaternion, matrix = rotation.as_quat(), rotation.as_matrix()
    for form in (rotation, [rotation], quaternion, 3 * quaternion, quaternion.tolist(), matrix, torch.tensor(matrix)):
        found = rotations.as_quaternions(form, 2)
        assert found.shape == (2, 4) and found.dtype == torch.float32 and (found[:, 3] >= 0).all()
        assert_same(found, rotation)
    assert torch.equal(rotations.as_quaternions(-quaternion), rotations.as_quaternions(quaternion))


@pytest.mark.parametrize(
    ("rotation", "message"),
    [
        ([0, 0, 0, 0], "zero quaternion"),
        ([0, 0, float("nan"), 1], "NaN"),
        (2 * np.eye(3), "not orthonormal"),
        (np.diag([1, 1, -1]), "reflection"),
        ([10, 20, 30], r"shape \(3,\)"),
        (np.eye(4), "4 rotations for 2"),
        ([[0.8, -0.6, 0, 1], [0.6, 0.8, 0, 2], [0, 0, 1, 3], [0, 0, 0, 1]], "4x4 transform"),
        ([[0.8, -0.6, 0, 0], [0.6, 0.8, 0, 0], [0, 0, 1, 0]], "3x4 transform"),
        ("left", "xyzw quaternion"),
        (None, "not None"),
    ],
)
def test_what_is_no_rotation_is_refused(rotation, message):
    with pytest.raises(CapsIEError, match=message):
        rotations.as_quaternions(rotation, 2)


@quick
@given(any_rotation, any_rotation)
def test_wigner_matrices_represent_rotations_in_degrees_0_to_3(a, b):
    first, second, both = WignerPredictor().matrices(torch.stack([tensor(a), tensor(b), tensor(b * a)]).float())
    close = {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(second @ first, both, **close)
    torch.testing.assert_close(first @ first.T, torch.eye(16), **close)
    torch.testing.assert_close(first[1:4, 1:4], torch.tensor(a.as_matrix()).float(), **close)
    for degree in range(4):  # a representation is fixed by its character
        block = slice(degree**2, (degree + 1) ** 2)
        character = sum(np.cos(order * a.magnitude()) for order in range(-degree, degree + 1))
        assert first[block, block].trace() == pytest.approx(character, abs=1e-4)

import copy
import json
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from capsie_hub import CapsIE, CapsIEError, Gallery, ModelConfig, Probe
from capsie_hub.layers import precision
from capsie_train.recipes import RECIPES
from helpers.tiny import random_images, tiny_config, tiny_model
from helpers.tiny_runs import forkserver

IMAGES = random_images(5)


@pytest.fixture(scope="module")
def model():
    return tiny_model(standardize_poses=True)


@pytest.mark.parametrize(("capsules", "paper", "routing"), [(16, 12.7, 4.5), (32, 14.7, 17.9), (64, 20.4, 71.6)])
def test_parameter_counts_are_the_papers(capsules, paper, routing):
    with torch.device("meta"):
        model = CapsIE(RECIPES[f"paper-{capsules}"].model)
    routed = sum(parameter.numel() for parameter in model.projector.routing.parameters())
    others = sum(parameter.numel() for parameter in model.parameters()) - routed
    assert (round(others / 1e6, 1), round(routed / 1e6, 1)) == (paper, routing)


def test_residual_blocks_start_as_identities():
    encoder = CapsIE(ModelConfig(capsules=1, image_size=32)).encoder
    scales = [value for name, value in encoder.named_parameters() if name.endswith("bn2.weight")]
    assert len(scales) == 8 and not any(scale.any() for scale in scales)


def test_calls_agree_whatever_the_batch_size(model):
    encoding = model.encode(IMAGES)
    assert [tuple(output.shape) for output in encoding] == [(5, 96), (5, 4), (5, 4, 4, 4)]
    assert all(output.dtype == torch.float32 and not output.requires_grad for output in encoding)
    assert_close(encoding.activations.sum(1), torch.ones(5))
    apart = [call(IMAGES, batch_size=2) for call in (model.embed, model.activations, model.poses)]
    assert_close(apart, list(encoding), atol=1e-4, rtol=1e-4)
    assert [tuple(output.shape) for output in model.encode([])] == [(0, 96), (0, 4), (0, 4, 4, 4)]


def test_forward_takes_a_normalised_batch_and_is_differentiable(model):
    batch = torch.tensor((IMAGES / 255 - model.config.mean) / model.config.std).permute(0, 3, 1, 2).float()
    poses = model(batch.requires_grad_()).poses
    assert_close(poses, model.poses(IMAGES), atol=1e-4, rtol=1e-4)
    assert torch.autograd.grad(poses.sum(), batch)[0].abs().sum() > 0
    with pytest.raises(CapsIEError, match="call encode"):
        model(torch.zeros(1, 3, 48, 48))


@pytest.mark.parametrize("level", [0, 255])
def test_blank_images_give_finite_outputs(model, level):
    assert all(output.isfinite().all() for output in model.encode(np.full((32, 32, 3), level, np.uint8)))


def test_predict_composes_and_broadcasts(model):
    poses, turns = model.poses(IMAGES), Rotation.random(5, 0)
    twice = model.predict(model.predict(poses, turns), turns[0])
    assert_close(twice, model.predict(poses, (turns[0] * turns).as_matrix()), atol=1e-4, rtol=0)
    assert_close(model.predict(poses[0].numpy(), turns)[3:4], model.predict(poses[:1], turns[3]))
    assert model.predict(poses[:0], turns[0]).shape == (0, 4, 4, 4)
    with pytest.raises(CapsIEError, match="2 rotations for 5"):
        model.predict(poses, turns[:2])
    with pytest.raises(CapsIEError, match="poses has shape"):
        model.predict(poses[:, :2], turns)
    with pytest.raises(CapsIEError, match="no predictor"):
        tiny_model(predictor="none").predict(poses, turns)


def test_threads_agree_and_a_training_model_is_left_as_it_was(model):
    training = copy.deepcopy(model).train()
    training.projector.pose_norm.eval()
    modes = [module.training for module in training.modules()]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(training.poses, [IMAGES] * 8))
    assert_close(results, [model.poses(IMAGES)] * 8)
    assert [module.training for module in training.modules()] == modes
    assert_close(training.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_other_dtypes_still_give_float32(model, dtype):
    converted = copy.deepcopy(model).to(dtype)
    found, expected = (each.predict(each.poses(IMAGES), [1, 2, 3, 4]) for each in (converted, model))
    assert found.dtype == torch.float32
    assert torch.cosine_similarity(found.flatten(), expected.flatten(), dim=0) > 0.95


def test_fast_precision_is_used_only_where_the_hardware_has_it(model, monkeypatch):
    full = model.poses(IMAGES)
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: False)
    assert torch.equal(model.poses(IMAGES, precision="fast"), full)
    monkeypatch.setattr(precision, "_cpu_has_bf16", lambda: True)
    assert 0.95 < torch.cosine_similarity(model.poses(IMAGES, precision="fast").flatten(), full.flatten(), dim=0) < 1
    with pytest.raises(CapsIEError, match="'full' or 'fast'"):
        model.poses(IMAGES, precision="half")


def test_compiles_to_one_graph(model):
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(model.normalize(torch.from_numpy(IMAGES))).poses, model.poses(IMAGES), atol=1e-4, rtol=1e-4)
    assert_close(compiled.poses(IMAGES), model.poses(IMAGES))


def test_a_compiled_model_serves_a_gallery_and_a_probe_and_compiled_parts_are_saved(model, tmp_path):
    compiled = torch.compile(model, backend="eager")
    assert Gallery(compiled, IMAGES).search(IMAGES[3], k=1).keys == [[3]]
    assert Probe.fit(compiled, IMAGES, list("aabbb"), epochs=1, progress=False).model is model
    partly = copy.deepcopy(model)
    partly.encoder = torch.compile(partly.encoder, backend="eager")
    assert_close(CapsIE.from_pretrained(partly.save_pretrained(tmp_path)).state_dict(), model.state_dict())


def test_normalize_and_predict_refuse_what_they_would_misread(model):
    pixels = torch.from_numpy(IMAGES)
    for wrong in (pixels / 255, pixels.permute(0, 3, 1, 2), pixels[0], IMAGES):
        with pytest.raises(CapsIEError, match="uint8 tensor"):
            model.normalize(wrong)
    for wrong in (model.encode(IMAGES), "view.png", None):
        with pytest.raises(CapsIEError, match=r"poses\(\)"):
            model.predict(wrong, [0, 0, 0, 1])


@pytest.mark.slow
def test_works_in_another_process(model):
    with ProcessPoolExecutor(1, forkserver()) as pool:
        found = pool.submit(pickle.loads(pickle.dumps(model)).poses, IMAGES).result()
    assert_close(found, model.poses(IMAGES), atol=1e-4, rtol=1e-4)


def test_an_encoder_with_channels_last_features():
    model = CapsIE(tiny_config(encoder="test_mambaout", image_size=64))
    assert model.poses(IMAGES).shape == (5, 4, 4, 4)
    assert model.embed(IMAGES).shape == (5, model.encoder.num_features)


@settings(derandomize=True, deadline=None, max_examples=25, database=None)
@given(
    st.builds(
        ModelConfig,
        image_size=st.integers(16, 2048),
        capsules=st.integers(1, 1024),
        mean=st.tuples(*[st.floats(0, 1)] * 3),
        standardize_poses=st.booleans(),
        predictor=st.sampled_from(["hypernetwork", "none"]),
        frame=st.sampled_from(["camera", "object"]),
    )
)
def test_config_round_trips_through_json(config):
    assert ModelConfig.from_dict(json.loads(json.dumps(config.to_dict()))) == config


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"capsules": 10**9}, "from 1 to 1024"),
        ({"capsules": "16"}, "of type int"),
        ({"capsules": 1024, "image_size": 2048}, "over the limit"),
        ({"std": (1, 0, 1)}, "above 0"),
        ({"mean": (1, float("nan"), 1)}, "finite"),
        ({"std": (1, 1e-60, 1)}, "above 0"),
        ({"mean": (1, 10**400, 1)}, "finite"),
        ({"frame": "world"}, "'camera', 'object'"),
        ({"frame": "object"}, "camera frame"),
        ({"encoder": "hf-hub:timm/resnet18.a1_in1k"}, "architecture"),
        ({"encoder": "local-dir:/tmp"}, "architecture"),
        ({"encoder": "test_vit", "image_size": 40}, "cannot take 40 px .* divisible by patch size"),
        ({"encoder": "test_vit", "image_size": 40, "full_positions": False}, "do not divide 40"),
        ({"encoder": "test_vit", "blocks": (7,)}, "has 6 blocks or stages"),
        ({"blocks": (9,)}, "has 5 blocks or stages"),
        ({"blocks": (2, 1)}, "rising order"),
        ({"projector": "geometric", "projector_width": 40}, "multiple of 32"),
    ],
)
def test_bad_configs_are_refused(changes, message):
    with pytest.raises(CapsIEError, match=message):
        CapsIE(tiny_config(**changes))

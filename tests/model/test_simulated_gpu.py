"""The package on a simulated GPU, which refuses what a real one does and counts where the host would wait for it."""

from concurrent.futures import ProcessPoolExecutor

import pytest

from capsie_hub import CapsIE
from helpers import gpu_scenarios as scenarios
from helpers.simulated_gpu import why_unsuited
from helpers.tiny import skip_offline
from helpers.tiny_runs import forkserver

pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(why_unsuited()), reason=why_unsuited() or "")]


@pytest.fixture(scope="module")
def on_gpu():
    with ProcessPoolExecutor(1, forkserver()) as process:
        yield lambda scenario, *arguments, **rules: process.submit(
            scenarios.simulate, scenario, arguments, rules
        ).result()


def test_a_tensor_that_is_left_on_the_cpu_is_caught(on_gpu):
    with pytest.raises(RuntimeError, match="same device"):
        on_gpu(scenarios.planted_mistake)


def test_waits_are_counted(on_gpu):
    assert on_gpu(scenarios.planted_waits) == ["_local_scalar_dense", "index", "to device"]


# Apple's limits only add refusals, so what passes under them passes on the simulated CUDA device too.
@pytest.mark.parametrize("name", ["capsie-32.v1", "capsie-dino-224"])
def test_the_zoos_calls_give_what_the_cpu_does(name, on_gpu, tmp_path):
    skip_offline(CapsIE.from_pretrained, name)
    on_gpu(scenarios.model_calls, name, tmp_path, mps=True)


def test_tf32_does_not_move_the_rotation_search(on_gpu):
    assert on_gpu(scenarios.search_in_tf32, tf32=True) < 0.1


def test_a_gallery_is_built_saved_and_searched(on_gpu, tmp_path):
    on_gpu(scenarios.gallery, tmp_path, mps=True)


@pytest.mark.parametrize("full_positions", [True, False])
def test_the_pose_estimators_network_gives_what_the_cpu_does(full_positions, on_gpu):
    on_gpu(scenarios.pose_network, full_positions, mps=True)


def test_every_router_trains_without_a_wait_and_with_apples_operators(on_gpu):
    waits = on_gpu(scenarios.waits_of_each_router)
    assert len(waits) >= 9 and not any(waits.values()), waits
    on_gpu(scenarios.waits_of_each_router, mps=True)


def test_a_model_is_evaluated(on_gpu, tmp_path):
    scored = on_gpu(scenarios.evaluation, tmp_path, mps=True)
    assert {"classification/capsule-head", "rotation/poses", "pre/val-all", "retrieval", "relative-rotation"} <= scored


def test_probes_are_fitted_saved_and_scored(on_gpu, tmp_path):
    on_gpu(scenarios.probe, tmp_path, mps=True)


@pytest.mark.parametrize(
    ("name", "rules", "passes"),
    [
        ("paper-32", {}, [6, 6]),
        ("dino-224", {"mps": True}, [18]),
        ("dino-224-ranking", {}, [18]),
        ("distil", {"mps": True}, [6, 9, 9]),
    ],
)
def test_a_run_resumes_and_its_step_never_waits(name, rules, passes, on_gpu, tmp_path):
    """A frozen encoder or a teacher gets the new pictures of both steps in one pass."""
    assert on_gpu(scenarios.training, name, tmp_path, **rules) == ([], passes)


def test_no_other_methods_step_waits_on_a_gpu_without_bf16(on_gpu, tmp_path):
    waits = on_gpu(scenarios.waits_of_each_method, tmp_path, bf16=False)
    assert len(waits) >= 12 and not any(waits.values()), waits


def test_the_gpu_benchmark_compares_outputs_and_projects_the_papers_run(on_gpu, tmp_path):
    found = on_gpu(scenarios.benchmark, tmp_path)
    (differences,) = found["differences"].values()
    assert differences["poses"] < 1e-3 < differences["fast poses"] < 0.5 and differences["rotations"] < 1
    assert list(found["training"]) == ["bare ResNet-18", "paper-16", "paper-32", "paper-64"]
    pairs = found["hours"]["paper-32"] * 3600 * min(found["training"]["paper-32"], found["loaded"])
    assert pairs == pytest.approx(2000 * 41_920)

import csv
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIEError
from capsie_hub.layers.projector import CAPSULE_GRID
from capsie_train.cli import main
from capsie_train.distributed import World
from capsie_train.evaluation import monitor
from capsie_train.evaluation.features import cache
from capsie_train.evaluation.features.extraction import HALVES, VECTORS, features_in_memory
from capsie_train.evaluation.monitor import Monitor
from capsie_train.evaluation.options import PRESETS, Preset
from capsie_train.evaluation.pictures import PICTURES
from capsie_train.evaluation.protocol import evaluate_model
from capsie_train.evaluation.report import format_report
from capsie_train.evaluation.sets.trained_objects import write_trained_objects
from capsie_train.evaluation.subjects import load_subject
from capsie_train.evaluation.tasks.table import ON_REQUEST, PRINTED_TASK, ROLES_TASK, TASKS
from helpers.evaluation_sets import NoiseViews
from helpers.paths import ROOT
from helpers.tiny import random_images, tiny_model
from helpers.tiny_runs import arguments, start, torchrun

CPU = World(torch.device("cpu"))
TINY = Preset(classification_epochs=2, rotation_epochs=2, colour_epochs=2, mlp_width=8)
BASELINE = {"projector_width": 8, "frame": "object"}


@pytest.fixture(autouse=True)
def short_fits(monkeypatch, tmp_path):
    monkeypatch.setitem(PRESETS, "quick", TINY)
    monkeypatch.setattr(monitor, "HEADS", TINY)
    monkeypatch.setenv("CAPSIE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    return str(model.save_pretrained(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def benchmark(tmp_path_factory):
    """3DIEBench's layout: 12 objects of 4 views."""
    root, views = tmp_path_factory.mktemp("benchmark"), NoiseViews([4] * 12)
    for index, name in enumerate(views.names):
        folder, seen = root / views.classes[views.labels[index]] / name, views.read(index)
        folder.mkdir(parents=True)
        for view in range(4):
            Image.fromarray(seen.images[view]).save(folder / f"image_{view}.jpg")
            np.save(folder / f"latent_{view}.npy", seen.latents[view])
    for split, indices in (("train", range(8)), ("val", range(8, 12))):
        np.save(root / f"{split}_images.npy", [f"/{views.classes[i % 3]}/{views.names[i]}/" for i in indices])
        np.save(root / f"{split}_labels.npy", views.labels[list(indices)])
    return str(root)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Five objects without labels on a turntable. An object looks the same in every view but its first."""
    root, looks = tmp_path_factory.mktemp("photographs"), random_images(6)
    with (root / "views.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "object", "split", "qx", "qy", "qz", "qw"])
        for index in range(5):
            for degrees in (0, 30, 60, 90):
                name = f"thing{index}_{degrees:03}.png"
                Image.fromarray(looks[index if degrees else 5]).save(root / name)
                rotation = Rotation.from_euler("y", degrees, degrees=True).as_quat()
                table.writerow([name, f"thing{index}", "val" if index < 2 else "train", *rotation])
    return str(root)


def test_the_command_runs_every_task(saved, benchmark, photographs, tmp_path, capsys):
    command = ["evaluate", saved, "--data", benchmark, "--photographs", photographs, "--out", str(tmp_path)]
    main(command)
    results = json.loads((tmp_path / "results.json").read_text())
    usual = [
        name for name in TASKS if not name.endswith((*HALVES, *ON_REQUEST)) and name not in (PRINTED_TASK, ROLES_TASK)
    ]
    assert list(results["scores"]) == usual
    assert results["skipped"] == {}
    for task, scores in results["scores"].items():
        assert scores.keys() == results["chance"][task].keys()
        undefined = {"wrong_among_reliable", "large_within_30"}  # no answer is reliable, and no turn is large
        assert np.isfinite([value for metric, value in scores.items() if metric not in undefined]).all()
    assert {name: size["objects"] for name, size in results["sets"].items()} == {
        "val": 4,
        "train": 8,
        "photographs": 5,
        "upside-down": 5,
    }
    assert results["chance"]["retrieval"]["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / 4)
    assert results["chance"]["photographs/relative-rotation"]["median_degrees"] == pytest.approx(30, abs=0.01)
    report = (tmp_path / "results.md").read_text()
    assert report in capsys.readouterr().out
    assert f"{results['scores']['pre/val-all']['pre']:.3f}" in next(r for r in report.splitlines() if "val-all" in r)
    assert all(np.asarray(Image.open(tmp_path / name)).std() > 10 for name in PICTURES)

    with pytest.raises(SystemExit):
        main(command)
    assert "--overwrite" in capsys.readouterr().err
    main([*command, "--overwrite", "--tasks", "rotation/poses"])
    again = json.loads((tmp_path / "results.json").read_text())
    assert again["scores"] == {"rotation/poses": results["scores"]["rotation/poses"]}
    assert not (tmp_path / "error_by_angle.png").exists()


def test_caps_are_reported(saved, benchmark, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(PRESETS, "quick", replace(TINY, train_objects=5, train_views=2))
    main(["evaluate", saved, "--data", benchmark, "--out", str(tmp_path), "--tasks", "pre/train-train"])
    assert "5 of 8 objects, 10 of 32 views" in capsys.readouterr().out


def test_tasks_can_be_picked_and_only_their_sets_are_encoded(model, benchmark):
    results = evaluate_model(model, benchmark, tasks=["identity", "pre"], skip=["pre/train-train", "pre/val-all"])
    assert list(results["scores"]) == ["pre/val-val", "identity/embedding", "identity/activations"]
    assert list(results["sets"]) == ["val"]


def test_a_table_without_labels_or_latents(model, photographs):
    results = evaluate_model(model, [photographs])
    assert results["skipped"]["classification/embedding"] == "the data has no labels"
    assert "- Skipped colour: the data has no latents" in format_report(results)
    assert {"rotation/poses", "photographs/retrieval"} <= results["scores"].keys()
    assert (results["sets"]["val"]["objects"], results["sets"]["photographs"]["objects"]) == (2, 5)


def test_the_objects_that_a_model_trained_on_are_scored_only_on_request(photographs, tmp_path):
    def scored(folder, **options):
        results = evaluate_model(folder, photographs=photographs, tasks=["photographs/identity"], **options)
        return results["sets"]["photographs"]["objects"]

    main(arguments(photographs, tmp_path / "run", 1))
    main(["export", str(tmp_path / "run"), str(tmp_path / "exported")])
    assert scored(tmp_path / "run") == scored(tmp_path / "run/model") == scored(tmp_path / "exported") == 2
    assert scored(tmp_path / "exported", photograph_split="all") == 5
    write_trained_objects(tmp_path / "exported", [f"thing{index}" for index in range(5)])
    with pytest.raises(CapsIEError, match="--photograph-split all"):
        scored(tmp_path / "exported")


def test_orientation_takes_its_references_from_the_role_column(model, tmp_path):
    """The query repeats the second reference, so only that one gives its rotation."""
    for name, pixels in zip("abc", random_images(2)[[0, 1, 1]], strict=True):
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")
    rows = [
        "file,object,role,azimuth,elevation",
        "c.png,x,Query,90,0",
        "b.png,x,reference,90,0",
        "a.png,x,reference,0,0",
    ]
    (tmp_path / "views.csv").write_text("\n".join(rows))
    both, first = (evaluate_model(model, photographs=tmp_path, references=count)["scores"] for count in (None, 1))
    assert both[ROLES_TASK]["median_degrees"] < 0.5 and first[ROLES_TASK]["nearest_median_degrees"] == pytest.approx(90)


def test_the_gallery_view_and_the_split_are_selectable(model, photographs):
    def identity(**options):
        results = evaluate_model(model, photographs=photographs, tasks=["photographs/identity/embedding"], **options)
        return results["scores"]["photographs/identity/embedding"]["top1"]

    assert identity() == pytest.approx(1 / 5)
    assert identity(photograph_split="val") == pytest.approx(1 / 2)
    assert identity(gallery_view="030") == pytest.approx((2 + 1 / 5) / 3)


@pytest.mark.parametrize(
    ("settings", "scored", "skipped"),
    [
        (
            {"projector": "split", "predictor": "hypernetwork"},
            {"rotation/invariant-half", "classification/equivariant-half", "retrieval", "relative-rotation"},
            {"capsules": "no capsules", "classification/capsule-head": "no capsules"},
        ),
        (
            {"projector": "mlp", "predictor": "none"},
            {"rotation/embedding", "identity/embedding"},
            {"retrieval": "no predictor", "rotation/poses": "no equivariant", "identity/activations": "no capsules"},
        ),
        ({"predictor": "hypernetwork", "transformation": "hue"}, {"rotation/poses"}, {"pre/val-val": "hue"}),
    ],
)
def test_baselines(benchmark, settings, scored, skipped):
    baseline = tiny_model(**BASELINE, **settings)
    results = evaluate_model(baseline, benchmark)
    assert scored <= results["scores"].keys()
    assert all(reason in results["skipped"][task] for task, reason in skipped.items())
    report = Monitor(NoiseViews([3] * 6), NoiseViews([3] * 3, seed=1), 3).score(baseline, final=True)
    assert ("mrr" in report.scores) == ("retrieval" in scored)


def test_features_are_the_models_outputs(model):
    views = NoiseViews([3, 70])
    features, rows = features_in_memory(model, views, VECTORS), torch.arange(3, 73)
    expected = model.encode(views.read(1).images)
    for name, values in expected._asdict().items():
        assert torch.allclose(features.take(name, rows), values.flatten(1), atol=1e-5)
    assert torch.equal(torch.cat([features.take(half, rows) for half in HALVES], 1), features.take("embedding", rows))


def test_a_timm_encoder_is_a_baseline(photographs, monkeypatch):
    encoder, create = timm.create_model("test_resnet", num_classes=0).eval(), timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **kw: encoder if kw["pretrained"] else create(name, **kw))
    images, config = random_images(2), encoder.pretrained_cfg
    batch = (torch.tensor(images) / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])
    found = load_subject("timm:test_resnet.r160_in1k", 32, CPU.device).embed(images)
    assert torch.allclose(found, encoder(batch.permute(0, 3, 1, 2)), atol=1e-5)
    results = evaluate_model("timm:test_resnet.r160_in1k", photographs=photographs, image_size=32)
    assert list(results["scores"]) == ["photographs/identity/embedding"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": ()}, "No data"),
        ({"tasks": ["rotate"]}, "no task 'rotate'"),
        ({"preset": "slow"}, "no preset"),
        ({"image_size": 64}, "32 px only"),
        ({"gallery_view": "045"}, "thing0 .* has no view '045'"),
        ({"model": "timm:resnet19"}, "must be an architecture"),
    ],
)
def test_bad_arguments(model, photographs, options, message):
    with pytest.raises(CapsIEError, match=message):
        evaluate_model(**{"model": model, "data": photographs, **options})


def test_the_cache_is_keyed_by_weights_and_data_and_heals(model, tmp_path):
    views, other, names = NoiseViews([3, 2]), NoiseViews([3, 2], seed=1), (*VECTORS, CAPSULE_GRID)
    expected = features_in_memory(model, NoiseViews([3, 2]), names).arrays
    for _ in range(2):
        found = cache.cached_features(model, views, names, CPU).arrays
        assert all(np.array_equal(found[name], expected[name]) for name in expected)
        assert views.reads == 5
    assert isinstance(found["poses"], np.memmap)
    del found
    (path,) = tmp_path.rglob("poses.npy")
    os.truncate(path, 200)
    assert np.array_equal(cache.cached_features(model, views, names, CPU).arrays["poses"], expected["poses"])
    cache.cached_features(tiny_model(seed=1), views, names, CPU)
    cache.cached_features(model, other, names, CPU)
    assert (views.reads, other.reads) == (15, 5)
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    assert np.array_equal(cache.cached_features(model, views, names, CPU).arrays["poses"], expected["poses"])


def test_a_failed_extraction_leaves_nothing_behind(tmp_path, monkeypatch):
    broken = tiny_model()
    broken.projector.routing.pose_weight.data.fill_(torch.nan)
    with pytest.raises(CapsIEError, match="NaN or infinity in its poses of object0"):
        cache.cached_features(broken, NoiseViews([2]), VECTORS, CPU)
    assert not list(tmp_path.rglob("*.npy"))
    assert "NaN" in Monitor(NoiseViews([2]), NoiseViews([2]), 1).score(broken, final=True).warnings[0]
    usage = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(CapsIEError, match="larger disk"):
        cache.cached_features(broken, NoiseViews([2]), VECTORS, CPU)


def test_encoder_passes_do_not_grow_with_epochs(model, benchmark):
    seen = []
    with model.encoder.conv1.register_forward_hook(lambda module, inputs, output: seen.append(len(output))):
        evaluate_model(model, benchmark, tasks=["classification", "rotation", "colour"])
    assert sum(count for count in seen if count > 1) == 12 * 4  # single blank images only find out the shapes


def test_two_ranks_fill_the_same_cache_as_one(saved, photographs, tmp_path):
    launcher = ROOT / "training" / "evaluate.py"
    job = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    task = "photographs/retrieval"
    arguments = [saved, "--photographs", photographs, "--tasks", task, "--out", tmp_path / "out", "--device", "cpu"]
    ranks = start(torchrun, tmp_path / "log", {"CAPSIE_CACHE": str(tmp_path / "two")}, *job, launcher, *arguments)
    ranks.join(240)
    assert ranks.exitcode == 0
    alone = evaluate_model(saved, photographs=photographs, tasks=[task], device="cpu")
    together = json.loads((tmp_path / "out" / "results.json").read_text())
    assert together["scores"][task] == pytest.approx(alone["scores"][task], abs=0.02)
    files = list((tmp_path / "cache").rglob("*.npy"))
    assert len(files) == len(list((tmp_path / "two").rglob("*.npy"))) == 6
    for path in files:
        other = tmp_path / "two" / path.relative_to(tmp_path / "cache")
        np.testing.assert_allclose(np.load(other), np.load(path), atol=1e-4)


def test_the_monitor_leaves_a_training_run_as_it_was():
    model = tiny_model().train()
    weights, stream = {name: value.clone() for name, value in model.state_dict().items()}, torch.get_rng_state()
    watcher = Monitor(NoiseViews([5] * 9), NoiseViews([6] * 12, seed=1), 10)
    on_the_way, final = watcher.score(model, final=False), watcher.score(model, final=True)
    assert "on 2 unseen objects" in on_the_way.summary and "on 10 unseen objects" in final.summary
    assert list(final.scores) == ["mrr", "h@1", "h@5", "top1", "rotation_r2", "identity", "capsules_in_use"]
    assert all(torch.equal(value, weights[name]) for name, value in model.state_dict().items())
    assert all(part.training for part in model.modules()) and all(p.grad is None for p in model.parameters())
    assert torch.equal(torch.get_rng_state(), stream)


def test_the_monitor_warns_of_collapse_and_copes_with_little_data(model):
    collapsed = tiny_model()
    next(collapsed.encoder.parameters()).data.zero_()
    report = Monitor(NoiseViews([3] * 4), NoiseViews([4] * 3), 3).score(collapsed, final=True)
    assert [warning.split()[1] for warning in report.warnings] == ["activations", "poses"]
    assert report.scores["mrr"] == pytest.approx((1 + 1 / 2 + 1 / 3 + 1 / 4) / 4)
    assert Monitor(NoiseViews([3]), NoiseViews([]), 3).score(model, final=True).scores == {}
    assert list(Monitor(NoiseViews([1]), NoiseViews([1]), 3).score(model, final=False).scores) == ["capsules_in_use"]


def test_a_split_without_photographs_is_named(model, benchmark, caplog):
    evaluate_model(model, benchmark, tasks=["retrieval"], photograph_split="val")
    assert "--photograph-split has no effect" in caplog.text

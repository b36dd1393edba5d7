"""Orientation from references: `Gallery.orient`, turntables and `capsie orient`."""

import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from capsie_hub import CapsIE, CapsIEError, Encoding, Gallery
from capsie_hub.cli import main
from capsie_hub.matching.references import fuse_orientations
from capsie_hub.rotations import angle_between, as_quaternions
from capsie_hub.samples import load_samples
from capsie_hub.viewpoints.angles import about_axis, from_viewpoints, to_viewpoints
from capsie_train.benchmarks.gallery import benchmark_orient
from helpers.tiny import random_images, tiny_model

PAIR_STAGE = {
    "encoder": "test_vit",
    "blocks": (1, 2),
    "projector": "geometric",
    "projector_width": 32,
    "pair_layers": 1,
}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def views_of(model, seed, rotations):
    """An object whose poses turn exactly as the predictor says."""
    generator = torch.Generator().manual_seed(seed)
    embedding, activations, poses = (torch.randn(1, *like.shape[1:], generator=generator) for like in model.encode([]))
    count = len(rotations)
    return Encoding(embedding.expand(count, -1), activations.expand(count, -1), model.predict(poses, rotations))


def joined(*parts):
    return Encoding(*map(torch.cat, zip(*parts, strict=True)))


@pytest.mark.parametrize("naming", ["objects", "keys"])
def test_the_object_is_found_first_and_only_its_references_count(model, naming, tmp_path):
    known, wanted = Rotation.random(8, random_state=0), Rotation.random(3, random_state=1)
    gallery = Gallery(model, views_of(model, 0, known[:2]), rotations=known[:2], **{naming: "cup"})
    twin = views_of(model, 0, known)._replace(embedding=views_of(model, 1, known).embedding)
    gallery.add(twin, rotations=known * Rotation.from_euler("x", 90, degrees=True), **{naming: "twin"})
    found = Gallery.load(gallery.save(tmp_path)).orient(views_of(model, 0, wanted))
    assert found.objects == ["cup"] * 3 and angle_between(found.rotations, as_quaternions(wanted)).max() < 0.1
    assert found.indices.tolist() == [(known[:2] * one.inv()).magnitude().argmin() for one in wanted]
    assert gallery.orient([]).rotations.shape == (0, 4)


def test_fusion_averages_those_that_agree_and_reports_those_that_do_not():
    estimates = about_axis(torch.eye(3)[0], torch.tensor([[-4.0, 4, 150], [0, 90, 180]]))
    estimates[:, 1] *= -1
    fused, uncertainty = fuse_orientations(estimates, torch.tensor([[10.0, 10, 40], [10, 10, 10]]))
    assert angle_between(fused[0], torch.eye(4)[3]) < 0.3 and uncertainty[0] < 12 and uncertainty[1] > 45


def test_a_trained_model_beats_copying_the_nearest_reference():
    model = CapsIE.from_pretrained("capsie-32.v1")
    samples = load_samples()
    gallery = Gallery(model)
    for name, (images, rotations) in samples.items():
        gallery.add(images[4:12], rotations=rotations[4:12], objects=name)
    found = gallery.orient([sample.images[:4] for sample in samples.values()])
    truth = torch.from_numpy(np.concatenate([sample.rotations[:4] for sample in samples.values()]))
    copied = gallery.rotations[found.indices]
    assert angle_between(found.rotations, truth).median() < 0.6 * angle_between(copied, truth).median()


def test_only_a_gallery_with_rotations_keeps_the_cells_and_in_one_byte_each(tmp_path):
    model = tiny_model(**PAIR_STAGE)
    torch.nn.init.normal_(model.projector.pairs.answer, std=0.1)
    views = model.extract(random_images(3))
    plain, posed = (
        Gallery(model, views[0], rotations=rotations).save(tmp_path / name) / "gallery.safetensors"
        for name, rotations in (("plain", None), ("posed", np.eye(3)))
    )
    assert 0 < posed.stat().st_size - plain.stat().st_size - views[0].cells.numel() < 1500
    gallery = Gallery.load(posed.parent)
    expected = model.relative_rotation(views[0], views[1:])
    assert (
        angle_between(expected, model.relative_rotation(*(model.encode(random_images(3)[r]) for r in (0, 1)))).min() > 1
    )
    assert angle_between(gallery.orient(views[1:]).rotations, expected).max() < 0.3
    assert angle_between(gallery.search(views[1:]).orientations[:, 0], expected).max() < 0.3
    with pytest.raises(CapsIEError, match="keeps the parts"):
        gallery.add(model.encode(random_images(1), crop=True), rotations=np.eye(3))


def on_turntable(model, azimuths, seed=0):
    level = Rotation.from_quat(from_viewpoints(torch.tensor(azimuths).float(), torch.tensor(25.0)))
    return views_of(model, seed, Rotation.from_euler("z", 10, degrees=True) * level)


@pytest.mark.parametrize("step", [30, -8])
def test_a_turntables_axis_is_found_whichever_way_it_turns(model, step):
    gallery = Gallery.from_turntable(model, on_turntable(model, range(0, step // abs(step) * 360, step)))
    found = gallery.orient(on_turntable(model, [100]))
    assert to_viewpoints(found.rotations)[0].tolist() == pytest.approx([100, 25, 10], abs=0.2)


def test_what_is_no_turntable_is_refused_with_the_pictures_that_do_not_fit(model):
    turn = range(0, 360, 30)
    stranger = joined(on_turntable(model, turn[:4]), on_turntable(model, [120], 1), on_turntable(model, turn[5:]))
    for views, message in [
        (stranger, "turn: picture e\\. "),
        (on_turntable(model, turn[:9]), "turn: the step from i to a\\. "),
        (on_turntable(model, range(0, 120, 10)), "about 120 degrees in all"),
        (on_turntable(model, range(0, 180, 15)), "about 180 degrees in all"),
        (on_turntable(model, turn[::3]), "at least 6"),
    ]:
        with pytest.raises(CapsIEError, match=message):
            Gallery.from_turntable(model, views, keys=list("abcdefghijkl")[: len(views.poses)])


def test_the_command_writes_a_table_and_a_sheet_and_takes_its_saved_gallery(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save_pretrained("model")
    Path("part").mkdir()
    for name, pixels in zip("ab", random_images(2), strict=True):
        Image.fromarray(pixels).save(f"part/{name}.png")

    def run(line):
        main(line.split())

    def refusal(line):
        with pytest.raises(SystemExit):
            run(line)
        return capsys.readouterr().err

    assert "or pass --turntable" in refusal("orient part part --model model")
    assert "at least 6" in refusal("orient part part --model model --turntable")
    Path("part/views.csv").write_text("file,object,azimuth,elevation\na.png,bolt,0,0\nb.png,nut,300,20\n")
    assert "holds the rotations" in refusal("orient part part --csv part/views.csv --overwrite")
    run("orient part part/b.png --model model --csv poses.csv --sheet poses.png --save-gallery index")
    (row,) = csv.DictReader(Path("poses.csv").read_text().splitlines())
    assert (row["object"], Path(row["reference"]).name) == ("nut", "b.png")
    assert [float(row[name]) for name in ("azimuth", "elevation", "roll")] == pytest.approx([300, 20, 0], abs=0.2)
    assert np.ptp(np.asarray(Image.open("poses.png"))[50:150, 250:350]) > 100  # the reference
    printed = capsys.readouterr().out
    assert "nut, azimuth 300, elevation 20, roll 0" in printed
    run("orient index part/b.png")
    assert capsys.readouterr().out == printed
    run("search part part/a.png --model model")
    assert "query's orientation" in capsys.readouterr().out
    Path("part/views.csv").write_text("file,azimuth,elevation\na.png,5,0\nb.png,300,20\n")
    assert "1 changed" in refusal("orient index part/b.png")


def test_the_benchmark_times_a_query_beside_its_extract(model, tmp_path):
    figures = benchmark_orient(model=str(model.save_pretrained(tmp_path)), references=20, repeats=1)
    assert min(figures.values()) > 0

"""The bundled weights."""

import hashlib
import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from capsie_hub import CapsIE, CapsIEError, list_models
from capsie_hub.cli import main
from capsie_hub.rotations import relative
from capsie_hub.samples import load_samples
from capsie_hub.store.registry import find_model
from capsie_hub.store.zoo import WEIGHTS_FOLDER, ZOO
from capsie_release import cards
from capsie_release.bundle import GOLDEN_FOLDER, bundle
from capsie_train.data.sources import open_views
from capsie_train.evaluation.features.cache import model_key
from capsie_train.recipes import RECIPES
from capsie_train.run.state import write_state
from helpers.tiny import skip_offline


@pytest.fixture(scope="module", params=list_models(tags=True))
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    return skip_offline(CapsIE.from_pretrained, name)


@pytest.fixture(scope="module")
def encoded_samples(model):
    """The encoding and the rotations of ten views, for each sample object."""
    return [(model.encode(sample.images[:10]), sample.rotations[:10]) for sample in load_samples().values()]


@pytest.fixture
def card_folder(tmp_path, monkeypatch):
    folder = shutil.copytree(cards.CARDS_FOLDER, tmp_path / "cards")
    monkeypatch.setattr(cards, "CARDS_FOLDER", folder)
    monkeypatch.setattr(cards, "RESULTS_FILE", folder / "results.json")
    return folder


def is_papers(model):
    """The head with the paper's objective is weaker than the others, as its card says."""
    return model.config.predictor == "hypernetwork"


@pytest.mark.slow
def test_retrieves_turned_views_of_unseen_objects(model, encoded_samples):
    objects, least = encoded_samples, 0.8  # chance is 0.29, and an untrained head gets up to 0.38
    if is_papers(model):  # it knows the fronts of the built-in kinds alone
        unseen = open_views(["builtin"], "val", image_size=model.config.image_size)
        samples = (unseen.read(index, range(16)) for index in range(0, len(unseen), 40))
        objects, least = [(model.encode(sample.images), sample.rotations) for sample in samples], 0.28  # chance is 0.21
    ranks = []
    for encoding, rotations in objects:
        poses, rotations = encoding.poses, torch.tensor(rotations)
        predicted = model.predict(poses[:-1], relative(rotations[:-1], rotations[1:], model.config.frame))
        cosines = torch.cosine_similarity(predicted.flatten(1)[:, None], poses.flatten(1), dim=2)
        ranks.append((cosines >= cosines.diagonal(1)[:, None]).sum(1))
    assert (1 / torch.cat(ranks)).mean() > least


def test_golden_outputs(name, model):
    golden = np.load(GOLDEN_FOLDER / f"{ZOO[name].recipe}-golden.npz")
    for key, values in model.encode(golden["images"])._asdict().items():
        np.testing.assert_allclose(values, golden[f"{name}/{key}"], atol=2e-3 * values.abs().mean().item(), rtol=1e-3)


def test_fast_precision_keeps_the_poses(model, monkeypatch):
    monkeypatch.setattr("capsie_hub.layers.precision._cpu_has_bf16", lambda: True)  # emulated, where the CPU lacks it
    images = load_samples()["chair"].images[:2]
    full, fast = (model.poses(images, precision=precision).flatten(1) for precision in ("full", "fast"))
    assert not torch.equal(full, fast) and torch.cosine_similarity(full, fast).min() > (
        0.998 if is_papers(model) else 0.999
    )


def test_activations_tell_unseen_objects_apart(model, encoded_samples):
    codes = torch.nn.functional.normalize(torch.cat([encoding.activations for encoding, _ in encoded_samples]))
    nearest = (codes @ codes.T).fill_diagonal_(-1).argmax(1)
    assert (nearest // 10 == torch.arange(len(codes)) // 10).float().mean() > (
        0.7 if is_papers(model) else 0.9
    )  # chance is 0.23


def test_the_card_is_about_this_recipe(name):
    weights = ZOO[name]
    assert list(find_model(name).fields["files"]) == weights.files
    assert RECIPES[weights.recipe].differences(cards.read_results()[name]["recipe"]) == []


def test_the_cards_hold_the_stored_scores_of_every_model(card_folder):
    before = {card: card.read_text(encoding="utf-8") for card in card_folder.glob("*.md")}
    cards.write_cards()
    assert before == {card: card.read_text(encoding="utf-8") for card in before}
    headings = "|".join(heading for text in before.values() for heading in cards.SCORE_TABLE.findall(text))
    assert set(ZOO) <= {heading.strip() for heading in headings.split("|")}


@pytest.mark.parametrize("card", sorted(cards.CARDS_FOLDER.glob("*.md")), ids=lambda card: card.name)
def test_the_shares_that_a_card_quotes_among_its_failures_are_in_its_tables(card):
    text = card.read_text(encoding="utf-8")
    tables = "".join(table[0] for table in cards.SCORE_TABLE.finditer(text))
    scores = np.array(re.findall(r"\b0\.\d+", tables), float)
    failures = "".join(re.findall(r"(?s)# Where it fails\n(.*?)\n#", text))
    quoted = re.findall(r"(?:\b0\.(\d\d)\b|\b(\d+)%)", failures)
    assert failures and [text for text in map("".join, quoted) if np.abs(100 * scores - int(text)).min() > 0.551] == []


def test_the_cards_scores_are_of_these_weights(name, model):
    if ZOO[name].backbone and not model.config.full_positions:
        positions = hashlib.sha256(model.encoder.pos_embed.detach().numpy().tobytes()).hexdigest()
        if not positions.startswith("25cb0bb24422fb49"):
            pytest.skip("This torch or CPU rounds the resized position embedding otherwise than where it was scored.")
    scored = [results for set_name, results in cards.read_results()[name].items() if set_name != "recipe"]
    assert {results["key"] for results in scored} == {model_key(model)}


def test_new_scores_and_a_rivals_reach_a_table_that_is_only_its_headings(card_folder, monkeypatch):
    def evaluate_model(model, tasks, **arguments):
        assert arguments == {"photographs": "folder", "gallery_view": "066-027", "crop": False, "rivals": True}
        rivals = {"Pixels": {tasks[0]: {"mrr": 0.25}}}
        return {"sets": {}, "scores": {tasks[0]: {"mrr": 0.5, "h@1": 0.4}}, "chance": {}, "rivals": rivals}

    monkeypatch.setattr(cards, "evaluate_model", evaluate_model)
    card = card_folder / "new.md"
    card.write_text("Above\n\n| Task | Metric | capsie-16.v1 | Chance | Pixels |\n\nBelow\n")
    cards.score(["capsie-16.v1"], sets={"eth80": "folder"}, rivals=True)
    text = re.sub(" +", " ", card.read_text())
    assert "| ETH-80: view retrieval | MRR | 0.500 | | 0.250 |\n| | H@1 | 0.400 | | |\n" in text
    assert text.startswith("Above\n\n|") and text.endswith("|\n\nBelow\n") and "Meshes: view retrieval" in text


@pytest.mark.parametrize(
    ("changes", "continued", "message"),
    [
        ({"steps": 10}, False, "did not follow.*steps"),
        ({"steps": 10, "learning_rate": 1.0}, True, r"follow.*\(learning_rate"),
        ({"steps": 10}, True, "capsie-dino-224.v1.json"),  # accepted, but bundled
    ],
)
def test_a_continued_run_may_be_shorter_than_its_recipe_but_not_otherwise(changes, continued, message, tmp_path):
    write_state(tmp_path, {"step": 10, "steps": 10, "recipe": RECIPES["dino-224"].to_dict() | changes})
    with pytest.raises((CapsIEError, FileExistsError), match=message):
        bundle(tmp_path, "dino-224", continued=continued)


def test_the_files_of_a_run_fit_their_budget(name):
    files = {file for weights in ZOO.values() if weights.recipe == ZOO[name].recipe for file in weights.files}
    assert sum((WEIGHTS_FOLDER / file).stat().st_size for file in files) < 20e6


def test_the_demo_draws_and_keeps_an_earlier_picture(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "capsie-demo.png").write_text("mine")
    main(["demo", "--model", "capsie-32.v1"])
    printed = capsys.readouterr().out
    assert int(re.search(r"top 5: (\d+)%", printed)[1]) > 50
    assert (tmp_path / "capsie-demo.png").read_text() == "mine"
    with Image.open(tmp_path / "capsie-demo-2.png") as picture:
        assert min(picture.size) > 500

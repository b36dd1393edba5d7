"""Fitting the pose estimator's confidence."""

import json
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit
from tqdm import tqdm

from capsie_hub import CapsIE, CapsIEError
from capsie_hub.pose.search.scoring import FIT_FILE, Cues
from capsie_hub.store.files import write_text
from capsie_release.pose_trials import MESHES, trials
from capsie_train.render.cluttered.photographs import PhotographPool
from capsie_train.render.live import open_meshes
from capsie_train.render.mesh import Mesh
from capsie_train.render.meshes.cache import read_mesh
from capsie_train.render.meshes.entry import MeshEntry

MESH_SIZE = 224
MOST_FACES = 30_000
DECAY = 2.0  # of the weights of standardised cues
MISJUDGED = 0.05  # of the right poses, which count as wrong since a mesh is only nearly symmetric


def fit_confidence(model: str, /, *, data: list[str], backgrounds: Path, groups: int = 20) -> None:
    """Fit the pose estimator's confidence on rendered scenes, and store it in this checkout.

    Args:
        model: The model that searches them. The fit serves all the models with its encoder.
        data: The meshes that it trained on. Only the held-out ones are drawn.
        backgrounds: A folder of photographs, for tables and print.
        groups: Each is three meshes in four scenes, and gives about 20 estimates.
    """
    loaded = CapsIE.from_pretrained(model)
    sources = [open_meshes(source, "val", image_size=MESH_SIZE).entries for source in data]
    photographs = PhotographPool(backgrounds, "val")
    examples = []
    for group in tqdm(range(groups), "Searching", disable=None):
        rng = np.random.default_rng(group)
        examples += trials(loaded, [_random_mesh(sources, rng) for _ in range(MESHES)], photographs, rng)
    rights = [is_right for _, is_right in examples]
    if len(set(rights)) < 2:
        raise CapsIEError("The estimates were all right or all wrong, so nothing can be fitted. Give more --groups.")
    bias, weights = logistic_fit(np.array([cues for cues, _ in examples]), np.array(rights))
    named = dict(zip(Cues._fields, weights.round(3).tolist(), strict=True))
    fit = {"estimates": len(rights), "right": sum(rights), "bias": round(bias, 3), "weights": named}
    write_text(FIT_FILE, json.dumps(fit, indent=1) + "\n")
    print(f"Fitted the confidence on {len(rights):,} estimates, of which {sum(rights):,} were right.")


def logistic_fit(cues: np.ndarray, is_right: np.ndarray) -> tuple[float, np.ndarray]:
    means, spreads = cues.mean(0), cues.std(0) + 1e-9
    inputs = np.column_stack([np.ones(len(cues)), (cues - means) / spreads])

    def cost(values: np.ndarray) -> float:
        chances = (1 - MISJUDGED) * expit(inputs @ values)
        return float(DECAY / 2 * values[1:] @ values[1:] - np.log(np.where(is_right, chances, 1 - chances)).sum())

    found = minimize(cost, np.zeros(inputs.shape[1])).x
    weights = found[1:] / spreads
    return float(found[0] - weights @ means), weights


def _random_mesh(sources: list[list[MeshEntry]], rng: np.random.Generator) -> Mesh:
    """A quick one to draw, if a few tries find one."""
    for _ in range(10):
        entries = sources[rng.integers(len(sources))]
        if len((mesh := read_mesh(entries[rng.integers(len(entries))], MESH_SIZE)).faces) < MOST_FACES:
            break
    return mesh

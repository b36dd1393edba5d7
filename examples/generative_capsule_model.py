"""The generative capsule model of Nazabal, Tsagkas and Williams (Neural Computation, 2023), beside RANSAC.

A scene is a shuffled set of points: the corners of up to two squares and a triangle, each in a random pose. Nothing
is trained. The model says how objects produce points, and variational inference in it turns out to be routing by
agreement: it alternates between the objects' poses and the assignment of points to their parts.

Points are complex numbers. A pose is then a pair (t, c), which puts the part p at t + c p: t is the position, and
c holds the rotation and the scale. A part's position is linear in the pose, so the pose's posterior is Gaussian.
"""

from datetime import datetime
from itertools import permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from scipy.special import softmax

SQUARE = np.array([1, 1j, -1, -1j])
TRIANGLE = np.array([1.2, -0.6 + 0.6j, -0.6 - 0.6j])  # not right-angled, or three corners of a square would fit it
TEMPLATES = [SQUARE, SQUARE, TRIANGLE]
PARTS = np.concatenate(TEMPLATES)
OWNER = np.repeat(np.arange(len(TEMPLATES)), [len(template) for template in TEMPLATES])  # each part's object
# Part n lies at the sum of DESIGN[n] * poses, where poses is (objects, 2). Its row is (1, p) for its own object.
DESIGN = np.eye(len(TEMPLATES))[OWNER, :, None] * np.stack([np.ones_like(PARTS), PARTS], 1)[:, None]
LEAST_NOISE = 0.005  # both methods assume at least this much, since a Gaussian needs a width


class Explanation(NamedTuple):
    owners: np.ndarray  # each point's object, or -1 for none
    poses: np.ndarray  # (objects, 2); only those of objects that own points mean anything


def random_poses(rng: np.random.Generator, *shape: int) -> np.ndarray:
    positions = rng.uniform(-0.6, 0.6, shape) + 1j * rng.uniform(-0.6, 0.6, shape)
    return np.stack([positions, rng.uniform(0.25, 0.5, shape) * np.exp(2j * np.pi * rng.random(shape))], -1)


def place(poses: np.ndarray) -> np.ndarray:
    """Returns where each part lies, (..., parts), for poses of shape (..., objects, 2)."""
    return poses[..., OWNER, 0] + poses[..., OWNER, 1] * PARTS


def random_scene(rng: np.random.Generator, noise: float, objects: int) -> tuple[np.ndarray, Explanation]:
    """Returns the points of that many objects, which often overlap, and the truth. The noise is per coordinate."""
    poses = random_poses(rng, len(TEMPLATES))
    present = rng.choice(len(TEMPLATES), objects, replace=False)
    parts = rng.permutation(np.flatnonzero(np.isin(OWNER, present)))
    points = place(poses)[parts] + noise * (rng.normal(size=len(parts)) + 1j * rng.normal(size=len(parts)))
    return points, Explanation(OWNER[parts], poses)


def infer_poses(points: np.ndarray, matches: np.ndarray, variance: float) -> tuple[np.ndarray, np.ndarray]:
    """The posterior of the poses under a standard normal prior, given matches of shape (starts, points, parts).

    Returns the means, (starts, objects, 2), and the covariances, (starts, objects, 2, 2).
    """
    outer = DESIGN.conj()[..., None] * DESIGN[..., None, :]
    covariances = np.linalg.inv(np.eye(2) + np.tensordot(matches.sum(1), outer, 1) / variance)
    evidence = np.tensordot(points @ matches, DESIGN.conj(), 1) / variance
    return (covariances @ evidence[..., None])[..., 0], covariances


def expected_fit(points: np.ndarray, means: np.ndarray, covariances: np.ndarray, variance: float) -> np.ndarray:
    """The expected log likelihood of each point under each part, (starts, points, parts), up to a constant."""
    doubt = np.tensordot(covariances, DESIGN[..., None] * DESIGN.conj()[..., None, :], ([1, 2, 3], [1, 2, 3])).real
    return -(np.abs(points[:, None] - place(means)[:, None]) ** 2 + doubt[:, None]) / variance


def infer_matches(fit: np.ndarray) -> np.ndarray:
    """The posterior of the matches. Sinkhorn's iteration gives each point one part, and each part one point.

    Dummy points, which fit every part equally, take up the parts of the objects that are absent.
    """
    _, points, parts = fit.shape
    matches = softmax(np.pad(fit, ((0, 0), (0, parts - points), (0, 0))), axis=2) + 1e-30
    for _ in range(10):
        matches /= matches.sum(1, keepdims=True)
        matches /= matches.sum(2, keepdims=True)
    return matches[:, :points]


def variational(
    points: np.ndarray, noise: float, rng: np.random.Generator, starts: int, steps: int = 20
) -> Explanation:
    """Runs coordinate ascent from several random poses at once, and keeps the result with the highest bound."""
    means = random_poses(rng, starts, len(TEMPLATES))
    covariances = np.zeros((starts, len(TEMPLATES), 2, 2))
    # Annealing: while the assumed noise is high, an object can still trade its points for better ones.
    noise = max(noise, LEAST_NOISE)
    for variance in 2 * np.geomspace(max(noise, 0.15), noise, steps) ** 2:
        matches = infer_matches(expected_fit(points, means, covariances, variance))
        means, covariances = infer_poses(points, matches, variance)

    # Sinkhorn's iteration converges slowly near a permutation, so the bound is taken at the nearest one.
    chosen = np.array([linear_sum_assignment(match, maximize=True)[1] for match in matches])
    matches = np.eye(len(PARTS))[chosen]
    means, covariances = infer_poses(points, matches, variance)
    # The divergence from the prior is a price on every object in use, so one square beats two halves.
    trace = np.trace(covariances, axis1=2, axis2=3).real
    divergence = trace + (np.abs(means) ** 2).sum(2) - 2 - np.linalg.slogdet(covariances)[1]
    bounds = (matches * expected_fit(points, means, covariances, variance)).sum((1, 2)) - divergence.sum(1)
    return Explanation(OWNER[chosen[bounds.argmax()]], means[bounds.argmax()])


def ransac(points: np.ndarray, noise: float) -> Explanation:
    """Two points fix a pose. Tries every pair for each object in turn, and gives it the points of its best fit."""
    found = Explanation(np.full(len(points), -1), np.zeros((len(TEMPLATES), 2), complex))
    for index, template in enumerate(TEMPLATES):  # squares first, because four points seldom fit by chance
        free = np.flatnonzero(found.owners < 0)
        if len(free) < len(template):
            continue
        design = DESIGN[index == OWNER, index]
        pairs = points[np.array(list(permutations(free, 2)))]
        predictions = pairs @ np.linalg.inv(design[[0, 2]]).T @ design.T
        distances = np.abs(predictions[..., None] - points[free]) ** 2
        members = free[np.array([linear_sum_assignment(distance)[1] for distance in distances])]
        poses = points[members] @ np.linalg.pinv(design).T
        residuals = (np.abs(poses @ design.T - points[members]) ** 2).sum(1)
        best = residuals.argmin()
        if residuals[best] < 16 * max(noise, LEAST_NOISE) ** 2:  # a true square passes 99.7% of the time
            found.owners[members[best]] = index
            found.poses[index] = poses[best]
    return found


def correct_points(found: Explanation, truth: Explanation) -> int:
    """Counts the points that went to the right object. The two squares are alike, so they may swap."""
    swapped = np.array([1, 0, 2])[truth.owners]
    return int(max((found.owners == truth.owners).sum(), (found.owners == swapped).sum()))


def draw(scenes: list[tuple[float, np.ndarray, dict[str, Explanation]]]) -> Figure:
    figure = Figure(figsize=(2 * len(scenes), 6.4), layout="constrained")
    columns = figure.subplots(3, len(scenes), squeeze=False).T
    for column, (noise, points, explanations) in zip(columns, scenes, strict=True):
        for axes, (name, found) in zip(column, explanations.items(), strict=True):
            axes.scatter(points.real, points.imag, c=[f"C{k}" if k >= 0 else "black" for k in found.owners], s=16)
            for index in set(found.owners) - {-1}:
                corners = place(found.poses)[index == OWNER]
                axes.fill(corners.real, corners.imag, color=f"C{index}", alpha=0.2)
            axes.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[], aspect="equal")
            axes.set_title(f"{name}, noise {noise}", fontsize=10)
    return figure


def main(
    noise: tuple[float, ...] = (0.0, 0.02, 0.05),
    scenes: int = 300,
    starts: int = 50,
    seed: int = 0,
    out: Path = Path("runs/examples"),
) -> None:
    """Groups the points of random constellations into objects, by variational inference and by RANSAC.

    Args:
        noise: The standard deviations to try, which both methods are told. A square's side is 0.35 to 0.7.
        scenes: The number of scenes at each noise. They have three, two and one objects in turn.
        starts: The number of random starts of variational inference.
        seed: Seeds the scenes and the starts.
        out: The folder that gets the picture.
    """
    if scenes < 1 or starts < 1 or seed < 0:
        raise SystemExit("--scenes and --starts must be at least 1, and --seed at least 0.")
    if not noise or not all(0 <= level <= 1 for level in noise):
        raise SystemExit("--noise takes numbers from 0 to 1.")
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"--out must name a folder that can be made ({error}).") from error
    shown = []
    print(f"Points given to the right object, in {scenes} scenes (and in those with all three objects):")
    for level in noise:
        scene_rng, start_rng = np.random.default_rng(seed).spawn(2)  # the same scenes at every noise
        counts = np.zeros((scenes, 3))
        for index in range(scenes):
            points, truth = random_scene(scene_rng, level, objects=3 - index % 3)
            found = {"Variational": variational(points, level, start_rng, starts), "RANSAC": ransac(points, level)}
            counts[index] = [len(points), *(correct_points(explanation, truth) for explanation in found.values())]
            if index < 2:
                shown.append((level, points, {"Truth": truth, **found}))
        every, full = (rows[:, 1:].sum(0) / rows[:, 0].sum() for rows in (counts, counts[::3]))
        print(f"  noise {level:<6}variational {every[0]:.1%} ({full[0]:.1%})   RANSAC {every[1]:.1%} ({full[1]:.1%})")
    picture = out / f"generative_capsule_model-{datetime.now():%Y%m%d-%H%M%S}.png"
    draw(shown).savefig(picture)
    print(f"Drew {picture}")


if __name__ == "__main__":
    tyro.cli(main)

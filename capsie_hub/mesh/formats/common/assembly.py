"""Scenes in which a part holds copies of other parts."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

import numpy as np

from capsie_hub.errors import CapsIEError
from capsie_hub.mesh.limits import check_copies, check_faces

Node = TypeVar("Node", bound=Hashable)


def placements(
    root: Node, children: Callable[[Node], list[tuple[Node, np.ndarray]]], face_count: Callable[[Node], int]
) -> dict[Node, np.ndarray]:
    """The (N, 4, 4) matrices of each node that has faces. `children` gives a node's parts, each with its matrix.

    A few nested copies can stand for billions of faces, so they are counted before any is made.
    """
    links: dict[Node, list[tuple[Node, np.ndarray]]] = {}
    waiting = [root]
    while waiting:
        if (node := waiting.pop()) not in links:
            links[node] = children(node)
            waiting += [child for child, _ in reversed(links[node])]
    try:
        order = [*TopologicalSorter({node: [child for child, _ in links[node]] for node in links}).static_order()][::-1]
    except CycleError as error:
        raise CapsIEError("one of its parts contains itself. Export it again.") from error

    copies = Counter([root])
    for node in order:
        for child, _ in links[node]:
            copies[child] += copies[node]
    faces = {node: face_count(node) for node in links}
    check_faces(sum(copies[node] * faces[node] for node in links))
    check_copies(copies.total())

    places: dict[Node, list[np.ndarray]] = defaultdict(list, {root: [np.eye(4)[None]]})
    for node in order:
        matrices = np.concatenate(places[node])
        for child, matrix in links[node]:
            places[child].append(matrices @ matrix)
    return {node: np.concatenate(places[node]) for node in links if faces[node]}


def rescaling(unit: float | None, outer_unit: float | None) -> np.ndarray:
    """The matrix from a part's unit to that of the part which holds it."""
    return np.diag([unit / outer_unit if unit and outer_unit else 1.0] * 3 + [1.0])

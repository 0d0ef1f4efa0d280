"""The metric projection onto the hull of given components (the paper's Theorem 3 ii)."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..distributions import EmpiricalMixture
from ..distributions.tensors import broadcast_shapes
from ..seeding import seeded
from .distance import as_measure
from .measures import is_atomic

_MAX_POINTS, _MAX_PAIRS = 50_000, 500_000  # what a linear program solves in about a minute


class Projection(NamedTuple):
    """The best `weights` `(..., N)`, and the W1 `distance` that even they leave."""

    weights: Tensor
    distance: Tensor


def project(mixture: EmpiricalMixture, target: Any, *, seed: int | None = 0) -> Projection:
    """The weights on a mixture's components that are nearest to `target` in W1.

    The distance is the error that the components cannot express. What remains of
    `wasserstein(mixture, target)` is the error in the mixture's own weights.

    Args:
        mixture: Bare atoms, whose weights are ignored.
        target: Samples `(S, *batch, *event)` or a distribution, as in `wasserstein`.
        seed: Seeds the draws of a distribution that has no quantiles.
    """
    if not is_atomic(mixture):
        raise TypeError("mixture must be an EmpiricalMixture of bare atoms")
    with seeded(seed):
        goal = as_measure("target", target, None, mixture.event_dim, 1000, sliced=True)
    atoms = mixture.atoms if mixture.event_shape else mixture.atoms.unsqueeze(-1)
    (count, size, dim), goal_size = atoms.shape[-3:], goal.points.shape[-2]
    if dim != goal.points.shape[-1]:
        raise ValueError(f"mixture has {dim} coordinates but target has {goal.points.shape[-1]}")
    if count * size + goal_size > _MAX_POINTS or (
        dim > 1 and count * size * goal_size > _MAX_PAIRS
    ):
        raise ValueError(
            f"projection is limited to {_MAX_POINTS} points, and for vectors to {_MAX_PAIRS} "
            "pairs of an atom and a draw; quantize the mixture first"
        )
    batch = broadcast_shapes(mixture.batch_shape, goal.batch_shape)
    tensors = (atoms, 3), (mixture.weights, 2), (goal.points, 2), (goal.masses, 1)
    arrays = [t.detach().double().cpu().expand(*batch, *t.shape[-k:]).numpy() for t, k in tensors]
    solved = [_solve(*(array[index] for array in arrays)) for index in np.ndindex(*batch)]
    weights, distance = (
        torch.tensor(np.array(part)).to(mixture.logits) for part in zip(*solved, strict=True)
    )
    return Projection(weights.reshape(*batch, count), distance.reshape(batch))


def _solve(
    atoms: np.ndarray, shares: np.ndarray, points: np.ndarray, masses: np.ndarray
) -> tuple[np.ndarray, float]:
    """A least-cost flow from the atoms to the points, in which the weights are unknowns too."""
    from scipy import optimize, sparse

    nodes, count = np.concatenate([atoms.reshape(-1, atoms.shape[-1]), points]), len(atoms)
    supplied = shares.size
    if nodes.shape[1] == 1:  # on a line, mass moves between neighbours
        order = nodes[:, 0].argsort()
        tails, heads = np.r_[order[:-1], order[1:]], np.r_[order[1:], order[:-1]]
    else:
        tails, heads = (grid.ravel() for grid in np.mgrid[:supplied, supplied : len(nodes)])
    lengths, edges = (
        np.linalg.norm(nodes[tails] - nodes[heads], axis=1),
        count + np.arange(len(tails)),
    )
    values = np.r_[
        shares.ravel() / shares.sum(1).repeat(shares.shape[1]),
        -np.ones(len(edges)),
        np.ones(len(edges)),
    ]
    where = (
        np.r_[np.arange(supplied), tails, heads],
        np.r_[np.arange(count).repeat(shares.shape[1]), edges, edges],
    )
    unit = lengths.mean() or 1.0  # the solver's tolerances are absolute
    result = optimize.linprog(
        np.r_[np.zeros(count), lengths / unit],
        A_eq=sparse.csc_array((values, where)),
        b_eq=np.r_[np.zeros(supplied), masses / masses.sum()] * len(nodes),
        method="highs-ipm",
    )
    if not result.success:
        raise RuntimeError(f"the projection's linear program failed: {result.message}")
    weights = result.x[:count].clip(min=0)
    return weights / weights.sum(), result.fun * unit / len(nodes)

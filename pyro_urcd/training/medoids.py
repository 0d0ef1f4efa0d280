"""`fit_medoids`: the paper's Algorithm 1."""

from typing import Any

import torch
from torch import Tensor

from ..data.arrays import narrow
from ..data.inputs import Argument, Signature
from ..data.outcomes import read_outcomes
from ..data.scaling import Standardize
from ..distributions import EmpiricalMixture
from ..nn import ConditionalMixture, FixedAtoms
from ..seeding import seeded
from ..transport.clusters import k_medoids
from ..transport.distance import between
from ..transport.line import sort
from ..transport.measures import Measure
from ..transport.quantization import quantize
from .examples import Examples, require_rows
from .law_training import freeze
from .loop import Schedule, train

_MAX_COMPONENTS = 20_000  # the classifier has an output for each


def fit_medoids(
    x: Any,
    draws: Any,
    num_components: int | None = None,
    *,
    tolerance: float | None = None,
    num_atoms: int | None = None,
    steps: int | None = None,
    progress: bool | None = None,
    seed: int | None = None,
) -> ConditionalMixture:
    """Pick centres among the inputs, and train a classifier to weight their empirical measures.

    The components cannot follow a moving mean, so `fit` is usually far more accurate.

    Args:
        x: Numeric inputs `(n,)` or `(n, d)`.
        draws: A sample for each input, `(n, S)` or `(n, S, D)`.
        num_components: The number of centres: k-medoids of the standardised inputs. Each input
            is labelled by its nearest centre.
        tolerance: In place of that, as many centres as it takes for every input's measure to be
            within this W1 of a centre's, which is then its label (the paper's condition 7).
        num_atoms: Compresses each component to this many atoms.
        steps: The classifier's gradient steps.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the fit repeatable, and leaves the global random state alone.
    """
    if (num_components is None) == (tolerance is None):
        raise ValueError("pass either num_components or tolerance")
    signature, outcomes = (
        Signature([Argument.describe("x", x)]),
        read_outcomes(None, draws)[0].double(),
    )
    if signature.num_levels:
        raise ValueError("x must hold numbers, since centres are chosen by distance")
    require_rows(x, outcomes)
    limit = min(len(outcomes), _MAX_COMPONENTS)
    if num_components is not None and not 1 <= num_components <= limit:
        raise ValueError(f"num_components must be between 1 and {limit}, got {num_components}")
    if tolerance is not None and not tolerance > 0:
        raise ValueError(f"tolerance must be positive, got {tolerance}")
    numbers = signature.read([x])[0]
    standardize, outcomes = (
        Standardize(numbers.shape[1]).to(numbers.device),
        outcomes.to(numbers.device),
    )
    standardize.calibrate(numbers)
    features = standardize(numbers).to(torch.get_default_dtype())
    with seeded(seed):
        centres, labels = (
            _cover(outcomes, tolerance) if tolerance else k_medoids(features, num_components or 1)
        )
        atoms = narrow(outcomes[centres], 1e-4 * outcomes.std())
        mixture = EmpiricalMixture(atoms.new_zeros(len(atoms)), atoms, atoms.dim() - 2)
        weights = None
        if num_atoms is not None:
            mixture = quantize(mixture, num_atoms).mixture
            weights = mixture.weights
        law = ConditionalMixture(
            signature, FixedAtoms(mixture.atoms, weights=weights), width=128
        ).to(features.device)
        law.standardize = standardize

        def loss(rows: Tensor) -> Tensor:
            return torch.nn.functional.cross_entropy(
                law.network(features[None, rows])[0], labels[rows]
            )

        # As in the paper, no rows are held out: many a centre is the only input with its label.
        checked = torch.randperm(len(labels))[:2000]
        schedule = Schedule(
            min(600 + len(labels) // 30, 4000) if steps is None else steps, 0.005, check_every=100
        )
        batches = (torch.randint(len(labels), (256,)) for _ in range(schedule.steps))
        law.history = train(law, batches, loss, lambda: loss(checked), schedule, progress)
        return freeze(law, Examples([x], outcomes))


def _cover(draws: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Add the measure furthest from all centres until none is further than `tolerance`."""
    points = draws.reshape(*draws.shape[:2], -1)
    means, is_scalar = points.mean(1), points.shape[2] == 1
    points = sort(points[..., 0]).unsqueeze(-1) if is_scalar else points
    centres: list[Tensor] = []
    gaps, labels = (torch.full_like(means[:, 0], torch.inf), torch.zeros_like(means[:, 0]).long())
    while gaps.max() > tolerance:
        if len(centres) == _MAX_COMPONENTS:
            raise ValueError(f"tolerance {tolerance} needs over {_MAX_COMPONENTS} components")
        centres.append(gaps.argmax())
        # The distance between means is a lower bound, which rules most rows out.
        rows = ((means - means[centres[-1]]).norm(dim=1) < gaps).nonzero().squeeze(1)
        own, centre = points[rows], points[centres[-1]]
        new = (
            (own - centre).abs().mean((1, 2))
            if is_scalar
            else between(Measure(own, None), Measure(centre, None))
        )
        labels[rows[new < gaps[rows]]] = len(centres) - 1
        gaps[rows] = gaps[rows].minimum(new)
    return torch.stack(centres), labels

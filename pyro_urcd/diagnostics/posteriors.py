"""Can I trust this guide? Its answers for simulated data sets, whose latents are known."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_numbers, require_finite
from ..data.scaling import Standardize, Trend
from ..inference import AmortizedGuide
from ..inference.amortized.pairs import Simulator
from ..seeding import seeded
from .report import Estimate, Report, bootstrap
from .two_samples import paired_accuracy
from .uniformity import findings, frequencies, is_uneven, rank


def check_guide(
    guide: AmortizedGuide, num_datasets: int = 1000, *, correct: bool = False, seed: int | None = 0
) -> Report:
    """`check_posteriors` on fresh simulations from the guide's model.

    Args:
        guide: What `amortize` returned. Its arguments are those of its training example.
        num_datasets: How many data sets to simulate.
        correct: Checks corrected posteriors, which is far slower, instead of the network's.
        seed: Seeds the simulations and the checks.
    """
    joint = guide.joint
    with seeded(seed), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the posterior is unreliable")
        simulator = Simulator(joint.model, joint.space, allows_others=True)
        ((free, draws),) = simulator([(joint.call, num_datasets)])
        finite = [v.reshape(len(v), -1).isfinite().all(1) for v in (free, *draws.values())]
        valid = torch.stack(finite).all(0)
        draws = {name: value[valid] for name, value in draws.items()}
        truth = joint.decode(free[valid])[0]
        data = guide.datasets.data(joint.call, draws)
        if correct:
            datasets = [
                {name: value[index] for name, value in draws.items()}
                for index in range(len(data.rows))
            ]
            results = guide.posteriors(datasets, num_samples=100)
            samples = {
                name: torch.stack([result.samples[name] for result in results], 1) for name in truth
            }
        else:
            vectors = guide.estimator(data).sample((100,)).flatten(0, 1)
            samples = joint.decode(guide.scaling.inverse(vectors)[0])[0]
        names = [
            f"{n}[{i}]" if v[0].numel() > 1 else n
            for n, v in truth.items()
            for i in range(v[0].numel())
        ]
        size = len(data.rows)
        return check_posteriors(
            torch.cat([value.reshape(size, -1).double() for value in truth.values()], 1),
            torch.cat([samples[name].reshape(100, size, -1).double() for name in truth], 2),
            torch.cat([guide.estimator.encoder.statistics(data), data.rows.flatten(1)], 1),
            names=names,
            seed=None,
        )


def check_posteriors(
    truth: Any, draws: Any, data: Any, *, names: Sequence[str] | None = None, seed: int | None = 0
) -> Report:
    """Test any method's posteriors for data sets that were simulated from the prior.

    - Simulation-based calibration: each true latent should rank evenly among its draws.
    - TARP: so should its distance from a random point, which tests joint coverage.
    - C2ST: a classifier that sees the data should not tell the truth from a draw. The first two
      are passed by a method that ignores its data; this is not.

    Args:
        truth: The latents `(n, D)` behind each data set.
        draws: Posterior draws `(S, n, D)`.
        data: The data sets `(n, ...)`, or summaries of them.
        names: Names of the D coordinates.
        seed: Seeds the checks.
    """
    truth, draws, data = (
        as_numbers(n, v).double() for n, v in (("truth", truth), ("draws", draws), ("data", data))
    )
    for name, value in (("truth", truth), ("draws", draws), ("data", data)):
        require_finite(value, name)
    if draws.shape[1:] != truth.shape or len(data) != len(truth) or len(truth) < 50:
        raise ValueError(
            "truth (n, D), draws (S, n, D) and data (n, ...) must agree, with n at least 50"
        )
    size = len(truth)
    truth, data = truth.reshape(size, -1), data.reshape(size, -1)
    draws = draws.reshape(len(draws), size, -1)
    with seeded(seed):
        ranks = rank(truth, draws)
        scale = _standardizer(truth)
        truth, draws = scale(truth), scale(draws)
        centres = truth.roll(1, 0)
        joint = rank((truth - centres).norm(dim=-1), (draws - centres).norm(dim=-1))
        accuracy = _classify(truth, draws, _standardizer(data)(data))
        problems = findings(
            ranks.unsqueeze(1), list(names or (f"coordinate {i}" for i in range(truth.shape[1])))
        )
        if is_uneven(joint, 1):
            problems.append("the joint coverage is wrong")
        error = 0.5 / (2 * size) ** 0.5
        if accuracy > 0.5 + max(3 * error, 0.02):
            problems.append(
                "a classifier tells the truth from the posterior's draws"
                + ("" if problems else ", so the posterior may ignore its data")
            )
        scores = {
            "mean rank (0.5)": bootstrap(ranks.mean(1)),
            "90% marginal coverage": bootstrap(((ranks - 0.5).abs() < 0.45).double().mean(1)),
            "90% joint coverage": bootstrap(joint < 0.9),
            "C2ST (0.5)": Estimate(accuracy, accuracy - 2 * error, accuracy + 2 * error),
        }
    return Report(
        f"Posteriors of {size} data sets",
        scores,
        tuple(problems),
        {"SBC": frequencies(ranks), "TARP": frequencies(joint)},
    )


def _standardizer(values: Tensor) -> Standardize:
    scale = Standardize(values.shape[1]).to(values.device)
    scale.calibrate(values)
    return scale


def _classify(truth: Tensor, draws: Tensor, data: Tensor) -> float:
    """The classifier also sees each point on its own posterior's scale, where faults are plain."""
    points, rest = torch.stack([truth, draws[0]], 1), draws[1:]
    own = (
        ((points - rest.mean(0).unsqueeze(1)) / rest.std(0).unsqueeze(1).clamp(min=1e-9))
        .nan_to_num()
        .clamp(-10, 10)
    )
    # Long data reach it through their first columns, and through a linear guess of the truth.
    guess = Trend(data.shape[1], truth.shape[1]).to(data).calibrate(data, truth).unsqueeze(1)
    features = torch.cat(
        [
            points,
            own,
            points - guess,
            data[:, None, : 64 if data.shape[1] <= 64 else 16].expand(-1, 2, -1),
        ],
        -1,
    )
    return paired_accuracy(features[: len(features) // 5 * 5].float(), width=32)

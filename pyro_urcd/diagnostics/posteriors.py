"""Can I trust this guide? Its answers for simulated data sets, whose latents are known."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..data.arrays import as_numbers, require_count, require_finite
from ..data.scaling import Standardize, Trend
from ..inference import AmortizedGuide
from ..inference.amortized.pairs import valid_pairs
from ..inference.amortized.queries import check_arguments
from ..inference.amortized.source import without_padding
from ..inference.simulators.prior import Prior
from ..inference.simulators.running import Batch, Simulator
from ..inference.simulators.tables import WithStoredData, read_table, refuse_unless_from_prior
from ..seeding import draw_seed, seeded
from .report import Estimate, Recovery, Report, bootstrap
from .two_samples import paired_accuracy
from .uniformity import findings, frequencies, is_uneven, rank

_USUAL_COUNT = 1000
_UNINFORMATIVE = 0.05  # contraction


def check_guide(
    guide: AmortizedGuide,
    num_datasets: int | None = None,
    *,
    simulations: Any = None,
    correct: bool = False,
    seed: int | None = 0,
) -> Report:
    """`check_posteriors` on fresh simulations from the guide's model, or on stored ones.

    Args:
        guide: What `amortize` returned. Its arguments are those of its training example.
        num_datasets: How many data sets to simulate. By default 1000, but no more than a costly
            model ran in training.
        simulations: Draws from the prior that training did not see, to use instead.
        correct: Checks corrected posteriors, which is far slower, instead of the network's.
        seed: Seeds the simulations and the checks.
    """
    joint, layout = guide.joint, guide.datasets
    with seeded(seed), torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "the posterior is unreliable")
        batches = _test_runs(guide, num_datasets, simulations)
        if (correct or not joint.space.is_static or guide.derived) and batches[1:]:
            raise ValueError(
                "with other arguments or lengths in each run, simulations can check only "
                "uncorrected draws of latents with fixed supports"
            )
        data, vectors, _, numbers = valid_pairs(joint, layout, batches)
        truth, size = joint.decode(vectors)[0], len(vectors)
        if correct:
            datasets = [
                {name: batches[0].values[name][k] for name in layout.shapes} for k in numbers
            ]
            results = guide.posteriors(datasets, num_samples=100, correct=True)
            samples = {
                name: torch.stack([result.samples[name] for result in results], 1) for name in truth
            }
        else:
            vectors = guide.estimator(data).sample((100,)).flatten(0, 1)
            samples = joint.decode(guide.scaling.inverse(vectors)[0])[0]
        if derived := [name for name in guide.derived if not correct]:
            truth |= joint.derive(truth, derived)
            samples |= joint.derive(samples, derived)
        names = [
            f"{n}[{i}]" if v[0].numel() > 1 else n
            for n, v in truth.items()
            for i in range(v[0].numel())
        ]
        features = [guide.estimator.encoder.statistics(data), data.rows.flatten(1)]
        return check_posteriors(
            torch.cat([value.reshape(size, -1).double() for value in truth.values()], 1),
            torch.cat([samples[name].reshape(100, size, -1).double() for name in truth], 2),
            torch.cat(features, 1).nan_to_num(0),
            names=names,
            seed=None,
        )


def _test_runs(guide: AmortizedGuide, count: int | None, table: Any) -> list[Batch]:
    model, targets = guide.joint.model, list(guide.joint.space.sites)
    if table is not None:
        if count is not None:
            raise ValueError("pass num_datasets or simulations, not both")
        batches = read_table(model, targets, table)
        for batch in batches:
            check_arguments(model, guide.datasets, batch.call)
        refuse_unless_from_prior(Prior(guide.joint), batches)
        return without_padding(batches, guide.datasets)[0]
    if isinstance(model.function, WithStoredData) or (count is None and model.allowance == 0):
        raise ValueError(
            "the guide was trained on a table; pass rows that it did not see as simulations="
            + ", or allow new runs with num_datasets="
            * (not isinstance(model.function, WithStoredData))
        )
    usual = min(_USUAL_COUNT, model.allowance or _USUAL_COUNT)
    calls = [(model.call, usual if count is None else require_count("num_datasets", count))]
    return Simulator(model, targets, allows_others=True)(calls, (draw_seed(), 0))


def check_posteriors(
    truth: Any, draws: Any, data: Any, *, names: Sequence[str] | None = None, seed: int | None = 0
) -> Report:
    """Test any method's posteriors for data sets that were simulated from the prior.

    - Simulation-based calibration: each true latent should rank evenly among its draws.
    - TARP: so should its distance from a random point, which tests joint coverage.
    - C2ST: a classifier that sees the data should not tell the truth from a draw. The first two
      are passed by a method that ignores its data; this is not.
    - Contraction and recovery: how much narrower than the prior the posteriors are, and how well
      their means follow the truth. Both are near 0 for a method that learns nothing.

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
        names = list(names or (f"coordinate {i}" for i in range(truth.shape[1])))
        contraction, recovery = _informativeness(truth, draws, names)
        scale = _standardizer(truth)
        truth, draws = scale(truth), scale(draws)
        centres = truth.roll(1, 0)
        joint = rank((truth - centres).norm(dim=-1), (draws - centres).norm(dim=-1))
        accuracy = _classify(truth, draws, _standardizer(data)(data))
        problems = findings(ranks.unsqueeze(1), names)
        if is_uneven(joint, 1):
            problems.append("the joint coverage is wrong")
        error = 0.5 / (2 * size) ** 0.5
        if accuracy > 0.5 + max(3 * error, 0.02):
            problems.append(
                "a classifier tells the truth from the posterior's draws"
                + ("" if problems else ", so the posterior may ignore its data")
            )
        if max(own.contraction for own in recovery.values()) < _UNINFORMATIVE:
            problems.append(
                "the posteriors are as wide as the prior, so little was learned from the data"
            )
        scores = {
            "mean rank (0.5)": bootstrap(ranks.mean(1)),
            "90% marginal coverage": bootstrap(((ranks - 0.5).abs() < 0.45).double().mean(1)),
            "90% joint coverage": bootstrap(joint < 0.9),
            "C2ST (0.5)": Estimate(accuracy, accuracy - 2 * error, accuracy + 2 * error),
            "contraction (0 to 1)": bootstrap(contraction),
        }
    return Report(
        f"Posteriors of {size} data sets",
        scores,
        tuple(problems),
        {"SBC": frequencies(ranks), "TARP": frequencies(joint)},
        recovery,
    )


def _informativeness(
    truth: Tensor, draws: Tensor, names: Sequence[str]
) -> tuple[Tensor, dict[str, Recovery]]:
    """Each data set's mean contraction, and each coordinate's figures.

    They are taken on the scale of the truth's ranks, on which heavy tails cannot swamp them.
    """
    ordered = truth.T.sort().values.contiguous()

    def ranked(values: Tensor) -> Tensor:
        columns = values.flatten(0, -2).T.contiguous()
        below, up_to = (torch.searchsorted(ordered, columns, right=own) for own in (False, True))
        levels = (below + up_to + 1) / (2 * len(truth) + 2)
        return torch.special.ndtri(levels.T.reshape(values.shape))

    true, drawn = ranked(truth), ranked(draws)
    contraction = (1 - drawn.var(0) / true.var(0)).nan_to_num(0, 0, 0)
    pairs = torch.stack([true, drawn.mean(0)]).permute(2, 0, 1)
    intervals = draws.sort(0).values[(torch.tensor([0.05, 0.5, 0.95]) * len(draws)).long()].cpu()
    return contraction.mean(1), {
        name: Recovery(
            float(contraction[:, k].mean()),
            float(pairs[k].corrcoef()[0, 1].nan_to_num(0)),
            truth[:, k].cpu(),
            *intervals[..., k],
        )
        for k, name in enumerate(names)
    }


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

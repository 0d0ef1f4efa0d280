"""Can I trust this law? Scores and calibration on rows that training did not see."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..data.outcomes import read_outcomes
from ..distributions import EmpiricalMixture
from ..distributions.scores import crps
from ..nn import ConditionalMixture
from ..seeding import seeded
from ..transport import wasserstein
from ..transport.measures import is_atomic
from .report import Report, bootstrap
from .uniformity import exceeds_chance, findings, frequencies, is_uneven, rank

_DRAWS = 200  # of the law, where a score needs them


def check_law(
    law: Callable[..., Any], *args: Any, draws: Any = None, seed: int | None = 0
) -> Report:
    """Score a law, and test whether it is too narrow, too wide, shifted or misshapen.

    Call it as `check_law(law, x, y)`, or as `check_law(law, x, draws=draws)` with a sample
    `(n, S, *event)` for each input, which adds W1.

    Args:
        law: A fitted law, or any function from inputs to a batch of distributions.
        *args: The law's arguments, then y unless `draws` is given.
        draws: Several outcomes for each input.
        seed: Seeds the bootstrap and any sampling.
    """
    if len(args) < 1 + (draws is None):
        raise TypeError("check_law takes the law's arguments, and then y or draws=")
    inputs, y = (args, None) if draws is not None else (args[:-1], args[-1])
    with seeded(seed), torch.no_grad():
        batch = law(*inputs)
        layout = law.outcomes if isinstance(law, ConditionalMixture) else None
        outcomes = read_outcomes(y, draws, layout)[0]
        if (
            outcomes.shape[:1] != batch.batch_shape
            or outcomes[0, 0].numel() != batch.event_shape.numel()
        ):
            raise ValueError(
                f"the law has shape {tuple(batch.batch_shape + batch.event_shape)}, which does "
                f"not match {len(outcomes)} outcomes of shape {tuple(outcomes.shape[2:])}"
            )
        sample = batch.sample((_DRAWS,))
        truth = outcomes.movedim(1, 0).reshape(-1, *sample.shape[1:]).to(sample.device)
        truth = truth if truth.is_floating_point() else truth.to(sample.dtype)
        labels = _labels(law, batch)
        return _check_labels(*labels, truth) if labels else _check_numbers(batch, sample, truth)


def _labels(law: Any, batch: Any) -> tuple[Tensor, Tensor] | None:
    """The classes and their probabilities, if the law is a classifier."""
    if isinstance(batch, EmpiricalMixture) and hasattr(law, "classes"):
        return batch.atoms[:, 0], batch.probs
    if isinstance(
        batch,
        torch.distributions.Categorical
        | torch.distributions.Bernoulli
        | torch.distributions.OneHotCategorical,
    ):
        values = batch.enumerate_support(expand=False)
        return values.squeeze(1), batch.log_prob(values).exp().T
    return None


def _check_labels(classes: Tensor, probs: Tensor, truth: Tensor) -> Report:
    hits = (
        (truth.unsqueeze(2) == classes).reshape(*truth.shape[:2], len(classes), -1).all(-1).double()
    )
    if not hits.sum(-1).all():
        raise ValueError(
            "y has a label that the law does not know in row "
            f"{int((hits.sum(-1) == 0).nonzero()[0, 1])}"
        )
    shares, (confidence, best) = hits.mean(0), probs.double().max(-1)
    right = shares.gather(1, best.unsqueeze(1))[:, 0]
    scores = {
        "NLL": -torch.xlogy(shares, probs).sum(-1),
        "Brier score": (hits - probs).square().sum(-1).mean(0),
        "accuracy": right,
        "confidence": confidence,
    }
    problems = []
    if side := exceeds_chance(confidence - right, 0.01, 1):
        problems.append(
            "the law is overconfident (too narrow)"
            if side > 0
            else "the law is underconfident (too wide)"
        )
    for index, gaps in enumerate((shares - probs).T):
        if side := exceeds_chance(gaps, 0.01, len(classes)):
            problems.append(
                f"the law is shifted: class {index} occurs {'more' if side > 0 else 'less'} often "
                "than it says"
            )
    bins = confidence.argsort().tensor_split(min(10, len(right)))
    curve = [
        torch.stack([values[rows].mean() for rows in bins]).cpu() for values in (confidence, right)
    ]
    return Report(
        f"Labels at {len(probs)} inputs",
        {n: bootstrap(v) for n, v in scores.items()},
        tuple(problems),
        {"reliability": (curve[0], curve[1])},
    )


def _pit(law: Any, sample: Tensor, truth: Tensor) -> Tensor:
    """`P(Y < y) + U · P(Y = y)` for each coordinate: exact where there is a cdf, else by rank."""
    if law.event_shape:
        with contextlib.suppress(AttributeError, NotImplementedError):
            parts = [
                _pit(law.marginal(i), sample[..., i], truth[..., i])
                for i in range(law.event_shape[0])
            ]
            return torch.cat(parts, -1)
    ordered, points = (
        t.reshape(*t.shape[:2], -1).movedim(0, -1).double().contiguous()
        for t in (sample, truth.to(sample.dtype) if sample.is_floating_point() else truth)
    )
    ordered = ordered.sort(-1).values
    below, up_to = (torch.searchsorted(ordered, points, right=right) for right in (False, True))
    ranks = (below + torch.rand_like(points) * (up_to - below + 1)) / (len(sample) + 1)
    ranks, is_tied = ranks.movedim(-1, 0), (up_to > below).movedim(-1, 0)
    if not law.event_shape and not law.support.is_discrete:
        with contextlib.suppress(NotImplementedError, ValueError):
            return torch.where(is_tied, ranks, law.cdf(truth).unsqueeze(-1))
    return ranks


def _joint_ranks(sample: Tensor, truth: Tensor) -> Tensor:
    """The rank of each outcome's Mahalanobis distance among those of the law's own draws."""
    fitted, others = sample.chunk(2)
    centre = fitted.mean(0)
    moments = torch.einsum("sni,snj->nij", fitted - centre, fitted - centre)
    precision = torch.linalg.inv(
        moments + (0.02 * moments.diagonal(dim1=1, dim2=2) + 1e-300).diag_embed()
    )
    own, true = (
        torch.einsum("sni,nij,snj->sn", t - centre, precision, t - centre) for t in (others, truth)
    )
    return torch.stack([rank(distance, own) for distance in true[:20]])


def _check_numbers(law: Any, sample: Tensor, truth: Tensor) -> Report:
    own, points = (t.reshape(*t.shape[:2], -1).double() for t in (sample, truth))
    scores = {}
    with contextlib.suppress(NotImplementedError):
        if not is_atomic(law):
            inside = law.support.check(truth)
            usable = torch.where(
                inside.reshape(inside.shape + (1,) * len(law.event_shape)), truth, sample[0]
            )
            scores["NLL"] = -law.log_prob(usable).masked_fill(~inside, -torch.inf).mean(0)
    # Each outcome meets as many of the law's draws as keeps the work linear.
    count = max(len(points), _DRAWS)
    gaps = own[torch.arange(count) % _DRAWS] - points[torch.arange(count) % len(points)]
    spreads = own - own.roll(1, 0)
    try:
        scores["CRPS"] = crps(law, truth).mean(0)
    except (AttributeError, NotImplementedError):
        scores["CRPS"] = gaps.abs().mean((0, 2)) - spreads.abs().mean((0, 2)) / 2
    size = own.shape[-1]
    scores["energy score"] = (
        scores["CRPS"]
        if size == 1
        else gaps.norm(dim=-1).mean(0) - spreads.norm(dim=-1).mean(0) / 2
    )
    if len(points) > 1:
        scores["W1" if size == 1 else "sliced W1"] = wasserstein(
            law, truth, num_projections=16, num_samples=500
        )
    pit = _pit(law, sample, truth).movedim(1, 0)
    scores["mean PIT (0.5)"] = pit.mean((1, 2))
    scores |= {
        f"{level:.0%} coverage": ((pit - 0.5).abs() <= level / 2).double().mean((1, 2))
        for level in (0.5, 0.9)
    }
    names = ["the law"] if size == 1 else [f"coordinate {index}" for index in range(size)]
    problems = findings(pit, names)
    if size > 1 and not problems and is_uneven(_joint_ranks(own, points).T, 1):
        problems.append("the coordinates are right one by one, but their dependence is wrong")
    return Report(
        f"The law at {len(pit)} inputs",
        {n: bootstrap(v) for n, v in scores.items()},
        tuple(problems),
        {"PIT": frequencies(pit)},
    )

"""From a density to draws that have been checked: modes, then weights, then chains."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .chains import MAX_R_HAT, Chains, starts_in
from .coupling import SMALL_MISFIT, straightened
from .evidence import bridge_log_evidence
from .gaussians import MAX_FULL, Mixture, match_scores, standard_normal
from .importance import Proposal, adapt, extend, is_trusted, weigh
from .modes import Modes, find_modes
from .optimizers import Fit, usual_rank
from .particles import Particles, pareto_smooth, resample
from .target import Budget, Searchable, Target

MIN_ESS = 1000  # for a result to be vouched for, however few draws were asked for
_PLAIN_EFFICIENCY = 0.5  # with that and a small misfit, weights need no second opinion
_CHECK_SIZES = 250, 1200  # independent draws of chains, for that opinion


@dataclass(frozen=True)
class Draws:
    """Equally weighted points, and what `Posterior` reports of them.

    Attributes:
        modes: The mode that each point belongs to, if there are several.
        diverged: For each point of a chain, whether a trajectory before it diverged.
    """

    points: Tensor
    method: str
    problems: tuple[str, ...] = ()
    ess: float | None = None
    pareto_k: float | None = None
    log_evidence: float | None = None
    r_hat: float | None = None
    divergences: int | None = None
    diverged: Tensor | None = None
    num_chains: int = 1
    modes: Tensor | None = None


def sample(target: Searchable, size: int, budget: Budget) -> Draws:
    """`size` draws, by importance weights if they can be trusted, and otherwise by chains."""
    if (modes := find_modes(target, budget)) is None:
        raise ValueError(
            "the model's density is zero or NaN wherever the search went; check that the data lie "
            "in the support of their sites, and have no NaN"
        )
    if _has_steps(target, modes.fits[0]):
        target.is_smooth = False
    if modes.is_complete and not modes.was_cut_short:
        return _from_modes(target, modes, size, budget)
    if not modes.are_sharp and not modes.was_cut_short:
        with budget.share(0.8):
            draws = _along_ridge(target, modes, size, budget)
        if not draws.problems:
            return draws
    draws = _from_modes(target, modes, size, budget, 1 if modes.is_complete else 0.03)
    problem = "the posterior has more modes than the search could count"
    problem = "the search for modes ran out of time" if modes.was_cut_short else problem
    return replace(draws, problems=(problem, *draws.problems))


def _along_ridge(target: Target, modes: Modes, size: int, budget: Budget) -> Draws:
    """Chains without jumps. If those pass among the modes, they reach unseen ones too."""
    points = torch.cat([fit.points for fit in modes.fits])
    scores = torch.cat([fit.scores for fit in modes.fits])
    overall = Mixture.of([match_scores(points, scores, usual_rank(points.shape[1]))], [0.0])
    starts = starts_in(modes.mixture, weigh(target, modes.mixture, 500))
    return _by_chains(Chains(target, overall, starts, budget, 0.5), size)


def _has_steps(target: Target, fit: Fit) -> bool:
    """Whether the density changes over short moves by more than its gradient explains."""
    moves = 0.03 * fit.gaussian.stretch(standard_normal(len(fit.points), fit.points))
    before, after = (target.with_scores(points) for points in (fit.points, fit.points + moves))
    errors = (after[0] - before[0] - ((before[1] + after[1]) * moves).sum(1) / 2).abs()
    bends = ((after[1] - before[1]) * moves).sum(1).abs()
    return bool(((errors > 0.02 + bends) & errors.isfinite()).float().mean() > 0.02)


def _from_modes(
    target: Target, modes: Modes, size: int, budget: Budget, patience: float = 1
) -> Draws:
    is_plain = max(fit.misfit for fit in modes.fits) < SMALL_MISFIT
    layers, modes = straightened(target, modes, budget)
    outer, mixture = layers[-1] if layers else target, modes.mixture
    proposal, pool = adapt(outer, modes.fits, budget)
    # Resampling adds noise. More draws make up for it where they cost next to nothing, and among
    # many coordinates, of which the worst has the larger error.
    surplus = 3 if target.width >= 50 else 1.5 if pool.points.shape[1] > MAX_FULL else 1
    pool = extend(outer, proposal, pool, surplus * max(size, MIN_ESS), budget)
    draws = by_weights(pool, size)
    if draws is None or not is_plain or pool.efficiency < _PLAIN_EFFICIENCY:
        chains = Chains(outer, mixture, starts_in(mixture, pool), budget, patience)
        is_refuted = draws is not None and _escape(chains, proposal, pool)
        if draws is not None and chains.num_independent < _CHECK_SIZES[0]:
            draws = replace(
                draws, problems=(*draws.problems, "chains could not confirm the weights")
            )
        elif draws is None or is_refuted:
            draws = _by_chains(chains, size)
    points = draws.points
    labels = mixture.log_joint(points).argmax(1) if mixture.parts[1:] else None
    for layer in reversed(layers):
        points = torch.cat([layer.to_inner(part)[0] for part in points.split(256)])
    return replace(draws, points=points, modes=labels)


def _escape(chains: Chains, proposal: Proposal, pool: Particles) -> bool:
    """Whether chains find mass where the proposal hardly goes, which no weight could show."""
    ordered = pool.log_weights.sort(descending=True).values
    level = ordered[int((ordered.softmax(0).cumsum(0) < 0.01).sum())]  # 1% of the mass is above it
    # A short look is noisy, so it may only acquit good weights of a costly target.
    is_brief = pool.efficiency > 0.4 and chains.target.width < 16
    for size in _CHECK_SIZES if is_brief else _CHECK_SIZES[1:]:
        visited = chains.warm_up(size)
        log_weights = visited.values - proposal.log_prob(visited.points)
        beyond, above = ((log_weights > own).double().mean() for own in (ordered[0], level))
        if chains.have_diverged:  # so there is a narrow part, which they may not have reached
            break
        if beyond < 0.007 and above < 0.022:
            return False
    return True


def by_weights(pool: Particles, size: int) -> Draws | None:
    """Draws resampled by Pareto-smoothed weights, or None if those cannot be trusted."""
    if not is_trusted(pool):
        return None
    weights, pareto_k = pareto_smooth(pool.log_weights)
    points = pool.points[resample(weights, size)]
    problems = _too_few(pool.ess)
    return Draws(points, "weights", problems, pool.ess, pareto_k, pool.log_evidence)


def _too_few(ess: float) -> tuple[str, ...]:
    return (f"the effective size is only {ess:.0f}",) * (ess < MIN_ESS)


def _by_chains(chains: Chains, size: int) -> Draws:
    kept = max(size, 2 * MIN_ESS)
    run = chains.sample(kept, kept / 2)
    points, values, (ess, r_hat) = run.points.flatten(0, 1), run.values.flatten(), run.checks
    problems = _too_few(ess)
    if r_hat > MAX_R_HAT:
        problems += (f"R-hat is {r_hat:.3f}, so the chains disagree",)
    if run.is_divergent:
        share = run.divergences / run.num_trajectories
        problems += (f"{share:.1%} of the trajectories diverged, so a narrow part may be missed",)
    log_evidence = None
    if not problems:
        shares = run.mixture.log_joint(points).softmax(1).mean(0)
        mixture = Mixture.of(run.mixture.parts, (shares + 1e-4).log())
        log_evidence = bridge_log_evidence(chains.target, mixture, points, values, ess)
    chosen = torch.arange(size, device=points.device) * len(points) // size
    return Draws(
        points[chosen],
        "chains",
        problems,
        ess=ess,
        log_evidence=log_evidence,
        r_hat=r_hat,
        divergences=run.divergences,
        diverged=run.diverged.flatten()[chosen],
        num_chains=math.gcd(size, run.num_groups),
    )

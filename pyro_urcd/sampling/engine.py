"""From a density to draws that have been checked: modes, then weights, then chains."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .chains import MAX_R_HAT, Chains
from .coupling import Coupled
from .evidence import bridge_log_evidence
from .gaussians import Mixture
from .importance import Proposal, adapt, extend, is_trusted
from .modes import Modes, distinct, find_modes
from .optimizers import SEARCH_SHARE, measure, refit_gaussian
from .particles import Particles, pareto_smooth, resample
from .target import Budget, Searchable, Target

MIN_ESS = 1000  # for a result to be vouched for, however few draws were asked for
_MAX_LAYERS, _LAYER_PAIRS = 3, 200
_SMALL_MISFIT = 0.1  # in nats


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
    layers, modes = _straightened(target, modes, budget)
    outer = layers[-1] if layers else target
    proposal, pool = adapt(outer, modes.fits, budget)
    draws = by_weights(outer, proposal, pool, size, budget)
    if draws is None:
        # Where the result cannot be vouched for in any case, it is not worth a long wait.
        chains = Chains(outer, modes.mixture, pool, budget, 1 if modes.is_complete else 0.05)
        draws = _by_chains(chains, size)
    problems = ["the posterior has more modes than the search could count"] * (not modes.is_complete)
    labels = modes.mixture.log_joint(draws.points).argmax(1) if modes.mixture.parts[1:] else None
    points = draws.points
    for layer in reversed(layers):
        points = torch.cat([layer.to_inner(part)[0] for part in points.split(256)])
    return replace(draws, points=points, modes=labels, problems=(*problems, *draws.problems))


def _straightened(target: Target, modes: Modes, budget: Budget) -> tuple[list[Coupled], Modes]:
    """Coupling layers, innermost first, for as long as each brings the modes' Gaussians nearer."""
    layers: list[Coupled] = []
    can_help = target.is_smooth and len(modes.fits) <= 8 and len(modes.fits[0].gaussian.loc) > 1
    while can_help and len(layers) < _MAX_LAYERS and modes.fits[0].misfit > _SMALL_MISFIT:
        if budget.is_spent(SEARCH_SHARE):
            break
        inner = layers[-1] if layers else target
        before = measure(inner, modes.fits[0].gaussian, _LAYER_PAIRS)
        layer = Coupled(inner, before)
        fits = [refit_gaussian(layer, layer.from_inner(modes.fits[0].points), 12, budget)]
        if not fits[0].elbo > before.elbo + _SMALL_MISFIT:
            break
        others = (refit_gaussian(layer, layer.from_inner(fit.points), 12, budget) for fit in modes.fits[1:])
        layers, modes = [*layers, layer], modes._replace(fits=distinct([*fits, *others]))
        if fits[0].elbo < before.elbo + 1:  # another layer would gain less than it costs
            break
    return layers, modes


def by_weights(
    target: Target, proposal: Proposal, pool: Particles, size: int, budget: Budget
) -> Draws | None:
    """Draws resampled by Pareto-smoothed weights, or None if those cannot be trusted."""
    pool = extend(target, proposal, pool, max(size, MIN_ESS), budget)
    if not is_trusted(pool):
        return None
    weights, pareto_k = pareto_smooth(pool.log_weights)
    points = pool.points[resample(weights, size)]
    problems = _too_few(pool.ess)
    return Draws(points, "weights", problems, pool.ess, pareto_k, pool.log_evidence)


def _too_few(ess: float) -> tuple[str, ...]:
    return (f"the effective size reached only {ess:.0f} in the time allowed",) * (ess < MIN_ESS)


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

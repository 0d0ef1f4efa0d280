"""Many chains that tune one another, and then run until their draws are enough."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .convergence import Convergence, convergence
from .gaussians import MAX_FULL, Mixture, match_moments, match_scores
from .hmc import Kernel, State, Transition
from .particles import Particles, resample, temper
from .target import Budget, Target

MAX_R_HAT = 1.01
MAX_DIVERGENT = 0.002  # as a share of the trajectories
_MAX_LEAPFROGS = 256  # in one trajectory
_MAX_GRADIENTS = 60_000  # for each chain, in all
_WINDOW_ELEMENTS = 2**22
_WARM_UP_SHARE = 0.8  # of the time
_WARM_UP_SIZE = 600  # roughly the effective size from which the metric is learned
_MIN_REJECTION, _ROUGH_REJECTION = 0.01, 0.5


class Run(NamedTuple):
    """Draws `(chains, steps, D)`, their log-densities, and the mixture that preconditioned them.

    Attributes:
        num_groups: Consecutive chains form this many groups, each with one start.
        divergences: How many of the `num_trajectories` diverged.
        diverged: For each draw, whether one did since the draw before.
    """

    points: Tensor
    values: Tensor
    diverged: Tensor
    mixture: Mixture
    num_groups: int
    checks: Convergence
    divergences: int
    num_trajectories: int

    @property
    def is_divergent(self) -> bool:
        return self.divergences > MAX_DIVERGENT * self.num_trajectories


class Chains:
    """Chains in groups, each from one of the `starts`. The mixture is their first preconditioner.

    Args:
        patience: The share of the usual limit on gradients that they may use.
    """

    def __init__(
        self, target: Target, mixture: Mixture, starts: Tensor, budget: Budget, patience: float = 1
    ) -> None:
        self.target, self.budget, self.num_groups = target, budget, len(starts)
        count = max(self.num_groups, min(2 ** round(math.log2(2 * target.width)), 128))
        # Flatter weights let chains try a mode whose mass was underrated.
        self.kernel = Kernel(target, Mixture.of(mixture.parts, mixture.log_weights / 2))
        points = starts.repeat_interleave(count // self.num_groups, 0)
        self.state = State(points, *target.with_scores(points))
        self.step_size = points.shape[1] ** -0.25
        self.duration = math.pi / 2  # in which a standard normal forgets its start
        self.rejection = 0.2 if target.is_smooth else _ROUGH_REJECTION
        self.have_diverged = False
        self.num_independent = 0.0  # roughly, among the draws of the warm-up
        self._window, self._most_leapfrogs = max(6, 256 // count), 8
        self.num_gradients, self.max_gradients = 0, patience * _MAX_GRADIENTS

    def _is_spent(self, share: float = 1.0) -> bool:
        return self.num_gradients > share * self.max_gradients or self.budget.is_spent(share)

    def _step(self, most: int = _MAX_LEAPFROGS) -> Transition:
        wanted = self.duration / self.step_size * (0.7 + 0.6 * float(torch.rand(())))
        num_steps = min(max(round(wanted), 1), most if self.target.is_smooth else 1)
        self.state, transition = self.kernel(self.state, self.step_size, num_steps)
        self.num_gradients += num_steps + 1
        return transition

    def _tune(self, length: int, most: int) -> tuple[list[State], list[Transition]]:
        """Steps during which the step size follows the chains' mean acceptance."""
        states, transitions = [], []
        for index in range(length):
            transitions.append(self._step(most))
            states.append(self.state)
            chances = transitions[-1].acceptance  # a shorter step would not avoid a wall
            chances = chances if self.target.is_smooth else chances.nan_to_num(0)
            rejection = 1 - float(chances.nanmean().nan_to_num(0))
            # Rejections grow as the square of the step.
            change = math.log((self.rejection + 0.02) / (rejection + 0.02)) / 2
            change = -1.2 if rejection > 0.9 else min(change, 0.5)
            gain = 1 if rejection > 0.9 else min(1, 2.5 / (index + 1)) ** 0.75
            self.step_size = min(max(self.step_size * math.exp(gain * change), 1e-12), 2.0)
            if self._is_spent(_WARM_UP_SHARE):
                break
        return states, transitions

    def warm_up(self, size: float) -> State:
        """Adapt in growing windows, until the draws are worth about `size` independent ones.

        Returns the later states of these windows, end to end.
        """
        visited = [self.state]
        while self.num_independent < size and not self._is_spent(_WARM_UP_SHARE):
            self.budget.show("Warming up", self.num_independent / size)
            states, transitions = self._tune(self._window, self._most_leapfrogs)
            later = slice(len(states) // 3, None)
            record = Transition(*map(torch.cat, zip(*transitions[later], strict=True)))
            visited = [visited[-1], State(*map(torch.cat, zip(*states[later], strict=True)))]
            self._refit(visited[-1], record.labels)
            if self._most_leapfrogs > 8:  # the first window only finds a step size
                self._learn_from(record, len(states))
            longest = min(max(_WINDOW_ELEMENTS // self.state.points.numel(), 12), 200)
            self._window = min(self._window * 3 // 2, longest)
            self._most_leapfrogs = min(2 * self._most_leapfrogs, _MAX_LEAPFROGS)
        return State(*map(torch.cat, zip(*visited, strict=True)))

    def _learn_from(self, record: Transition, num_steps: int) -> None:
        correlation = _slowest_correlation(record)
        acceptance = float(record.acceptance.nan_to_num(0).mean())
        # Many chains count as 64, so that each still has time to forget its start.
        self.num_independent += (
            min(len(self.state.points), 64) * num_steps * (1 - correlation) * acceptance
        )
        if record.diverged.float().mean() > 2 * MAX_DIVERGENT:
            self.rejection, self.have_diverged = max(self.rejection / 2, _MIN_REJECTION), True
        if record.acceptance.isnan().float().mean() > 0.3:  # the mass lies against a wall
            self.target.is_smooth, self.rejection = False, _ROUGH_REJECTION
        # The slowest direction turns by acos(correlation) in one trajectory.
        is_capped = self.duration > self._most_leapfrogs * self.step_size
        if not is_capped and not 0.1 < correlation < 0.35:
            growth = min(math.acos(0.2) / math.acos(min(max(correlation, -1), 0.99)), 2)
            self.duration = max(self.duration * growth, math.pi / 2)

    def _refit(self, kept: State, labels: Tensor) -> None:
        size, mixture = kept.points.shape[1], self.kernel.mixture
        is_slow = self.duration > 16 * self.step_size
        parts = list(mixture.parts)
        for label in range(len(parts)):
            points, scores = kept.points[labels == label], kept.scores[labels == label]
            count = len(points[:, 0].unique())
            is_full = size <= MAX_FULL or (3 * size <= count and (is_slow or size <= 3 * MAX_FULL))
            if count < (size + 30 if is_full else 64):
                continue
            if self.target.is_smooth:
                parts[label] = match_scores(
                    points, scores, size if is_full else min(count // 8, 48)
                )
            else:
                parts[label] = match_moments(points, size if is_full and count > 20 * size else 1)
        self.kernel = Kernel(self.target, mixture._replace(parts=parts))

    def sample(self, size: int, wanted: float) -> Run:
        """At least `size` draws, thinned until their effective size is as `wanted`."""
        self.warm_up(_WARM_UP_SIZE)
        while True:
            self._tune(6, _MAX_LEAPFROGS)
            if not self._must_retune(run := self._run(size, wanted)):
                return run
            self.rejection = max(self.rejection / 3, _MIN_REJECTION)
            self.step_size *= 0.6

    def _must_retune(self, run: Run) -> bool:
        can_shorten = self.rejection > _MIN_REJECTION and not self._is_spent(_WARM_UP_SHARE)
        return run.is_divergent and can_shorten

    def _run(self, size: int, wanted: float) -> Run:
        """Go on in stretches, until the draws are enough or are seen never to be."""
        draws = _Thinned(max(math.ceil(size / len(self.state.points)), 16))
        goal, first = draws.length, self.num_gradients
        while True:
            while draws.num_steps < goal and not (draws.num_steps >= 4 and self._is_spent()):
                diverged = self._step(1 if self._is_spent() else _MAX_LEAPFROGS).diverged
                draws.add(self.state, diverged)
                self.budget.show("Sampling", draws.num_steps / goal)
            run = draws.as_run(self.kernel.mixture, self.num_groups)
            ess, r_hat = run.checks
            reached = min(ess / wanted, (MAX_R_HAT - 1) / (r_hat - 1 + 1e-9))
            spent = (self.num_gradients - first) / self.max_gradients
            is_hopeless = spent > 0.05 and reached < spent / 3
            if reached >= 1 or is_hopeless or self._must_retune(run) or self._is_spent():
                return run
            goal = math.ceil(draws.num_steps * min(max(1.05 / (reached + 1e-9), 1.2), 2))


class _Thinned:
    """Evenly spaced states of a run of any length, in the memory of four times `length`."""

    def __init__(self, length: int) -> None:
        self.length, self.num_steps, self.stride = length, 0, 1
        self.divergences = torch.zeros((), dtype=torch.long)  # so far, in each chain
        self.kept: list[tuple[Tensor, Tensor, Tensor]] = []

    def add(self, state: State, diverged: Tensor) -> None:
        self.num_steps += 1
        self.divergences = self.divergences + diverged
        if self.num_steps % self.stride == 0:
            self.kept.append((state.points, state.values, self.divergences))
        if len(self.kept) == 4 * self.length:
            self.kept, self.stride = self.kept[1::2], 2 * self.stride

    def as_run(self, mixture: Mixture, num_groups: int) -> Run:
        chosen = torch.linspace(0, len(self.kept) - 1, min(self.length, len(self.kept))).round()
        fields = zip(*(self.kept[int(index)] for index in chosen), strict=True)
        points, values, counts = (torch.stack(field, 1) for field in fields)
        flags = counts.diff(prepend=torch.zeros_like(counts[:, :1])) > 0
        totals = int(self.divergences.sum()), self.num_steps * len(points)
        checks = convergence(points, num_groups)
        return Run(points, values, flags, mixture, num_groups, checks, *totals)


def starts_in(modes: Mixture, pool: Particles) -> Tensor:
    """At least eight points of high weight, taken from the modes in turn."""
    count = max(8, 2 ** math.ceil(math.log2(len(modes.parts))))
    pool = Particles(pool.points[:2000], pool.log_weights[:2000])
    labels = modes.log_joint(pool.points).argmax(1)
    possible = pool.log_weights > -math.inf
    choices = []
    for label, part in enumerate(modes.parts):
        own = possible & (labels == label)
        if own.any():
            weights = temper(pool.log_weights[own], count).softmax(0)
            choices.append(pool.points[own][resample(weights, count)])
        else:
            choices.append(part.loc.expand(count, -1))
    return torch.stack([choices[index % len(choices)][index] for index in range(count)])


def _slowest_correlation(record: Transition) -> float:
    """The largest correlation of a coordinate between the two ends of a trajectory."""
    weights = record.acceptance.nan_to_num(0) + 1e-100
    weights /= weights.sum()
    ends = record.ends.where(weights[:, None] > 1e-50, record.origins)
    first, last = record.origins - weights @ record.origins, ends - weights @ ends
    products = weights @ (first * last) / (weights @ first**2 * (weights @ last**2)).sqrt()
    noise = (2 * math.log(len(products)) * float(weights.square().sum())) ** 0.5
    highest = float(products.nan_to_num(1).max())
    return highest - min(noise, 1) * (1 - highest**2)  # the largest of many is partly luck

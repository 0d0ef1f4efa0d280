"""One step of many Markov chains at once, preconditioned by a mixture."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .gaussians import Gaussian, Mixture, standard_normal
from .target import Target

_DIVERGENCE = 1000.0  # the error of the energy at which a trajectory has diverged, as in Stan


class State(NamedTuple):
    """The chains' points `(K, D)`, with their log-densities and gradients."""

    points: Tensor
    values: Tensor
    scores: Tensor

    def moved(self, proposal: "State", log_ratio: Tensor) -> "State":
        """The Metropolis step."""
        taken = torch.rand_like(log_ratio).log() < log_ratio
        return State(
            torch.where(taken[:, None], proposal.points, self.points),
            torch.where(taken, proposal.values, self.values),
            torch.where(taken[:, None], proposal.scores, self.scores),
        )


class Transition(NamedTuple):
    """What became of a trajectory in each chain.

    Attributes:
        labels: The component that preconditioned it.
        acceptance: Its chance to be accepted; NaN if it ended where the density is zero.
        origins: Its start, in that component's whitened coordinates.
        ends: Its end, whether or not it was accepted.
    """

    labels: Tensor
    acceptance: Tensor
    diverged: Tensor
    origins: Tensor
    ends: Tensor


class Kernel:
    """Hamiltonian Monte Carlo, in the coordinates of a component that is drawn given the point.

    With several components, a chain first tries to jump to the same whitened point of another.
    That carries mass between modes at any distance (Wang, Jones and Meng, "Warp bridge sampling",
    2022).
    """

    def __init__(self, target: Target, mixture: Mixture) -> None:
        self.target, self.mixture, self.stacked = target, mixture, mixture.stacked()
        self.is_single = len(mixture.parts) == 1

    def __call__(self, state: State, step_size: float, num_steps: int) -> tuple[State, Transition]:
        state = state if self.is_single else self._jump(state)
        state = state if self.target.is_smooth else self._hop(state)
        labels = self._labels(state.points)
        frame, count = self._frames(labels), len(labels)
        # Each chain has a step of its own, and now and then a short one that gets out of a neck.
        draws = torch.rand(count, 2).to(state.points)
        steps = step_size * (0.7 + 0.6 * draws[:, :1]) * (1 - 0.75 * (draws[:, 1:] < 0.05))
        first = standard_normal(count, state.points)
        points, values, scores = state
        momenta = first.addcmul(steps, frame.pull_back(scores), value=0.5)
        for left in reversed(range(num_steps)):
            points = points.addcmul(steps, frame.stretch(momenta))
            values, scores = self.target.with_scores(points)
            momenta = momenta.addcmul(steps, frame.pull_back(scores), value=1 if left else 0.5)
        heating = (momenta.square().sum(1) - first.square().sum(1)) / 2
        log_ratio = (values - state.values - heating).nan_to_num(-math.inf)
        is_outside = (values == -math.inf) & (heating < _DIVERGENCE)
        transition = Transition(
            labels,
            log_ratio.clamp(max=0).exp().masked_fill(is_outside, math.nan),
            (log_ratio < -_DIVERGENCE) & ~is_outside,
            frame.whiten(state.points),
            frame.whiten(points),
        )
        if not self.is_single:
            before, after = (self.mixture.log_joint(x).log_softmax(1) for x in (state[0], points))
            log_ratio = log_ratio + (after - before).gather(1, labels[:, None])[:, 0]
        return state.moved(State(points, values, scores), log_ratio), transition

    def _labels(self, points: Tensor) -> Tensor:
        if self.is_single:
            return points.new_zeros(len(points), dtype=torch.long)
        return torch.multinomial(self.mixture.log_joint(points).softmax(1), 1)[:, 0]

    def _frames(self, labels: Tensor) -> Gaussian:
        if self.is_single:
            return self.mixture.parts[0]
        return Gaussian(*(field[labels] for field in self.stacked))

    def _hop(self, state: State) -> State:
        """A random-walk step of one coordinate, short or long, which needs no gradient."""
        count, size = state.points.shape
        axes = torch.randint(size, (count, 1), device=state.points.device)
        lengths = (
            0.3 * 100 ** torch.rand(count, 1).to(state.points) * self.stacked.scale.amax(0)[axes]
        )
        points = state.points.scatter_add(1, axes, lengths * torch.randn_like(lengths))
        proposal = State(points, *self.target.with_scores(points))
        return state.moved(proposal, proposal.values - state.values)

    def _jump(self, state: State) -> State:
        whitened = self._frames(self._labels(state.points)).whiten(state.points)
        chances = self.mixture.log_weights.exp()
        other = self._frames(torch.multinomial(chances, len(whitened), replacement=True))
        points = other.loc + other.stretch(whitened)
        proposal = State(points, *self.target.with_scores(points))
        before, after = (
            own.values - self.mixture.log_joint(own.points).logsumexp(1)
            for own in (state, proposal)
        )
        return state.moved(proposal, after - before)

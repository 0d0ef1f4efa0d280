"""`ModelTarget`: a `LogJoint` as the samplers need it, in float64 and with fast gradients."""

import functools
import math

import torch
from torch import Tensor

from ..execution import gradients
from ..execution.replay import Replay
from ..execution.vmap import Values
from .centring import RescaledSpace
from .joint import LogJoint

_PRIMES = 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43
_NUM_PROBES = 4
_STEP_COST = 2000  # an operation's fixed cost, in elements
_SAMPLER_STEPS = 80  # the operations that a sampler adds to each gradient


class RandomDensity(ValueError):
    """A model gives two densities at one point."""


class ModelTarget:
    """See `sampling.target.Target`. It evaluates the model plainly until it is `prepared`.

    Args:
        joint: A density in double precision.
        guesses: Stacked latents that are likely to be typical, as starts.
        tempering: A power to which the density is raised.
    """

    def __init__(
        self, joint: LogJoint, guesses: Values | None = None, tempering: float = 1.0
    ) -> None:
        self.joint, self.guesses, self.tempering = joint, guesses, tempering
        laws = joint.model.laws
        self.is_smooth = not any(laws[name].support.is_discrete for name in joint.space.sites)
        self._replays: tuple[Replay, ...] = ()
        self._evaluate: gradients.Evaluation = self._by_autograd
        self.width = 1

    def _plain(self, points: Tensor) -> Tensor:
        values = self.joint(points)
        return values if self.tempering == 1 else self.tempering * values

    def prepared(self) -> "ModelTarget":
        """Check the density, and choose how to differentiate it."""
        points = self._possible_points()
        if not len(points):
            return self
        runner, probes = self.joint.runner, _cycled(points, _NUM_PROBES)
        self._replays = self._compiled(points, probes)
        if self._replays:
            self._evaluate = replay = self._replays[1]
            fixed = (replay.num_steps + _SAMPLER_STEPS) * _STEP_COST
            self.width = max(fixed // (replay.num_elements + 10 * points.shape[1]), 1)
        elif not torch.allclose(self(probes), self(probes), rtol=1e-10):
            raise RandomDensity(
                "the model gives two densities at one point, so it has randomness outside its "
                "sites, such as dropout or a subsample= of its own; remove it, or make it a site"
            )
        elif runner.vectorized:
            self.width = max(runner.chunk_size // 100, 1)
        if self.is_smooth and not gradients.is_differentiable(self, self._evaluate, probes):
            self._evaluate = functools.partial(gradients.by_differences, self)
            self.width = max(self.width // points.shape[1], 1)
        return self

    def _compiled(self, points: Tensor, probes: Tensor) -> tuple[Replay, ...]:
        """A tape holds all tensors of a run at once, so a very large model gets none."""
        runner, space = self.joint.runner, self.joint.space
        sizes = {*runner.sizes, *space.sizes}.union(*space.shapes.values()) - {0}
        counts = [prime for prime in _PRIMES if all(size % prime for size in sizes)]
        counts = [count for count in counts if count <= runner.chunk_size and runner.vectorized]
        # A second count is for sizes that only the inside of an operation has.
        for count in counts[:2]:
            if replays := gradients.compiled(self._plain, _cycled(points.flip(0), count), probes):
                return replays
        return ()

    def _by_autograd(self, points: Tensor) -> tuple[Tensor, Tensor]:
        parts = points.split(self.joint.runner.chunk_size)  # or autograd would hold all chunks
        values, scores = zip(
            *(gradients.by_autograd(self._plain, part) for part in parts), strict=True
        )
        return torch.cat(values), torch.cat(scores)

    def _possible_points(self) -> Tensor:
        """A few starts with a density, the most probable first."""
        for count in (8, 64, 512):
            points = self.starts(count)
            values, order = self(points).sort(descending=True)
            if values[0] > -math.inf:
                break
        return points[order[values > -math.inf][:8]]

    def __call__(self, points: Tensor) -> Tensor:
        if self._replays:
            try:
                return self._replays[0](points)[0].nan_to_num(-math.inf, -math.inf, -math.inf)
            except RuntimeError:  # the plain way tells an impossible point from a bug
                pass
        return self._plain(points)

    def with_scores(self, points: Tensor) -> tuple[Tensor, Tensor]:
        try:
            values, scores = self._evaluate(points)
        except RuntimeError:
            plain = (
                self._by_autograd
                if self._replays
                else functools.partial(gradients.by_differences, self)
            )
            values, scores = plain(points)
        values = values.nan_to_num(-math.inf, -math.inf, -math.inf)
        return values, scores.nan_to_num(0, 0, 0) * (values > -math.inf).unsqueeze(1)

    def starts(self, count: int) -> Tensor:
        """The guesses, draws of the prior, and mirrored points of a box around the origin."""
        joint = self.joint
        device = next(iter(joint.space.example.values())).device
        box = 4 * torch.rand(count, joint.space.size, dtype=torch.float64, device=device) - 2
        box[1::2] = -box[:-1:2]
        chosen = torch.cat([joint.draw_prior(box[count // 4 :]), box[: count // 4]])
        if self.guesses:
            rows = torch.randperm(len(next(iter(self.guesses.values()))))[: count // 2]
            guessed = {name: own[rows] for name, own in self.guesses.items()}
            chosen[: len(rows)] = joint.encode(joint.decode(box[: len(rows)])[0] | guessed)
        return torch.where(
            chosen.isfinite().all(1, keepdim=True), chosen, box.roll(-(count // 4), 0)
        )

    def reparameterize(self, points: Tensor, scores: Tensor) -> Tensor | None:
        space = self.joint.space
        if not isinstance(space, RescaledSpace) or not space.factors:
            return None
        latents = space.learn(self.joint, points, scores)
        for replay in self._replays:
            replay.refresh()
        return self.joint.encode(latents)


def _cycled(points: Tensor, count: int) -> Tensor:
    return points[torch.arange(count) % len(points)]

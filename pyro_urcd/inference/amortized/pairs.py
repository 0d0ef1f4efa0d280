"""Simulated training pairs for an amortized guide."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...data.arrays import as_numbers
from ...execution.runner import Job, Resources, Runner
from ...execution.vmap import Values
from ...model import BoundModel, LatentSpace, LogJoint
from ...model.call import Call
from ...model.handler import fitted_to
from ...seeding import draw_seed
from .datasets import DataLayout
from .encoders import Data
from .scaling import LatentScaling

_DRAWS_PER_CALL = 32  # simulations that share one draw of the arguments
_LEAST_VALID = 50


class Simulator:
    """Draws latent vectors and data from the prior. A run that fails numerically gives NaN.

    Args:
        allows_others: Whether runs may draw latents that the structure lacks, as noise.
    """

    def __init__(self, model: BoundModel, space: LatentSpace, allows_others: bool) -> None:
        self.model, self.space = model, space
        self.observed = model.structure.names("observed")
        self.run = functools.partial(_simulate, model, space, self.observed, allows_others)
        with self.model.running():
            code = [model.function, model.call.values]
            run = functools.partial(self.run, model.call)
            self.runner = Runner(run, {}, code, "nan", model.vectorize)

    def __call__(
        self, calls: Sequence[tuple[Call, int]], resources: Resources = Resources()
    ) -> list[tuple[Tensor, Values]]:
        """So many latent vectors at each call, and the observed sites' values."""
        seed, is_keyed = draw_seed(), resources.folder or not self.runner.vectorized
        jobs = [
            Job(functools.partial(self.run, call), size, key=(0, seed, k) if is_keyed else ())
            for k, (call, size) in enumerate(calls)
        ]
        jobs = [job._replace(arguments=c.values) for job, (c, _) in zip(jobs, calls, strict=True)]
        with self.model.running():
            results = self.runner.map(jobs, resources)
        names = [*self.space.sites, *self.observed]
        if missing := [name for name in names if not all(name in draws for draws in results)]:
            raise ValueError(f"the sites {missing} change their shape between runs")
        return [(self.space.join(draws), {n: draws[n] for n in self.observed}) for draws in results]


def _simulate(
    model: BoundModel,
    space: LatentSpace,
    observed: list[str],
    allows_others: bool,
    call: Call,
    _: Values,
) -> Values:
    structure, wanted = model.structure, [*space.sites, *observed]
    run = model.run({}, call, kept=structure.names("fixed", "deterministic"), recorded=wanted)
    unseen = [name for name in run.drawn if name not in structure.sites and not allows_others]
    if odd := unseen + [name for name in wanted if name not in run.values]:
        raise ValueError(
            f"the sites {odd} appear in only some runs. Sample them in every run, even where they "
            "are not used; or name the latents that every run has in sites="
        )
    if unseen := [name for name in run.factors if name not in structure.sites]:
        raise ValueError(f"the factors {unseen} weight some runs, which simulating would ignore")
    encoded = {n: space.encode_site(n, run.values[n], run.laws[n]) for n in space.sites}
    return encoded | {name: run.values[name] for name in observed}


class Pairs(NamedTuple):
    """Data sets, and the latent vectors that produced them."""

    data: Data
    vectors: Tensor

    def take(self, index: Tensor | slice) -> "Pairs":
        return Pairs(self.data.take(index), self.vectors[index])


class PairSource:
    """Runs the model, drops the runs that failed, and lays out the rest.

    Leaving out failed runs changes no posterior of valid data.

    Attributes:
        scaling: The latents' scales, which come from the first simulations.
    """

    def __init__(
        self,
        joint: LogJoint,
        simulator: Simulator,
        datasets: DataLayout,
        draw_call: Callable[[], Call] | None,
        resources: Resources,
    ) -> None:
        self.joint, self.simulator, self.datasets = joint, simulator, datasets
        self.draw_call, self.resources = draw_call, resources
        self.scaling = LatentScaling(joint.space.size)
        self.num_runs = self.num_failed = 0

    def simulate(self, size: int) -> Pairs:
        calls = [(self.joint.call, size)]
        if self.draw_call is not None:
            step = min(_DRAWS_PER_CALL, max(size // 1000, 1))
            calls = [(self.draw_call(), min(step, size - start)) for start in range(0, size, step)]
        free, draws = zip(*self.simulator(calls, self.resources), strict=True)
        parts = [self.datasets.data(call, own) for (call, _), own in zip(calls, draws, strict=True)]
        return self._valid(Data(*map(torch.cat, zip(*parts, strict=True))), torch.cat(free))

    def read(self, simulations: Mapping[str, Any]) -> Pairs:
        """The user's own draws from the prior."""
        model, space, draws = self.joint.model, self.joint.space, {}
        for name in [*space.sites, *self.datasets.shapes]:
            if name not in simulations:
                raise ValueError(
                    f"simulations lacks the site {name!r}; use sites= to infer only some"
                )
            title, like = f"simulations[{name!r}]", model.example[name]
            ordered = model.structure.ordered(model.structure.sites[name].holder, simulations[name])
            given = as_numbers(title, ordered).detach()
            if not given.dim() or (value := fitted_to(given, (len(given), *like.shape))) is None:
                raise ValueError(
                    f"{title} must have shape (n, *{tuple(like.shape)}), got {tuple(given.shape)}"
                )
            draws[name] = value.to(like.device, like.dtype if like.is_floating_point() else None)
            is_checked = name in space.sites and space.is_static
            if is_checked and not model.laws[name].support.check(draws[name]).all():
                raise ValueError(f"{title} has values outside the site's support")
        if len(sizes := {len(value) for value in draws.values()}) > 1:
            raise ValueError(
                f"simulations must have as many draws of each site, got {sorted(sizes)}"
            )
        return self._valid(self.datasets.data(model.call, draws), self.joint.encode(draws))

    def _valid(self, data: Data, free: Tensor) -> Pairs:
        valid = data.rows.flatten(1).abs().amax(1) < torch.finfo(torch.float32).max ** 0.45
        valid &= free.isfinite().all(1)
        if not self.num_runs:
            if valid.sum() < _LEAST_VALID:
                raise ValueError(
                    f"only {int(valid.sum())} of {len(valid)} simulations gave finite data, and at "
                    f"least {_LEAST_VALID} are needed; narrow the prior to where the model does "
                    "not overflow"
                )
            self.scaling.calibrate(free[valid])
        self.num_runs += len(valid)
        self.num_failed += int((~valid).sum())
        pairs = Pairs(data.take(valid), self.scaling(free[valid]))
        return pairs.take(torch.randperm(len(pairs.vectors), device=valid.device))

    def batches(self, pool: Pairs, size: int, fresh: bool) -> Iterator[Pairs]:
        """Shuffled epochs of the pool, which is simulated anew for each if `fresh`."""
        count, passes = len(pool.vectors), 1 if self.draw_call is None else 4
        while True:
            for _ in range(passes):
                order = torch.randperm(len(pool.vectors), device=pool.vectors.device)
                for rows in order.tensor_split(max(len(order) // size, 1)):
                    data = self.datasets.with_smaller_sets(pool.data.take(rows))
                    yield Pairs(data, pool.vectors[rows])
            pool = self.simulate(count) if fresh else pool

"""Simulated training pairs for an amortized guide."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..nn.arrays import as_numbers
from ..simulation.call import Call
from ..simulation.runner import Resources, Values
from .coding import Layout
from .datasets import DataLayout
from .encoders import Data
from .problem import Problem

_DRAWS_PER_CALL = 32  # simulations that share one draw of the arguments


class Pairs(NamedTuple):
    """Data sets, and the latent vectors that produced them."""

    data: Data
    vectors: Tensor

    def take(self, index: Tensor | slice) -> "Pairs":
        return Pairs(self.data.take(index), self.vectors[index])


class Source:
    """Runs the model, drops the runs that failed, and lays out the rest.

    Leaving out failed runs changes no posterior of valid data.

    Attributes:
        layout: The latents' layout, whose scales come from the first simulations.
    """

    def __init__(
        self,
        problem: Problem,
        datasets: DataLayout,
        draw_call: Callable[[], Call] | None,
        resources: Resources,
    ) -> None:
        self.problem, self.datasets, self.draw_call = problem, datasets, draw_call
        self.layout: Layout = None  # type: ignore[assignment]
        self.resources, self.num_runs, self.num_failed = resources, 0, 0

    def simulate(self, size: int) -> Pairs:
        calls = [(self.problem.call, size)]
        if self.draw_call is not None:
            step = min(_DRAWS_PER_CALL, max(size // 1000, 1))
            calls = [(self.draw_call(), min(step, size - start)) for start in range(0, size, step)]
        results = self.problem.simulate(calls, self.resources)
        return self._pairs([(call, draws) for (call, _), draws in zip(calls, results, strict=True)])

    def read(self, simulations: Mapping[str, Any]) -> Pairs:
        """The user's own draws from the prior."""
        problem, draws = self.problem, {}
        for name in problem.latents + problem.observed:
            if name not in simulations:
                raise ValueError(
                    f"simulations lacks the site {name!r}; use sites= to infer only some"
                )
            like, value = (
                problem.sites[name].value,
                as_numbers(f"simulations[{name!r}]", simulations[name]),
            )
            if not value.dim() or [n for n in value.shape[1:] if n != 1] != [
                n for n in like.shape if n != 1
            ]:
                raise ValueError(
                    f"simulations[{name!r}] must have shape (n, *{tuple(like.shape)}), got "
                    f"{tuple(value.shape)}"
                )
            draws[name] = (
                value.detach()
                .reshape(-1, *like.shape)
                .to(like.device, like.dtype if like.is_floating_point() else None)
            )
            if (
                name in problem.latents
                and problem.is_static
                and not problem.sites[name].fn.support.check(draws[name]).all()
            ):
                raise ValueError(f"simulations[{name!r}] has values outside the site's support")
        if len(sizes := {len(value) for value in draws.values()}) > 1:
            raise ValueError(
                f"simulations must have as many draws of each site, got {sorted(sizes)}"
            )
        return self._pairs([(problem.call, draws | problem.encode(draws))])

    def _pairs(self, runs: list[tuple[Call, Values]]) -> Pairs:
        data = Data(*map(torch.cat, zip(*(self.datasets.data(*run) for run in runs), strict=True)))
        latents = {
            name: torch.cat([draws[name] for _, draws in runs]) for name in self.problem.latents
        }
        valid = data.rows.flatten(1).abs().amax(1) < torch.finfo(torch.float32).max ** 0.45
        for value in latents.values():
            valid &= value.reshape(len(value), -1).isfinite().all(1)
        self.num_runs, self.num_failed = (
            self.num_runs + len(valid),
            self.num_failed + int((~valid).sum()),
        )
        latents = {name: value[valid] for name, value in latents.items()}
        if self.layout is None:
            if valid.sum() < 50:
                raise ValueError(
                    f"only {int(valid.sum())} of {len(valid)} simulations gave finite data, and "
                    "at least 50 are needed; narrow the prior to where the model does not "
                    "overflow"
                )
            self.layout = Layout({name: value.shape[1:] for name, value in latents.items()})
            self.layout.calibrate(latents)
        pairs = Pairs(data.take(valid), self.layout.join(latents))
        return pairs.take(torch.randperm(len(pairs.vectors), device=valid.device))

    def batches(self, pool: Pairs, size: int, fresh: bool) -> Iterator[Pairs]:
        """Shuffled epochs of the pool, which is simulated anew for each if `fresh`."""
        count, passes = len(pool.vectors), 1 if self.draw_call is None else 4
        while True:
            for _ in range(passes):
                order = torch.randperm(len(pool.vectors), device=pool.vectors.device)
                for rows in order.tensor_split(max(len(order) // size, 1)):
                    yield Pairs(
                        self.datasets.with_smaller_sets(pool.data.take(rows)), pool.vectors[rows]
                    )
            pool = self.simulate(count) if fresh else pool

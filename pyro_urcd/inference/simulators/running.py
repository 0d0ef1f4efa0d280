"""Runs of a model that give its parameters and data."""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from ...execution.runner import Job, Resources, Runner
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call


class Batch(NamedTuple):
    """Stacked runs at one call's arguments. The data of a run that failed are NaN."""

    call: Call
    values: Values

    @property
    def size(self) -> int:
        return len(next(iter(self.values.values())))


def joined(batches: Sequence[Batch], names: Collection[str] | None = None) -> Values:
    """The runs end to end: all their sites, or these."""
    names = batches[0].values.keys() if names is None else names
    return {name: torch.cat([batch.values[name] for batch in batches]) for name in names}


class Simulator:
    """Draws the `targets` and the observed sites.

    Args:
        allows_others: Whether runs may draw latents that the structure lacks, as noise.
        arguments: Those that vary, and are recorded with each run.
    """

    def __init__(
        self,
        model: BoundModel,
        targets: list[str],
        allows_others: bool,
        arguments: Sequence[str] = (),
    ) -> None:
        self.model, self.targets = model, targets
        self.run = functools.partial(_simulate, model, targets, allows_others, arguments)
        with self.model.running():
            code = [model.function, model.call.values]
            run = functools.partial(self.run, model.call)
            self.runner = Runner(run, {}, code, "nan", model.vectorize)

    def claim(self, resources: Resources, function: str, seed: int) -> None:
        with self.model.running():
            self.runner.claim(
                resources.folder, self.model.call.values, function=function, seed=seed
            )

    def __call__(
        self,
        calls: Sequence[tuple[Call, int]],
        key: tuple[int, int],
        resources: Resources = Resources(),
        given: Values | None = None,
    ) -> list[Batch]:
        """So many runs at each call.

        Args:
            key: A seed, and a number that no other set of runs has with it.
            given: The latents at which one call runs; by default they are drawn from the prior.
        """
        is_keyed = resources.folder or not self.runner.is_cheap
        jobs = [
            Job(
                functools.partial(self.run, call),
                size,
                lambda part: {name: value[part] for name, value in (given or {}).items()},
                (0, *key, index) if is_keyed else (),
                call.values,
            )
            for index, (call, size) in enumerate(calls)
        ]
        with self.model.running():
            results = self.runner.map(jobs, resources)
        for (call, _), values in zip(calls, results, strict=True):
            wanted = self.targets + self.model.structure.names("observed") * (
                call is self.model.call
            )
            if missing := [name for name in wanted if name not in values]:
                raise ValueError(
                    f"the sites {missing} change their shape between runs; fill up data of "
                    "varying length with NaN"
                )
        return [Batch(call, values) for (call, _), values in zip(calls, results, strict=True)]


def _simulate(
    model: BoundModel,
    targets: list[str],
    allows_others: bool,
    arguments: Sequence[str],
    call: Call,
    given: Values,
) -> Values:
    structure = model.structure
    # Under `obs_mask=` the model goes on with a blend of two sites, so that is what is simulated.
    sources = {name: name for name in structure.names("observed")} | structure.imputed()
    kept, recorded = structure.names("fixed", "deterministic"), [*targets, *sources.values()]
    run = model.run(given, call, kept=kept, recorded=recorded)
    if call is not model.call:  # a shorter series may have fewer sites
        sources = {name: source for name, source in sources.items() if source in run.values}
    unseen = [name for name in run.drawn if name not in structure.sites and not allows_others]
    if odd := unseen + [name for name in [*targets, *sources.values()] if name not in run.values]:
        raise ValueError(
            f"the sites {odd} appear in only some runs. Sample them in every run, even where they "
            "are not used; or name the latents that every run has in sites="
        )
    if unseen := [name for name in run.factors if name not in structure.sites]:
        raise ValueError(f"the factors {unseen} weight some runs, which simulating would ignore")
    data = {name: as_floats(run.values[source]) for name, source in sources.items()}
    inputs = {name: torch.as_tensor(call.values[name]) for name in arguments}
    return inputs | {name: run.values[name] for name in targets} | data


def as_floats(value: torch.Tensor) -> torch.Tensor:
    """Data in a type that can hold NaN."""
    return value if value.is_floating_point() else value.to(torch.get_default_dtype())

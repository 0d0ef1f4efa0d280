"""`simulate`: many runs of any model."""

import numbers
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..seeding import seeded
from .call import Call
from .ensemble import as_model
from .pitfalls import refuse_wrong_laws, warn_of_redrawing
from .program import Program
from .runner import Job, Values, claim, resources_for
from .sites import isolated

NO_RANDOMNESS = (
    "is the same in every run. Is a module with dropout in eval mode, does the model seed "
    "itself, or is the guide a point estimate?"
)


@dataclass(frozen=True, eq=False, repr=False)
class Simulation(Mapping[str, Tensor]):
    """Draws by site name, each `(num_samples, *site shape)`. The return value is `"_RETURN"`.

    Attributes:
        vectorized: Whether the draws ran together, rather than one at a time.
        reason: Why, or why not.
        replayed: The latents that came from the guide or the posterior samples.
    """

    draws: Values
    vectorized: bool
    reason: str
    replayed: tuple[str, ...]
    source: Any = None  # the model and its arguments

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.draws:
            raise KeyError(
                f"{name!r} is not among the sites that every run gave in one shape: {list(self)}"
            )
        return self.draws[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.draws)

    def __len__(self) -> int:
        return len(self.draws)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "source": None}  # a model may not be picklable

    def __repr__(self) -> str:
        shapes = {name: tuple(value.shape) for name, value in self.items()}
        path = "vectorized" if self.vectorized else "one run at a time"
        return f"Simulation({shapes}, {path}: {self.reason})"


def as_names(names: str | Collection[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def require_count(name: str, value: Any) -> int:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 1 <= value < 2**62 or value % 1:
        raise ValueError(f"{name} must be a positive integer, got {value!r}")
    return int(value)


def simulate(
    model: Callable[..., Any] | list[Any],
    *args: Any,
    num_samples: int | None = None,
    guide: Callable[..., Any] | None = None,
    posterior_samples: Mapping[str, Any] | None = None,
    sites: Collection[str] | None = None,
    resample: Collection[str] = (),
    keep: Collection[str] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    num_members: int | None = None,
    vectorize: bool = True,
    n_jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    seed: int | None = None,
) -> Simulation:
    """Run a model many times, with the same law as running it one time after another.

    The model needs no batch dimensions. Observed sites are drawn afresh in their data's shape.

    Args:
        model: A Pyro model, any stochastic callable, a list of ensemble members, or a factory.
        *args: The model's arguments.
        num_samples: The number of runs; by default that of `posterior_samples`, or 1000.
        guide: A trained guide that supplies latents. The others follow their prior.
        posterior_samples: Draws that supply latents, such as `MCMC.get_samples()`, or an
            amortized `Posterior`.
        sites: The sites to return; all by default.
        resample: Latents to redraw from their conditional prior, as for a new group.
        keep: Latents with one value for each training row, to be replayed because these rows
            are, or begin with, the training rows; and observed sites that keep their data, as
            the history of a forecast does.
        model_kwargs: The model's keyword arguments.
        num_members: Makes `model` a factory, to be called this many times for an ensemble.
        vectorize: False runs one draw at a time.
        n_jobs: How many joblib workers share a model that runs one draw at a time; -1 for all.
            The draws do not depend on it.
        folder: Keeps finished chunks, so that the same call resumes a run that was killed.
        seed: Makes the draws repeatable, and leaves the global random state alone.
    """
    resources, seed = resources_for(n_jobs, folder, seed)
    with seeded(seed):
        model = as_model(model, bool(args), num_members)
        call = Call.bind(model, args, model_kwargs)
        with isolated(call, model, guide):
            program = Program(
                model, call, guide, posterior_samples, as_names(resample), as_names(keep)
            )
            refuse_wrong_laws(program)
            size = require_count(
                "num_samples",
                (program.posterior.size or 1000) if num_samples is None else num_samples,
            )
            wanted = as_names(sites)
            if unknown := [name for name in wanted if name not in program.sites]:
                raise ValueError(f"sites names {unknown}, but the model has {list(program.sites)}")
            if not program.sites:
                raise ValueError("model has no sample site, and returns no array")

            def run(stored: Values) -> Values:
                values = program.draw(stored).values
                return {name: value for name, value in values.items() if name in (wanted or values)}

            runner = program.runner(run, vectorize)
            claim(resources, runner, "simulate", program.call, seed, size)
            stored = program.posterior.schedule(size, program.replayed)
            (draws,) = runner.map([Job(run, program.call, (seed,), size, stored)], resources)
    warn_of_redrawing(program, as_names(resample) + as_names(keep))
    if (
        size > 1
        and all(s.kind == "deterministic" for s in program.sites.values())
        and all((v == v[0]).all() for v in draws.values())
    ):
        warnings.warn(f"the model's output {NO_RANDOMNESS}", stacklevel=2)
    replayed = tuple(name for name in program.sites if name in program.replayed)
    return Simulation(draws, runner.vectorized, runner.reason, replayed, (model, program.call))

"""`simulate`: many runs of any model."""

import functools
import os
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ..data.arrays import as_names, require_count
from ..execution.isolation import isolated
from ..execution.runner import Job, resources_for
from ..execution.vmap import Values
from ..model import BoundModel, ModelStructure
from ..model.call import Model
from ..model.describing import with_roles
from ..model.ensemble import as_model
from ..model.forward import refuse_wrong_laws
from ..seeding import seeded
from .predictor import Predictor
from .sources import call_like, latent_source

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
        replayed: The latents that came from the posterior, with those that it had summed out.
        summed_out: Those last ones, which were drawn given the data.
        num_chains: The number of chains that the draws come from, one after another.
    """

    draws: Values
    vectorized: bool
    reason: str
    replayed: tuple[str, ...]
    summed_out: tuple[str, ...]
    num_chains: int
    model: BoundModel | None
    roles: Mapping[str, str] = field(default_factory=dict)

    @functools.cached_property
    def structure(self) -> ModelStructure:
        """What `describe` says of the model. It is completed on first use, with a few more runs."""
        assert self.model is not None
        function, call, known = self.model.function, self.model.call, self.model.example
        with seeded(0):
            found = BoundModel.inspect(function, call, self.roles, known=known)
        return found.with_obstacle(self.model.structure.obstacle).structure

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
        return {
            **vars(self),
            "structure": self.structure,
            "model": None,
        }  # a model may not be picklable

    def __repr__(self) -> str:
        shapes = {name: tuple(value.shape) for name, value in self.items()}
        path = "vectorized" if self.vectorized else "one run at a time"
        return f"Simulation({shapes}, {path}: {self.reason})"


def simulate(
    model: Model | list[Any],
    *args: Any,
    num_samples: int | None = None,
    guide: Model | None = None,
    posterior_samples: Any = None,
    sites: Collection[str] | None = None,
    resample: Collection[str] = (),
    keep: Collection[str] = (),
    roles: Mapping[str, str] | None = None,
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
        posterior_samples: Draws that supply latents: a dict, perhaps grouped by chain, an `MCMC`
            that has run, or a `Posterior`.
        sites: The sites to return; all by default.
        resample: Latents to redraw from their conditional prior, as for new rows or groups.
        keep: Latents of rows to replay, because these rows are, or begin with, the training rows;
            and observed sites that keep their data, as the history of a forecast does.
        roles: Overrides of what `describe` shows.
        model_kwargs: The model's keyword arguments.
        num_members: Makes `model` a factory, to be called this many times for an ensemble.
        vectorize: False runs one draw at a time.
        n_jobs: How many joblib workers share a model that runs one draw at a time; -1 for all.
            The draws do not depend on it.
        folder: Keeps finished chunks, so that the same call resumes a run that was killed.
        seed: Makes the draws repeatable, and leaves the global random state alone.
    """
    resources, seed = resources_for(n_jobs, folder, seed)
    roles, wanted = with_roles(roles), as_names(sites)
    with seeded(seed):
        model = as_model(model, bool(args), num_members)
        call = call_like(posterior_samples, model, args, model_kwargs)
        with isolated(model, guide):
            source = latent_source(model, call, guide, posterior_samples)
            known = source.example
            bound = BoundModel.inspect(
                model, call, roles, known=known, thorough=False, rows=not source.is_prior
            )
            structure = bound.structure
            if unknown := [name for name in wanted if name not in structure.sites]:
                raise ValueError(
                    f"sites names {unknown}, but the model has {list(structure.sites)}"
                )
            if not structure.sites:
                raise ValueError("model has no sample site, and returns no array")
            predictor = Predictor(bound, source, as_names(resample), as_names(keep))
            refuse_wrong_laws(structure, predictor.covered, predictor.fixed)
            size = (source.size or 1000) if num_samples is None else num_samples
            size = require_count("num_samples", size)
            # Where a reparameterised site is replayed, its auxiliary sites are drawn in vain.
            unused = predictor.covered - {*predictor.replayed, *predictor.inferred}

            def run(stored: Values) -> Values:
                values = predictor.draw(stored, recorded=wanted or None).values
                return {
                    n: v for n, v in values.items() if n in (wanted or values) and n not in unused
                }

            runner = predictor.runner(run, vectorize)
            # Stored latents are dealt out by the size, so a run on those cannot be extended.
            facts = {"function": "simulate", "seed": seed, "size": size * bool(source.size)}
            runner.claim(resources.folder, bound.call.values, **facts)  # type: ignore[arg-type]
            job = Job(run, size, source.schedule(size, predictor.stored_names), (seed,))
            (draws,) = runner.map([job], resources)
    predictor.warn_of_redrawing()
    is_plain = all(site.role == "deterministic" for site in structure.sites.values())
    if size > 1 and is_plain and all((value == value[0]).all() for value in draws.values()):
        warnings.warn(f"the model's output {NO_RANDOMNESS}", stacklevel=2)
    return Simulation(
        draws,
        runner.vectorized,
        runner.obstacle or "the model runs under torch.vmap",
        tuple(name for name in structure.sites if name in predictor.covered - unused),
        tuple(predictor.inferred),
        source.num_chains if size == source.size else 1,
        bound.with_obstacle(runner.obstacle),
        roles,
    )

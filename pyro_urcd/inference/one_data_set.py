"""`posterior`: the posterior of one data set, from a density or from simulations."""

import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from ..data.arrays import as_names, require_count
from ..execution.isolation import isolated
from ..execution.runner import resources_for
from ..model.call import Call, Model
from ..model.describing import with_roles
from ..sampling.target import Budget
from ..seeding import seeded
from .exact import from_model, warn_of
from .guide_checks import verdict
from .results import Posterior
from .rounds import Rounds, Study


def posterior(
    model: Model,
    *args: Any,
    guide: Model | None = None,
    num_simulations: int | None = None,
    sites: Collection[str] = (),
    encoder: str | nn.Module | None = None,
    roles: Mapping[str, str] | None = None,
    n_jobs: int = 1,
    folder: str | os.PathLike[str] | None = None,
    num_samples: int = 4000,
    model_kwargs: Mapping[str, Any] | None = None,
    max_time: float | None = None,
    vectorize: bool = True,
    progress: bool | None = None,
    seed: int | None = None,
) -> Posterior:
    """The posterior of a Pyro model, with checks that say whether it can be trusted.

    It finds the modes and fits a Gaussian to each. Draws from those are then corrected by
    importance weights, or where that is not enough, by many Hamiltonian chains at once. With
    `num_simulations` it needs no density, and learns from rounds of runs that close in on the data.

    Args:
        model: A Pyro model with a fixed set of sites.
        *args: Its arguments, with the data.
        guide: A fitted guide. The search also starts from its draws, and `guide_errors` and a
            warning say where it differs from the result.
        num_simulations: How often the model may run, beyond a few probes; at least 100.
        sites: With that, the sites to infer. Other latents are the simulator's noise.
        encoder: With that, how long data are read; as in `amortize`.
        roles: With that, overrides of what `describe` shows.
        n_jobs: With that, how many joblib workers share the runs; -1 for all.
        folder: With that, keeps finished runs, so that a later call resumes or extends them.
        num_samples: The number of draws. Weights aim for that effective size, chains for half of
            it, and both for at least 1000.
        model_kwargs: The model's keyword arguments.
        max_time: The seconds after which it returns what it has, which may be unreliable.
        vectorize: False runs the model on one point at a time.
        progress: Whether to show a bar. By default, on terminals and in notebooks.
        seed: Makes the draws repeatable unless `max_time` is reached, and leaves the global
            random state alone.

    Example:
        >>> def model(y):
        ...     mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        ...     with pyro.plate("rows", len(y)):
        ...         pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
        >>> post = urcd.posterior(model, torch.ones(3), seed=0)
        >>> post.reliable, round(post.samples["mu"].std().item(), 1)
        (True, 0.5)
    """
    size, call = require_count("num_samples", num_samples), Call.bind(model, args, model_kwargs)
    if num_simulations is None and (sites or encoder or roles or folder or n_jobs != 1):
        raise ValueError("sites, encoder, roles, n_jobs and folder apply only with num_simulations")
    if num_simulations is not None and guide is not None:
        raise ValueError("a guide is checked against the model's density, not with num_simulations")
    resources, seed = resources_for(n_jobs, folder, seed)
    with Budget(max_time, progress) as budget, seeded(seed), torch.inference_mode(False):
        if num_simulations is None:
            with isolated(model, guide):
                result = from_model(model, call, guide, size, vectorize, budget)
        else:
            total = require_count("num_simulations", num_simulations)
            study = Study(
                model, call, with_roles(roles), as_names(sites), encoder, vectorize, total
            )
            result = Rounds(study, resources, seed, budget).run(total, size)
    warn_of(result.problems, stacklevel=3)
    if result.reliable and any(error.is_large for error in result.guide_errors.values()):
        warnings.warn(
            f"{verdict(result.guide_errors)}. The draws have been corrected", stacklevel=2
        )
    return result

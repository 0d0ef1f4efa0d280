"""Models that drawing forward would get wrong, and draws that may not be what the user meant."""

import warnings
from collections.abc import Collection

from .dataflow import touched
from .program import Program

_REMEDIES = {"factor": "", "observed": ". Or observe the data themselves: Normal(mu, s), obs=y"}


def refuse_wrong_laws(program: Program) -> Program:
    """Return the program, unless its draws would not follow the model's law."""
    _refuse_weights(program)
    _refuse_lags(program)
    return program


def _refuse_weights(program: Program) -> None:
    for name, site in program.sites.items():
        drawn = sorted(site.parents - program.replayed - program.held)
        if site.kind == "factor" and not program.replayed:
            # Its value may depend on the draws through Python, where that cannot be seen.
            drawn = drawn or program.names_of("latent")
        observes_draws = any(source.site and not source.indirect for source in site.data)
        if drawn and (
            site.kind == "factor"
            or name in program.held
            or (site.kind == "observed" and observes_draws)
        ):
            raise ValueError(
                f"site {name!r} weights {drawn}, which drawing them forward would ignore. "
                "simulate and distill need a guide or posterior_samples that covers them"
                + (
                    _REMEDIES[site.kind]
                    if name not in program.held
                    else ". Or fix it with poutine.do"
                )
            )


def _refuse_lags(program: Program) -> None:
    data = [source for name in program.observed_sites for source in program.sites[name].data]
    roots = {id(source.root): source.root for source in data if not source.site}
    observed = {key: program.observed_elements(root) for key, root in roots.items()}
    freed, after_data = set(program.observed_sites), False
    for name, site in program.sites.items():
        after_data |= name in freed
        # A prior that is centred on the data, before any is observed, is just that prior.
        if name in freed or (after_data and site.kind == "latent" and name not in program.replayed):
            read = observed.keys() & {id(source.root) for source in site.reads}
            if any((observed[key] & touched(site.reads, roots[key])).any() for key in read):
                raise ValueError(
                    f"site {name!r} reads observed data outside obs=, so fresh draws would not "
                    "depend on one another as they should. Use the value that pyro.sample returns: "
                    "prev = pyro.sample(f'y_{t}', dist.Normal(a * prev, s), obs=y[t])"
                )


def refuse_unreadable_arguments(program: Program) -> None:
    """Where a model reads NumPy or pandas itself, its observations cannot be traced."""
    if program.call.as_given and program.observed_sites:
        raise ValueError(
            f"the model observes {program.observed_sites} and runs only on NumPy or pandas "
            "arguments, so inputs cannot be told from observations; let it take tensors"
        )


def warn_of_redrawing(program: Program, acknowledged: Collection[str]) -> None:
    """Say where the posterior or the data were not used, although the user may expect it."""
    sites, offered, order = program.sites, program.posterior.example, list(program.sites)
    if not offered:
        return
    missing = [name for name in program.names_of("latent") if name not in offered]
    followed = {parent for name in missing for parent in sites[name].parents}
    forgotten = [n for n in program.names_of("observed") if n in followed and n not in acknowledged]
    read = {
        parent for site in sites.values() if site.kind != "deterministic" for parent in site.parents
    }
    # A latent after the last observation is a forecast, which data could not have informed.
    last = max(map(order.index, program.observed_sites), default=len(order))
    uncovered = [
        name
        for name in missing
        if name in read - {*acknowledged, *program.targets}
        and order.index(name) < last
        and not (program.rows and program.rows.owns(name))
    ]
    if program.doubtful:
        warnings.warn(
            f"{program.doubtful} belong to the training rows, and were redrawn from their prior. "
            "Pass them as keep= if these rows are, or begin with, the training rows; or as "
            "resample= if they are new",
            stacklevel=3,
        )
    if forgotten:
        warnings.warn(
            f"unobserved sites follow {forgotten}, whose data were drawn afresh. To forecast from "
            "the data, pass those as keep=; otherwise as resample=",
            stacklevel=3,
        )
    if uncovered:
        warnings.warn(
            f"the posterior lacks {uncovered}, which were drawn from their prior; pass them as "
            "resample= if that is meant",
            stacklevel=3,
        )

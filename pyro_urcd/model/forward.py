"""Models that drawing forward, one site after another, would get wrong."""

from collections.abc import Collection

from .bound import BoundModel
from .structure import ModelStructure

_REMEDIES = {
    "factor": "",
    "fixed": ". Or fix it with poutine.do",
    "observed": ". Or observe the data themselves: Normal(mu, s), obs=y",
}


def ignored_weights(
    structure: ModelStructure, replayed: Collection[str], fixed: Collection[str]
) -> str | None:
    """Says which site weights sites that would be drawn without it, if one does."""
    for name, site in structure.sites.items():
        drawn = [
            parent for parent in site.parents if parent not in replayed and parent not in fixed
        ]
        if site.role == "factor" and not replayed:
            drawn = drawn or structure.names("latent")  # its value may depend on them unseen
        kind = "fixed" if name in fixed else site.role
        if drawn and (kind in ("factor", "fixed") or (kind == "observed" and site.observes_draws)):
            return (
                f"site {name!r} weights {drawn}, which drawing them forward would ignore. "
                f"simulate and distill need a guide or posterior_samples that covers them"
                + _REMEDIES[kind]
            )
    return None


def ignored_lags(
    structure: ModelStructure, replayed: Collection[str], fixed: Collection[str]
) -> str | None:
    """Says which site would read the old data while new ones are drawn, if one would."""
    after_data = False
    for name, site in structure.sites.items():
        is_redrawn = site.role == "observed" and name not in fixed
        after_data |= is_redrawn
        # A prior that is centred on the data, before any is observed, is just that prior.
        is_drawn = is_redrawn or (after_data and site.role == "latent" and name not in replayed)
        if not is_drawn or all(other in fixed for other in site.reads_data):
            continue
        if not site.has_density:
            return (
                f"the simulator of {name!r} reads its own data, so its draws would depend on "
                "them. Pass covariates in an argument of their own, named unlike any site "
                "in observed="
            )
        return (
            f"site {name!r} reads observed data outside obs=, so fresh draws would not depend on "
            "one another as they should. Use the value that pyro.sample returns: "
            "prev = pyro.sample(f'y_{t}', dist.Normal(a * prev, s), obs=y[t]). To condition on "
            "the data as they are, give their argument the role 'fixed' in roles="
        )
    return None


def refuse_wrong_laws(
    structure: ModelStructure, replayed: Collection[str], fixed: Collection[str]
) -> None:
    for check in (ignored_weights, ignored_lags):
        if problem := check(structure, replayed, fixed):
            raise ValueError(problem)


def refuse_unreadable_arguments(model: BoundModel) -> None:
    """Where a model reads NumPy or pandas itself, its observations cannot be traced."""
    sites = model.structure.sites
    observed = [name for name in model.structure.names("observed") if sites[name].has_density]
    if model.call.as_given and observed:
        raise ValueError(
            f"the model observes {observed} and runs only on NumPy or pandas arguments, so "
            "inputs cannot be told from observations; let it take tensors"
        )

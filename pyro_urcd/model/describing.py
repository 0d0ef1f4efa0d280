"""`describe`: what the package takes a model to be."""

from collections.abc import Collection, Mapping
from typing import Any

from ..data.arrays import as_names
from ..seeding import seeded
from .bound import BoundModel
from .call import Call, Model
from .ensemble import as_model
from .structure import ModelStructure


def describe(
    model: Any,
    *args: Any,
    roles: Mapping[str, str] | None = None,
    observed: Collection[str] = (),
    categorical: Collection[str] = (),
    model_kwargs: Mapping[str, Any] | None = None,
    vectorize: bool = True,
) -> ModelStructure:
    """What each site and argument of a model is taken to be. The model runs a few times.

    Args:
        model: A Pyro model or any stochastic callable. Or, alone, a result such as a
            `Simulation`, a distilled law, a guide or a `Posterior`, whose description is returned.
        *args: The model's arguments.
        roles: Overrides by name, in the words that are printed. A site may be "latent",
            "observed" or "fixed"; an argument "row-aligned", "category", "row count" or "fixed".
        observed: Sites to give the role "observed".
        categorical: Arguments to give the role "category".
        model_kwargs: The model's keyword arguments.
        vectorize: False runs one draw at a time.

    Example:
        >>> def model(y, trials):
        ...     p = pyro.sample("p", dist.Beta(1.0, 1.0))
        ...     with pyro.plate("rows", len(y)):
        ...         pyro.sample("y", dist.Binomial(trials, p), obs=y)
        >>> urcd.describe(model, torch.zeros(10), 10).arguments["trials"].role
        'fixed'
    """
    if not args and isinstance(found := getattr(model, "structure", None), ModelStructure):
        return found
    model = as_model(model, bool(args), None)
    roles = with_roles(roles, observed=observed, category=categorical)
    return described(model, Call.bind(model, args, model_kwargs), roles, vectorize).structure


def with_roles(roles: Mapping[str, str] | None, **names: Collection[str]) -> dict[str, str]:
    """`roles=`, with the keywords that stand for one role each."""
    if not isinstance(roles, Mapping | None):
        raise TypeError(f"roles must be a dict from names to roles, got {roles!r}")
    return {**(roles or {}), **{name: role for role in names for name in as_names(names[role])}}


def described(
    model: Model, call: Call, roles: Mapping[str, str], vectorize: bool = True
) -> BoundModel:
    """The model with its whole structure. The caller's random state has no part in it."""
    with seeded(0):
        return BoundModel.inspect(model, call, roles).with_path(vectorize)

"""The posterior of one data set, from the model's own density."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence

import torch

from .. import internals
from ..data.arrays import narrow_columns
from ..execution.isolation import is_numerical
from ..execution.precision import DoublePrecision
from ..execution.vmap import Values
from ..model import BoundModel, LatentSpace, LogJoint
from ..model.call import Call, Model
from ..model.centring import RescaledSpace
from ..model.enumeration import summable
from ..model.handler import RETURN, base_of, support_of
from ..model.target import ModelTarget
from ..sampling import engine
from ..sampling.engine import Draws
from ..sampling.target import Budget
from .guide_checks import compare, guide_draws
from .results import Posterior

_MAX_NUMBERS = 2**28  # in the draws of the latents


def from_model(
    model: Model, call: Call, guide: Model | None, size: int, vectorize: bool, budget: Budget
) -> Posterior:
    """The engine's answer, and how far a guide is from it."""
    bound = dataclasses.replace(_inspected(model, call), vectorize=vectorize)
    _refuse_unsupported(bound, size)
    guesses = {} if guide is None else guide_draws(guide, bound)
    structure = bound.structure
    names = [name for name in structure.names("deterministic") if not name.startswith(RETURN)]
    data = {name: bound.example[name] for name in structure.names("observed")}
    result = from_density(bound, {}, guesses, names, size, budget)
    errors = compare(guesses, result.samples, LatentSpace(bound, guesses).unused)
    return dataclasses.replace(result, data=data, guide_errors=errors)


def warn_of(problems: Iterable[str], stacklevel: int) -> None:
    for problem in dict.fromkeys(problems):
        warnings.warn(f"the posterior is unreliable: {problem}", stacklevel=stacklevel)


def _inspected(model: Model, call: Call) -> BoundModel:
    def inspect() -> BoundModel:
        bound = BoundModel.inspect(model, call)
        if bound.structure.parameters:  # any that are new stay in the store until the call ends
            with internals.validation(False):
                bound.run(bound.latents)
        return bound

    try:
        return inspect()
    except Exception as error:
        if not is_numerical(error):
            raise
    with DoublePrecision():  # a kernel's jitter, say, is lost in float32
        return inspect()


def _refuse_unsupported(model: BoundModel, size: int) -> None:
    structure = model.structure
    latents = structure.names("latent")
    if not latents:
        raise ValueError("the model has no latent site to infer")
    if unscored := [
        n for n in structure.names("latent", "observed") if not structure.sites[n].has_density
    ]:
        raise ValueError(
            f"the model has no density at {unscored[:5]}; pass num_simulations=, the number of "
            "runs from which to learn its posterior"
        )
    if (total := size * sum(model.example[name].numel() for name in latents)) > _MAX_NUMBERS:
        raise ValueError(
            f"num_samples={size} draws would hold {total} numbers, and the limit is {_MAX_NUMBERS}"
        )
    for name in structure.names("observed", "fixed"):
        site, value = structure.sites[name], model.example[name]
        support = support_of(model.laws[name])
        if site.is_masked or site.observes_draws:
            continue
        if value.isnan().any():
            raise ValueError(f"the data of {name!r} have NaN; leave them out, or pass obs_mask=")
        is_outside = support is not None and not site.bounds and not support.check(value).all()
        if is_outside and _is_validated(model, name):
            raise ValueError(f"the data of {name!r} are outside its support, {site.support}")


def _is_validated(model: BoundModel, name: str) -> bool:
    """Whether Pyro would check a site's data; `validate_args=False` allows fractional counts."""
    with internals.validation(True):
        return internals.validates(base_of(model.run(model.latents, last=name).laws[name]))


def from_density(
    model: BoundModel,
    data: Values,
    guesses: Values,
    derived: Sequence[str],
    size: int,
    budget: Budget,
) -> Posterior:
    """The engine's answer at the model's call, with the observed sites in `data` set.

    Args:
        guesses: Stacked latents from which the search also starts.
        derived: The deterministic sites to add to the draws.
    """
    latents, summed = model.structure.names("latent"), summable(model, data)
    space = RescaledSpace(model, [name for name in latents if name not in summed], summed)
    joint = LogJoint(model, space, summed).at(model.call, data).in_float64()
    if space.size:
        known = {name: guesses[name] for name in space.sites if name in guesses}
        draws = engine.sample(ModelTarget(joint, known).prepared(), size, budget)
    else:  # all latents are summed out, and so are drawn exactly
        points = torch.zeros(size, 0, dtype=torch.float64)
        draws = Draws(points, "weights", ess=size, log_evidence=float(joint(points[:1])))
    return result_of(joint, draws, derived)


def result_of(joint: LogJoint, draws: Draws, derived: Sequence[str]) -> Posterior:
    """Draws of a joint's vectors as the model's sites, in the model's own precision."""
    model, figures = joint.model, dict(vars(draws))
    points = figures.pop("points")
    values = joint.decode(points)[0]
    values |= joint.draw_summed(values, len(points))
    values |= joint.derive(values, derived)
    samples = {}
    for name in [*model.structure.names("latent"), *derived]:
        if name in values:
            is_narrow = (
                values[name].is_floating_point() and model.example[name].dtype != torch.float64
            )
            samples[name] = narrow_columns(values[name]) if is_narrow else values[name]
    if draws.method != "network" and (names := joint.space.rounded_off(points)):
        figures["problems"] += (f"draws of {names} lie nearer to a bound than float64 can tell",)
    if figures["problems"] or not joint.space.is_proper:
        figures["log_evidence"] = None
    model = dataclasses.replace(model, call=joint.call)
    if joint.space.size:
        model = model.with_obstacle(joint.runner.obstacle)
    return Posterior(samples, joint.given, model.structure, model, **figures)

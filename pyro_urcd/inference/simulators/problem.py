"""What is to be inferred from a model's simulations, and whether it can be."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import pyro.distributions as dist
from torch.distributions import constraints

from ...execution.runner import Runner
from ...execution.vmap import Values
from ...model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ...model.call import are_equal
from ...model.forward import refuse_unreadable_arguments, refuse_wrong_laws
from ...model.handler import RETURN

_MAX_PARENTS = 32  # coordinates that are inferred only so that a target can be computed

Range = tuple[float, float, bool]  # a site's bounds, and whether it holds integers


class Targets(NamedTuple):
    """The sites that are `learned`, and the deterministic ones that are `derived` from those."""

    learned: list[str]
    derived: list[str]


def parameters_in(structure: ModelStructure) -> list[str]:
    """The latents, without those in which `obs_mask=` holds missing data."""
    fillers = {f"{stem}_unobserved" for stem in structure.imputed().values()}
    return [name for name in structure.names("latent") if name not in fillers]


def choose_targets(model: BoundModel, wanted: Sequence[str]) -> Targets:
    """A deterministic site is computed from its latents if that is cheap, and otherwise learned."""
    structure = model.structure
    latents, automatic = parameters_in(structure), structure.reparameterized()
    computed = [name for name in structure.names("deterministic") if not name.startswith(RETURN)]
    if unknown := [name for name in wanted if name not in latents + computed]:
        raise ValueError(
            f"sites names {unknown}, but the model's latent and deterministic sites are "
            f"{latents + computed}"
        )
    chosen, derived = set(wanted or latents), list[str]()
    for name in (name for name in computed if name in wanted):
        parents = structure.ancestors([name]) & set(latents)
        extra = sum(model.example[parent].numel() for parent in parents - chosen)
        if name in automatic or (extra <= _MAX_PARENTS and _follows_from(model, name, parents)):
            chosen, derived = chosen - {name} | parents, [*derived, name]
    is_known = {name: structure.ancestors([name]) & set(latents) <= chosen for name in automatic}
    derived = [name for name in computed if name in derived or is_known.get(name)]
    return Targets([name for name in structure.sites if name in chosen], derived)


def _follows_from(model: BoundModel, name: str, parents: set[str]) -> bool:
    """Whether a site is a function of these latents, which no simulator runs before."""
    if not parents or model.structure.ancestors([name]) & set(model.structure.names("observed")):
        return False

    def run(given: Values) -> Values:
        return model.run(given, recorded=[*parents, name], last=name).values

    with model.running():
        runner = Runner(run, {}, [model.function], "nan", model.vectorize)
        if not runner.is_cheap:
            return False
        first = runner(run, {}, 200)
        return are_equal(runner(run, {n: first[n] for n in parents})[name], first[name])


def ranges_of(model: BoundModel, learned: Sequence[str], values: Values) -> dict[str, Range]:
    """A support for each learned deterministic site, which declares none: where all draws lie."""
    ranges: dict[str, Range] = {}
    for name in (name for name in learned if model.structure.sites[name].role != "latent"):
        drawn = values[name].double()
        drawn = drawn[drawn.isfinite()]
        low, high = float(drawn.min()), float(drawn.max())
        if is_whole := bool((drawn % 1 == 0).all()):
            ranges[name] = low, high if high - low < 8 else math.inf, is_whole
        else:
            ends = (0.0, 1.0 if high < 1 else math.inf) if low > 0 else (-math.inf, math.inf)
            ranges[name] = *ends, is_whole
    return ranges


def joint_for(model: BoundModel, learned: Sequence[str], ranges: dict[str, Range]) -> LogJoint:
    """The model with the learned sites as its vector."""
    sites = model.structure.sites
    laws = {
        n: dist.ImproperUniform(_support(*own), sites[n].shape, ()) for n, own in ranges.items()
    }
    model = dataclasses.replace(model, laws={**model.laws, **laws})
    return LogJoint(model, LatentSpace(model, learned, soft_box=True))


def _support(low: float, high: float, is_whole: bool) -> constraints.Constraint:
    if is_whole:
        return constraints.integer_interval(low, high)
    if low == -math.inf:
        return constraints.real
    return constraints.positive if high == math.inf else constraints.unit_interval


def refuse_unsupported(model: BoundModel, learned: list[str]) -> None:
    structure = model.structure
    if not structure.names("observed"):
        returns = any(name.startswith(RETURN) for name in structure.sites)
        raise ValueError(
            "the model observes nothing at these arguments; pass example data to its obs=, or "
            "name sites with observed="
            + returns
            * (
                ". A return value is not observed: end a simulator with "
                "pyro.deterministic('x', torch.as_tensor(value)), and pass the data as x"
            )
        )
    if not learned:
        raise ValueError("the model has no latent site to infer")
    for name, site in structure.sites.items():
        if site.is_masked and (site.role == "factor" or site.reads_data):
            raise ValueError(
                f"{name!r} scores masked data in a way that cannot be simulated. For censoring, "
                "draw each time and observe what is seen of it: pyro.deterministic('y', "
                "torch.minimum(time, limit)). posterior takes the model as it is"
            )
    refuse_wrong_laws(structure, (), structure.names("fixed"))
    refuse_unreadable_arguments(model)
    for name, argument in structure.arguments.items():
        if not argument.is_used:
            raise ValueError(
                f"the values of the argument {name} reach no site, so they would be ignored. If "
                "they are data, pass them to obs=, or name the argument like their deterministic "
                f"site (see observed=). If not, pass roles={{{name!r}: 'fixed'}}"
            )
    for name, site in structure.sites.items():
        if site.role == "latent" and site.reads_data:
            raise ValueError(
                f"the prior of {name!r} is computed from the data, so it would differ for each "
                "data set; compute that number outside the model"
            )
        if site.role == "observed" and site.is_scaled:
            raise ValueError(f"{name!r} is scaled, which simulating the model would ignore")
        left_out = set(site.bounds_from) & set(structure.names("latent")) - set(learned)
        if name in learned and left_out:
            raise ValueError(
                f"the support of {name!r} depends on {sorted(left_out)}, so sites must include them"
            )

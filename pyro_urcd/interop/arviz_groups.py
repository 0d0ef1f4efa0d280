"""Sorts a model's draws into ArviZ's groups, and adds those that follow from them."""

import dataclasses
import warnings
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from .. import internals
from ..data.arrays import as_names
from ..execution.isolation import is_numerical
from ..execution.runner import Runner
from ..execution.vmap import Values
from ..model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ..model.forward import ignored_weights
from ..model.handler import RETURN, can_score
from ..simulation.distillation.domain import OutsideDomain
from ..simulation.predictor import Predictor
from ..simulation.sources import LatentSource
from .arviz_data import Dims, from_groups


class Groups:
    """The groups of one model and data set.

    Attributes:
        terms: The observed sites and factors of the likelihood.
        undrawable: The observed sites that cannot be drawn afresh.
    """

    def __init__(self, model: BoundModel, data: Values, terms: Collection[str] | None) -> None:
        structure = self.structure = model.structure
        self.model, self.observed = model, structure.names("observed")
        self.data = {name: model.example[name] for name in self.observed} | data
        self.joint = LogJoint(model, LatentSpace(model, [])).at(model.call, self.data)
        scorable = [n for n in self.observed if can_score(model.laws.get(n), self.data[n])]
        factors = structure.names("factor")
        self.penalties = [n for n in factors if terms is None and not _is_of_data(structure, n)]
        self.terms = [name for name in scorable + factors if name not in self.penalties]
        if unknown := [name for name in as_names(terms) if name not in self.terms]:
            raise ValueError(
                f"log_likelihood names {unknown}, but the model's terms are {self.terms}"
            )
        self.terms = self.terms if terms is None else as_names(terms)
        stuck = {name for name in self.observed if _needs_data(model, name)}
        self.undrawable = [n for n in self.observed if stuck & {n, *structure.ancestors([n])}]
        self.dims = plate_dims(structure)
        self.likelihood_dims: Dims = {}
        taken = [*structure.argument_names("observed"), *structure.sites]
        constants = {name: value for name, value in model.call.tensors.items() if name not in taken}
        self.groups = {"observed_data": dict(self.data), "constant_data": constants}

    def add(
        self, draws: Values, replayed: Collection[str], summed_out: Collection[str], num_prior: int
    ) -> None:
        """Add the draws of a forward run, in which the latents `replayed` follow the posterior."""
        structure = self.structure
        draws = {n: v for n, v in draws.items() if not n.startswith(RETURN)} or draws
        draws = {name: value for name, value in draws.items() if name not in self.undrawable}
        if not replayed:
            return self._add_prior(draws)
        known = structure.with_auxiliaries([*replayed, *structure.names("fixed")])
        random = set(structure.names("latent", "observed"))
        computed = [name for name in structure.names("deterministic") if name in draws]
        unknown = {name: (structure.ancestors([name]) & random) - known for name in computed}
        latents = {name: draws[name] for name in replayed if name in draws}
        posterior = latents | {name: draws[name] for name in computed if not unknown[name]}
        self.groups["posterior"] = {name: posterior[name] for name in draws if name in posterior}
        needed = structure.ancestors([*self.observed, *self.terms]) & set(structure.names("latent"))
        if lacking := sorted(needed - known):
            message = f"the posterior lacks {lacking[:5]}, so there is no posterior_predictive"
            warnings.warn(f"{message} or log_likelihood", stacklevel=3)
        else:
            drawn = [name for name in draws if name in {*random, *computed} - posterior.keys()]
            self.groups["posterior_predictive"] = {name: draws[name] for name in drawn}
        if latents and needed <= structure.with_auxiliaries(latents):
            of_data = [n for n in computed if unknown[n] and unknown[n] <= set(self.observed)]
            self.groups["posterior"] |= self.joint.derive(latents, of_data)
            self._add_likelihood(latents, summed_out)
        if self.penalties:
            warnings.warn(
                f"the factors {self.penalties} were taken to be part of the prior, which cannot "
                "then be drawn from. Name the likelihood's terms in log_likelihood= to settle it",
                stacklevel=3,
            )
        self._draw_prior(num_prior, self.undrawable)

    def _draw_prior(self, size: int, kept: list[str]) -> None:
        """The prior exists unless it is flat, or is weighted by a factor or a fixed site."""
        structure = self.structure
        rest = {name: site for name, site in structure.sites.items() if name not in self.terms}
        prior = dataclasses.replace(structure, sites=rest)
        is_flat = any(site.is_improper for site in rest.values())
        if is_flat or ignored_weights(prior, (), structure.names("fixed")):
            return
        predictor = Predictor(self.model, LatentSource(), keep=kept)

        def run(_: Values) -> Values:
            return predictor.run({}).values

        try:
            with internals.validation(False):  # a vague prior may give some impossible runs
                draws = Runner(run, {}, [self.model.function], "nan")(run, {}, size)
        except OutsideDomain:  # of a distilled likelihood
            return self._draw_prior(size, self.observed) if kept != self.observed else None
        names = [name for name in draws if name in structure.sites and not name.startswith(RETURN)]
        self._add_prior(
            {n: draws[n] for n in names if not {n, *structure.ancestors([n])} & {*kept}}
        )

    def _add_prior(self, draws: Values) -> None:
        self.groups["prior"] = {n: v for n, v in draws.items() if n not in self.observed}
        self.groups["prior_predictive"] = {n: v for n, v in draws.items() if n in self.observed}

    def _add_likelihood(self, latents: Values, summed_out: Collection[str]) -> None:
        """One variable for each site; but a single one if factors or masks split the data."""
        structure, sites = self.structure, self.structure.sites
        # A label of one row is summed out, since its draw would predict that row too well.
        labels: dict[str, list[str]] = {name: [] for name in self.terms}
        random = structure.names("latent", "observed", "fixed", "factor")
        for label in summed_out:
            users = [name for name in random if label in sites[name].parents]
            if (
                len(users) == 1
                and users[0] in labels
                and sites[users[0]].plates == sites[label].plates
            ):
                labels[users[0]].append(label)
        terms = self.joint.pointwise(latents, labels) if labels else {}
        is_split = any(sites[name].is_masked or sites[name].role == "factor" for name in terms)
        self.groups["log_likelihood"] = self._joined(terms) if is_split else terms

    def _joined(self, terms: Values) -> Values:
        """Add the terms within the same plates, join the rest, and drop masked-out entries."""
        sites = self.structure.sites
        alike: dict[object, list[Tensor]] = {}
        for name, term in terms.items():
            plates = tuple(sites[name].plates)
            alike.setdefault((plates, term.shape) if plates else name, []).append(term)
            if name in self.data and self.data[name].is_floating_point():
                absent = term.isnan().all(0)[(..., *[None] * sites[name].event_dim)]
                self.groups["observed_data"][name] = self.data[name].masked_fill(absent, torch.nan)
        parts = []
        for own in alike.values():
            stacked = torch.stack([term.reshape(len(term), -1) for term in own])
            parts.append(stacked.nansum(0)[:, ~stacked.isnan().all(0).all(0)])
        first, joined = next(iter(terms)), torch.cat(parts, 1)
        title = first if len(terms) == 1 else "all"
        is_whole = len(parts) == 1 and joined.numel() == terms[first].numel()
        self.likelihood_dims = {title: self.dims[first] if is_whole else ["observation"]}
        return {title: joined.reshape_as(terms[first]) if is_whole else joined}

    def converted(self, num_chains: int) -> Any:
        return from_groups(self.groups, self.dims, num_chains, self.likelihood_dims)


def plate_dims(structure: ModelStructure) -> Dims:
    """For each site, the plate of each batch axis that has one."""
    dims = {}
    for name, site in structure.sites.items():
        plates = {axis: plate for plate, axis in site.plate_axes.items()}
        dims[name] = [plates.get(axis) for axis in range(len(site.batch_shape))]
    return dims


def _is_of_data(structure: ModelStructure, name: str) -> bool:
    """Whether a factor reads the rows, lies in their plate, or has more terms than its latents."""
    sites, observed = structure.sites, structure.names("observed")
    site = sites[name]
    rows = {argument for argument, own in structure.arguments.items() if own.has_rows}
    data = {*observed, *rows, *structure.argument_names("observed")}
    in_plate = any(site.plates.keys() & sites[other].plates for other in observed)
    is_wider = bool(site.shape) and all(
        sites[parent].shape != site.shape for parent in site.parents
    )
    return bool(data & {*site.parents, *site.arguments}) or in_plate or is_wider


def _needs_data(model: BoundModel, name: str) -> bool:
    """Whether an observed site has to keep its data: it reads them, or has no sampler."""
    site, law = model.structure.sites[name], model.laws.get(name)
    try:
        with model.running():
            law and law()
    except NotImplementedError:
        return True
    except Exception as error:
        if not is_numerical(error) and not isinstance(error, OutsideDomain):
            raise
    return bool(site.reads_data) or site.observes_draws

"""The rules for where each site's value comes from when a model is run forward."""

import warnings
from collections.abc import Collection, Container
from typing import NamedTuple

import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from ..execution.runner import Runner
from ..execution.vmap import Run, Values
from ..model import BoundModel
from ..model.call import Call, are_equal
from ..model.enumeration import draw_given_data
from ..model.handler import Handler, base_of, fitted_to, shape_of
from .sources import LatentSource


class _Enumeration(NamedTuple):
    """The latents `summed` are drawn given the data of `model`, and those `used` are passed on."""

    model: BoundModel
    summed: list[str]
    used: list[str]


class Predictor:
    """A model and a source of latents, as one function that draws every site.

    A latent that the source has is replayed. If it belongs to rows, they must be the same rows.
    A discrete latent that the source summed out is drawn given the data. The rest follow the prior.

    Args:
        resample: Latents to redraw from their conditional prior all the same.
        keep: Latents of rows to replay all the same, and observed sites that keep their data.
        targets: Sites that are to be predicted at new rows, whatever the arguments are now.

    Attributes:
        replayed: The latents that come from the source.
        inferred: The summed-out latents that are drawn given the data.
        fixed: The sites that keep the values that the model gives them.
    """

    def __init__(
        self,
        model: BoundModel,
        source: LatentSource,
        resample: Collection[str] = (),
        keep: Collection[str] = (),
        targets: Collection[str] = (),
    ) -> None:
        self.model, self.source, self.targets = model, source, list(targets)
        structure = self.structure = model.structure
        named = structure.names("latent", "observed", "fixed") + structure.reparameterized()
        for title, names in (("resample", resample), ("keep", keep)):
            if unknown := [name for name in names if name not in named]:
                raise ValueError(f"{title} names {unknown}, but the model's sites are {named}")
        if both := sorted(set(resample) & set(keep)):
            raise ValueError(f"{both} cannot be in both keep and resample")
        self.resample = structure.with_auxiliaries([*resample, *targets])
        self.keep = structure.with_auxiliaries(keep)
        self.fixed = {*structure.names("fixed"), *(self.keep & {*structure.names("observed")})}
        self.fixed -= self.resample
        self._kept = self.fixed | set(structure.names("deterministic"))
        source.match(model)
        self.offered = self._offered()
        self._is_amortized, self._extensible = False, list[str]()
        wanted = [name for name in self.offered if name not in self.resample]
        self.replayed = self._without_new_rows(wanted)
        self.covered = structure.with_auxiliaries(self.replayed)
        self._enumerations = self._plan_enumerations() if self.keep or not source.is_prior else []
        self.inferred = [name for stage in self._enumerations for name in stage.used]
        self.covered |= set(self.inferred)

    def _offered(self) -> list[str]:
        """The source's latents. A reparameterised one counts if its auxiliary sites are missing."""
        structure, example = self.structure, self.source.example
        latents = structure.names("latent")
        stand_ins = {structure.sites[name].auxiliary_of for name in latents if name in example}
        named = latents + [name for name in structure.reparameterized() if name not in stand_ins]
        if self.source.has_outcomes:
            named = list(
                structure.ancestors(structure.names("latent", "observed", "factor")) & {*named}
            )
        offered = [name for name in structure.sites if name in example and name in named]
        if self.source.example and named and not offered:
            raise ValueError(
                f"the posterior holds {list(example)}, none of the model's latents {latents}"
            )
        return offered

    def _has_training_rows(self, name: str) -> bool | None:
        """Whether a site's rows are those that the source was fitted to; None if unknown."""
        if self.targets or self.source.trained_on is None:
            return False if self.targets else None
        trained, given = self.source.trained_on.values, self.model.call.values
        names = (self.structure.resizable and self.structure.sites[name].rows) or given
        known = [n for n in names if trained.get(n) is not None and given[n] is not None]
        return all(are_equal(trained[n], given[n]) for n in known) if known else None

    def _is_computed(self, name: str) -> bool:
        """Whether the guide computes a latent from whichever rows it is given."""
        site, read = self.structure.sites[name], self.source.arguments_read(name)
        if (
            not read & set(site.rows or read)
            or fitted_to(self.source.example[name], site.shape) is None
        ):
            return False
        if self.targets and read & set(self.structure.argument_names("observed")):
            return False  # new rows come without their outcomes
        return site.row_axis is None or self.source.follows_rows(name, site.rows)

    def _without_new_rows(self, wanted: list[str]) -> list[str]:
        """Leave out the latents of training rows, unless these are those rows."""
        replayed, doubtful = [], []
        for name in wanted:
            if not self.structure.sites[name].has_rows or name in self.keep:
                replayed.append(name)
            elif self._is_computed(name):
                replayed.append(name)
                self._is_amortized = True
            elif self._has_training_rows(name):
                replayed.append(name)
            elif not self.targets:
                more = self._added_rows(name)
                own_name = self.structure.sites[name].auxiliary_of or name
                doubtful += [own_name] * (more == 0 and own_name not in doubtful)
                self._extensible += [name] * (more > 0 or self._are_first_rows(name))
        if doubtful:
            shown = f"{doubtful[:3]}".replace("]", ", …]" if doubtful[3:] else "]")
            raise ValueError(
                f"{shown} belong to rows, and these may be the same units as in training or new "
                f"ones. Pass keep={shown} if they are the same, or resample={shown} if they are new"
            )
        return replayed

    def _added_rows(self, name: str) -> int:
        """Positive if there are more rows than in training, and negative if there are fewer."""
        sites, trained_on = self.structure.sites, self.source.trained_on
        site = sites[name]
        if site.row_axis is not None:
            return self.model.example[name].numel() - self.source.example[name].numel()
        for argument in site.rows if trained_on else ():
            if argument in trained_on.tensors:  # type: ignore[union-attr]
                return len(self.model.call.values[argument]) - len(trained_on.values[argument])  # type: ignore[union-attr]
        return sum(
            s.statement == site.statement and n not in self.offered for n, s in sites.items()
        )

    def _are_first_rows(self, name: str) -> bool:
        trained, given = self.source.trained_on, self.model.call.tensors
        rows = self.structure.sites[name].rows
        pairs = [(given[n], trained.tensors[n]) for n in rows if trained and n in trained.tensors]
        return bool(pairs) and all(are_equal(new, old[: len(new)]) for new, old in pairs)

    def _plan_enumerations(self) -> list[_Enumeration]:
        """Summed-out latents are drawn given the training data if known, else given these."""
        structure, sites = self.structure, self.structure.sites
        lacking = structure.needed() - self.covered - self.resample - set(self.offered)
        lacking &= self.keep if self.source.is_prior else lacking
        missing = [name for name in sites if name in lacking and sites[name].is_enumerable]
        same = [
            n
            for n in missing
            if not sites[n].has_rows or n in self.keep or self._has_training_rows(n)
        ]
        stages: list[_Enumeration] = []
        trained = self.model
        if same and self.source.trained_on is not None:
            call, known = self.source.trained_on, self.source.example
            trained = BoundModel.inspect(self.model.function, call, known=known, rows=False)
            stages += _enumeration(trained, structure.with_auxiliaries(self.offered), same)
        done = {name for stage in stages for name in stage.used}
        rest = [name for name in (same if self.targets else missing) if name not in done]
        stages += _enumeration(self.model, self.covered | done, rest)
        done = {name for stage in stages for name in stage.used}
        # A latent that no data depend on, as in a forecast, rightly follows its prior.
        has_data = bool(trained.structure.names("observed"))
        informed = _informed(trained) | _informed(self.model) if has_data else set(same)
        if lost := [name for name in same if name in informed - done]:
            raise ValueError(
                f"the posterior lacks the discrete latents {lost[:5]}, which can be drawn only "
                "given the data and every other latent. Pass the training data, or name them in "
                "resample= to draw them from their prior"
            )
        return stages

    @property
    def stored_names(self) -> list[str]:
        """The latents that each run needs from stored draws."""
        return self.offered if self._enumerations else self.replayed

    def draw(
        self,
        stored: Values,
        call: Call | None = None,
        held: Values | None = None,
        recorded: Container[str] | None = None,
    ) -> Handler:
        """Run the model once, at `call` or at the original arguments, with some latents `held`."""
        latents = self.source.draw(stored, call if self._is_amortized else None)
        given = {name: latents[name] for name in self.replayed if name in latents}
        for model, summed, used in self._enumerations:
            known = given if model is self.model else {n: latents[n] for n in self.offered}
            known = {name: self._fitted(name, model.laws[name], v) for name, v in known.items()}
            drawn = draw_given_data(model, known, summed)
            given |= {name: drawn[name] for name in used}
        return self.run(given | (held or {}), call, recorded)

    def run(
        self, given: Values, call: Call | None = None, recorded: Container[str] | None = None
    ) -> Handler:
        """Run the model once with these latents set."""
        options = {"kept": self._kept, "convert": self._fitted, "recorded": recorded}
        handler = self.model.run(given, call, **options)
        unseen = [name for name in handler.factors if name not in self.structure.sites]
        if unseen and not self.replayed:
            raise ValueError(
                f"the factor {unseen[0]!r} weights some draws, which drawing forward would ignore"
            )
        return handler

    def _fitted(self, name: str, fn: TorchDistribution, value: Tensor) -> Tensor:
        """A latent in its site's shape. Rows beyond those that were kept follow the prior."""
        if (fitted := fitted_to(value, shape_of(fn))) is not None:
            return fitted
        axis, shape = self.structure.sites[name].row_axis, fn.shape()
        # Along an event's axis, the new rows would depend on the old ones.
        if name in self.keep and axis is not None and axis < len(base_of(fn).batch_shape):
            rest = shape[:axis], shape[axis + 1 :]
            known = value.numel() // max((rest[0] + rest[1]).numel(), 1)
            first = fitted_to(value, (*rest[0], known, *rest[1]))
            if first is not None and known < shape[axis]:
                fresh = fn.sample().narrow(axis, known, shape[axis] - known)
                return torch.cat([first.to(fresh), fresh], axis)
        raise ValueError(
            f"the posterior gives {name!r} shape {tuple(value.shape)}, but the model wants "
            f"{tuple(shape)}; for new groups, pass resample=[{name!r}]. For some of the old "
            "ones, or for many short chains, select or flatten the draws first"
        )

    def runner(self, run: Run, vectorize: bool) -> Runner:
        stored = {n: self.source.example[n] for n in self.stored_names if self.source.size}
        code = [self.model.function, *self.source.code, self.model.call.values]
        return Runner(run, stored, code, "raise", vectorize)

    def warn_of_redrawing(self) -> None:
        """Say where the posterior or the data were not used, although the user may expect it."""
        if not self.source.example:
            return
        structure, sites, order = self.structure, self.structure.sites, list(self.structure.sites)
        known = self.covered | self.resample | structure.with_auxiliaries(self.offered)
        missing = [name for name in structure.names("latent") if name not in known]
        observed = [name for name in structure.names("observed") if name not in self.fixed]
        followed = {parent for name in missing for parent in sites[name].parents}
        forgotten = [name for name in observed if name in followed - self.resample]
        # A latent after the last observation is a forecast, which data could not have informed.
        earlier = (
            set(order[: order.index(observed[-1])] if observed else order) & structure.needed()
        )
        uncovered = [
            n
            for n in missing
            if n in earlier and (not sites[n].has_rows or self._has_training_rows(n))
        ]
        messages = {
            f"{self._extensible} belong to the training rows, and were redrawn from their prior. "
            "Pass them as keep= if these rows begin with the training rows, or as resample= if "
            "they are new": self._extensible,
            f"unobserved sites follow {forgotten}, whose data were drawn afresh. To forecast from "
            "the data, pass those as keep=; otherwise as resample=": forgotten,
            f"the posterior lacks {uncovered}, which were drawn from their prior; pass them as "
            "resample= if that is meant": uncovered,
        }
        for message in filter(messages.get, messages):
            warnings.warn(message, stacklevel=3)


def _informed(model: BoundModel) -> set[str]:
    return model.structure.ancestors(model.structure.names("observed", "fixed", "factor"))


def _enumeration(model: BoundModel, known: Container[str], wanted: list[str]) -> list[_Enumeration]:
    """The step that draws `wanted` latents given a model's data, if there can be one."""
    informed, sites = _informed(model), model.structure.sites
    unknown = [n for n in model.structure.names("latent") if n in informed and n not in known]
    used = [name for name in wanted if name in unknown]
    is_possible = all(sites[name].is_enumerable for name in unknown)
    return [_Enumeration(model, unknown, used)] if used and is_possible else []

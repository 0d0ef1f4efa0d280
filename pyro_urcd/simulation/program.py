"""A model, its arguments and a posterior, as one function that draws every site."""

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from .call import Call
from .dataflow import touched
from .posterior import Posterior, posterior_from
from .rows import Rows, find_rows
from .runner import Runner, Values
from .sites import (
    RETURN,
    Inspector,
    Site,
    as_output,
    fitted_to,
    free,
    is_improper,
    kind_of,
    named_outputs,
)

_ROUNDS_TO_ZERO = (
    torch.distributions.HalfNormal,
    torch.distributions.HalfCauchy,
    torch.distributions.Exponential,
)


class Program:
    """Decides where each site's value comes from, and refuses what cannot be simulated rightly.

    Use it within `isolated` and `seeded`.

    Args:
        resample: Latents to redraw from their conditional prior, though the posterior has them.
        keep: Latents of the training rows to replay all the same.
        targets: The sites to be predicted at new rows; they may be named by a function of the
            inspected sites. Without any, the rows may be the training rows.
        inputs: Arguments known to hold rows.
        data: Conditioned sites that are known to be data, and so are never held.
        replay_all: Says that these are the training rows, whose latents are replayed too.

    Attributes:
        sites: The model's sites in execution order.
        replayed: Latents that come from the posterior.
        held: Sites that `poutine.condition` fixed, and that keep their values.
        doubtful: Latents of the training rows that are redrawn, although these might be those rows.
        observed_arguments: Arguments that hold observations.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        call: Call,
        guide: Any = None,
        posterior_samples: Any = None,
        resample: Collection[str] = (),
        keep: Collection[str] = (),
        targets: Callable[[Mapping[str, Site]], list[str]] | None = None,
        inputs: Collection[str] = (),
        data: Collection[str] = (),
        replay_all: bool = False,
    ) -> None:
        self.model, self.guide = model, guide
        self._inspect_first_that_runs(call, posterior_samples)
        self.targets = targets(self.sites) if targets else []
        latents = [name for name, site in self.sites.items() if site.kind == "latent"]
        observed = [name for name, site in self.sites.items() if site.kind == "observed"]
        for title, names, allowed in (
            ("resample", resample, latents + observed),
            ("keep", keep, latents + observed),
        ):
            if unknown := [name for name in names if name not in allowed]:
                raise ValueError(f"{title} names {unknown}, but the model's sites are {allowed}")
        offered = [name for name in latents if name in self.posterior.example]
        if (guide is not None or posterior_samples is not None) and latents and not offered:
            raise ValueError(
                f"the posterior holds {list(self.posterior.example)}, none of the model's latents "
                f"{latents}"
            )
        self.replayed = {name for name in offered if name not in {*resample, *self.targets, *data}}
        read = {
            parent
            for site in self.sites.values()
            if site.kind != "deterministic"
            for parent in site.parents
        }
        conditioned = {name for name, site in self.sites.items() if site.kind == "conditioned"}
        used = {parent for site in self.sites.values() for parent in site.parents}
        self.held = {
            n for n in conditioned if n in read or (n in used and not self.sites[n].parents)
        } - {*self.targets, *data}
        self._history = {name for name in observed if name in keep}
        self.held |= self._history
        self._data = {
            n: s for n, s in self.sites.items() if n in {*observed, *conditioned} - self.held
        }
        continued = {p for n in latents if n not in offered for p in self.sites[n].parents}
        self._forgotten = [
            n for n in observed if offered and n in continued and n not in {*keep, *resample}
        ]
        self.observed_arguments = [
            n for n, t in self.call.tensors.items() if self.observed_elements(t).any()
        ]
        self.rows: Rows | None = None
        self.doubtful: list[str] = []
        self._amortized = False
        self._kept_axes: dict[str, int | None] = {}
        if (self.replayed and not replay_all) or self.targets:
            outcomes = (
                self.targets
                or list(self._data)
                or [n for n in self.sites if n not in offered]
                or list(self.sites)[-1:]
            )
            self.rows = find_rows(
                model,
                self.call,
                self.sites,
                outcomes,
                self.posterior.example,
                inputs,
                self.observed_arguments,
            )
            self._release_row_latents(keep)
        known = {*offered, *resample, *self.targets}
        self._uncovered = [
            n
            for n in latents
            if offered
            and n in read
            and n not in known
            and not (self.rows and self.rows.owns(n))
            and self._precedes_data(n)
        ]
        self._refuse_wrong_laws()

    def _precedes_data(self, name: str) -> bool:
        """Whether data could have informed a latent; one that follows them is a forecast."""
        order = list(self.sites)
        return not self._data or order.index(name) < max(map(order.index, self._data))

    def _inspect_first_that_runs(self, call: Call, posterior_samples: Any) -> None:
        """Try NumPy data in the default dtype, then in float64, then as they were given."""
        attempts = [(call, False)]
        if call.originals or posterior_samples is not None:
            attempts += [(call.widened(), True), (dataclasses.replace(call, as_given=True), False)]
        errors = []
        for self.call, wide in attempts:
            try:
                self.posterior: Posterior = posterior_from(
                    self.guide, posterior_samples, self.call, wide
                )
                self.inspector = Inspector(self.posterior.example).run(self.model, self.call)
            except Exception as error:
                errors.append(error)
            else:
                self.sites = self.inspector.sites
                return
        raise errors[0]

    @property
    def observed_sites(self) -> list[str]:
        return list(self._data)

    def observed_elements(self, tensor: Tensor) -> Tensor:
        """Which elements of a tensor the model observes."""
        # A small constant in the observation, such as a scale, is not itself observed.
        sources = {
            source
            for site in self._data.values()
            for source in site.data
            if not source.indirect
            and (source.root.numel() >= site.value.numel() or source.positions is not None)
        }
        return touched(sources, tensor)

    def _release_row_latents(self, keep: Collection[str]) -> None:
        """Stop replaying latents that belong to training rows, unless these are those rows."""
        same_rows = False if self.targets else self.posterior.was_trained_on(self.call)
        for name in [name for name in self.sites if name in self.replayed]:
            read = self.posterior.arguments_read(name)
            if self.rows is None or not self.rows.owns(name):
                if self.targets and self.rows and read & set(self.rows.layout.aligned):
                    raise ValueError(
                        f"guide computes {name!r} from the rows, so it changes with them; pass "
                        "its draws as posterior_samples="
                    )
                continue
            fits = fitted_to(self.posterior.example[name], self.sites[name].fn) is not None
            peeks = bool(self.targets) and bool(read & set(self.observed_arguments))
            if fits and read & set(self.rows.layout.aligned) and not peeks:
                self._amortized = True
            elif name in keep:
                self._kept_axes[name] = self.rows.axes.get(name)
            elif not (fits and same_rows):
                self.replayed.remove(name)
                # These may be the training rows; or, in a forecast, those and some more.
                longer = self.sites[name].value.numel() > self.posterior.example[name].numel()
                if not self.targets and (same_rows is None if fits else longer):
                    self.doubtful.append(name)

    def extend(self, name: str, value: Tensor, fn: Any) -> Tensor | None:
        """A kept latent's values for the training rows, followed by prior draws for the rest."""
        axis = self._kept_axes.get(name)
        if axis is None or value.dim() != len(fn.shape()) or value.shape[axis] > fn.shape()[axis]:
            return None
        base = fn.base_dist if isinstance(fn, torch.distributions.Independent) else fn
        if axis >= len(base.batch_shape):  # the new rows would depend on the old ones
            return None
        fresh = fn.sample()
        return torch.cat(
            [
                value.to(fresh),
                fresh.narrow(axis, value.shape[axis], fresh.shape[axis] - value.shape[axis]),
            ],
            axis,
        )

    def refuse_unreadable_arguments(self) -> None:
        """Where a model reads NumPy or pandas itself, its observations cannot be traced."""
        if self.call.as_given and self._data:
            raise ValueError(
                f"the model observes {list(self._data)} and runs only on NumPy or pandas "
                "arguments, so inputs cannot be told from observations; let it take tensors"
            )

    def warn(self) -> None:
        """Say where the posterior was not used although the user may expect it."""
        if self.doubtful:
            warnings.warn(
                f"{self.doubtful} belong to the training rows, and were redrawn from their prior. "
                "Pass them as keep= if these rows are, or begin with, the training rows; or as "
                "resample= if they are new",
                stacklevel=3,
            )
        if self._forgotten:
            warnings.warn(
                f"unobserved sites follow {self._forgotten}, whose data were drawn afresh. To "
                "forecast from the data, pass those as keep=; otherwise as resample=",
                stacklevel=3,
            )
        if self._uncovered:
            warnings.warn(
                f"the posterior lacks {self._uncovered}, which were drawn from their prior; pass "
                "them as resample= if that is meant",
                stacklevel=3,
            )

    def _refuse_wrong_laws(self) -> None:
        settled = self.replayed | self.held
        after_data = False
        roots = {
            id(s.root): s.root for site in self._data.values() for s in site.data if not s.site
        }
        observed = {key: self.observed_elements(root) for key, root in roots.items()}
        for name, site in self.sites.items():
            drawn_parents = sorted(site.parents - settled)
            weighs = (
                site.kind == "factor"
                or name in self.held
                or (site.kind == "observed" and any(s.site and not s.indirect for s in site.data))
            )
            if site.kind == "factor" and not self.replayed:
                # Its value may depend on the draws through Python, where that cannot be seen.
                drawn_parents = drawn_parents or [
                    n for n, s in self.sites.items() if s.kind == "latent"
                ]
            if weighs and drawn_parents:
                remedy = {
                    "factor": "",
                    "observed": ". Or observe the data themselves: Normal(mu, s), obs=y",
                }
                raise ValueError(
                    f"site {name!r} weights {drawn_parents}, which drawing them forward would "
                    "ignore. simulate and distill need a guide or posterior_samples that covers "
                    "them" + remedy.get(site.kind, ". Or fix the site with poutine.do")
                )
            after_data |= name in self._data
            # A prior that is centred on the data, before any is observed, is just that prior.
            if name in self._data or (after_data and site.kind == "latent" and name not in settled):
                for key in observed.keys() & {id(source.root) for source in site.reads}:
                    if (observed[key] & touched(site.reads, roots[key])).any():
                        raise ValueError(
                            f"site {name!r} reads observed data outside obs=, so fresh draws "
                            "would not "
                            "depend on one another as they should. Use the value that pyro.sample "
                            "returns: prev = pyro.sample(f'y_{t}', dist.Normal(a * prev, s), "
                            "obs=y[t])"
                        )

    def draw(
        self, stored: Values, call: Call | None = None, fixed: Values | None = None
    ) -> "Drawing":
        """Run the model once, at `call` or at the original arguments, with some latents `fixed`."""
        latents = self.posterior.draw(stored, call if self._amortized else None)
        return self.run(
            {name: latents[name] for name in self.replayed if name in latents} | (fixed or {}), call
        )

    def run(self, latents: Values, call: Call | None = None) -> "Drawing":
        """Run the model once with these latents set."""
        with Drawing(self, latents) as drawing:
            result = (call or self.call)(self.model)
        drawing.values |= named_outputs(result)
        drawing.laws |= {RETURN: result} if isinstance(result, Distribution) else {}
        return drawing

    def runner(self, run: Callable[[Values], Values], vectorize: bool = True) -> Runner:
        example = (
            {n: self.posterior.example[n] for n in self.replayed} if self.posterior.size else {}
        )
        return Runner(run, example, [self.model, self.guide, self.call.values], vectorize)


class Drawing(Messenger):
    """One run in which observed sites are drawn afresh. It keeps values and distributions."""

    def __init__(self, program: Program, latents: Values) -> None:
        super().__init__()
        self.program, self.latents = program, latents
        self.values: Values = {}
        self.laws: dict[str, Any] = {}

    def _pyro_sample(self, msg: Any) -> None:
        name, program = msg["name"], self.program
        if site_is_subsample(msg) or name in program.held:
            return
        kind = program.sites[name].kind if name in program.sites else kind_of(msg)
        if kind == "factor" and not program.replayed and name not in program.sites:
            raise ValueError(
                f"the factor {name!r} weights some draws, which drawing forward would ignore"
            )
        if kind in ("observed", "conditioned") and msg["is_observed"]:
            free(msg)
        elif kind == "latent" and name in self.latents:
            msg["value"] = fitted_to(self.latents[name], msg["fn"])
            if msg["value"] is None:
                msg["value"] = program.extend(name, self.latents[name], msg["fn"])
            if msg["value"] is None:
                raise ValueError(
                    f"the posterior gives {name!r} shape {tuple(self.latents[name].shape)}, but "
                    f"the model wants {tuple(msg['fn'].shape())}; for new groups, pass "
                    f"resample=[{name!r}]"
                )
        elif kind == "latent" and is_improper(msg["fn"]):
            raise ValueError(
                f"{name!r} has an improper prior, which cannot be drawn from; pass a guide or "
                "posterior_samples"
            )

    def _pyro_post_sample(self, msg: Any) -> None:
        if isinstance(msg["fn"], _ROUNDS_TO_ZERO):
            # One float32 draw in ten million is exactly zero, which no scale may be.
            msg["value"] = msg["value"].masked_fill(
                msg["value"] == 0, torch.finfo(msg["value"].dtype).tiny ** 0.5
            )
        if (
            not site_is_subsample(msg)
            and kind_of(msg) != "factor"
            and (value := as_output(msg["value"])) is not None
        ):
            self.values[msg["name"]], self.laws[msg["name"]] = value, msg["fn"]

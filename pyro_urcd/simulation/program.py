"""A model, its arguments and a posterior, as one function that draws every site."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

from .call import Call
from .dataflow import touched
from .drawing import Drawing, Rules
from .posterior import Posterior, posterior_from
from .rows import Rows, find_rows
from .runner import Runner, Values
from .sites import RETURN, Inspector, Kind, Site, fitted_to, named_outputs


class Program:
    """Decides where each site's value comes from. `pitfalls` checks that this is right.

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
        observed_sites: The other observed or conditioned sites, which are drawn afresh.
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
        latents, observed = self.names_of("latent"), self.names_of("observed")
        for title, names in (("resample", resample), ("keep", keep)):
            if unknown := [name for name in names if name not in latents + observed]:
                raise ValueError(
                    f"{title} names {unknown}, but the model's sites are {latents + observed}"
                )
        offered = [name for name in latents if name in self.posterior.example]
        if (guide is not None or posterior_samples is not None) and latents and not offered:
            raise ValueError(
                f"the posterior holds {list(self.posterior.example)}, none of the model's latents "
                f"{latents}"
            )
        self.replayed = set(offered) - {*resample, *self.targets, *data}
        self.held = (self._pinned() - {*self.targets, *data}) | (set(observed) & set(keep))
        self.observed_sites = [
            n for n in self.names_of("observed", "conditioned") if n not in self.held
        ]
        self.observed_arguments = [
            n for n, t in self.call.tensors.items() if self.observed_elements(t).any()
        ]
        self.rows: Rows | None = None
        self.doubtful: list[str] = []
        self._amortized = False
        if (self.replayed and not replay_all) or self.targets:
            uncovered = [name for name in self.sites if name not in offered]
            outcomes = self.targets or self.observed_sites or uncovered or list(self.sites)[-1:]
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
        axes = {
            name: axis
            for name, axis in (self.rows.axes if self.rows else {}).items()
            if name in keep
        }
        self._rules = Rules(self.sites, self.held, axes, bool(self.replayed))

    def names_of(self, *kinds: Kind) -> list[str]:
        return [name for name, site in self.sites.items() if site.kind in kinds]

    def _pinned(self) -> set[str]:
        """Conditioned sites that act as parameters of later ones, rather than as data."""
        used = {parent for site in self.sites.values() for parent in site.parents}
        read = {
            p for site in self.sites.values() if site.kind != "deterministic" for p in site.parents
        }
        return {
            n
            for n in self.names_of("conditioned")
            if n in read or (n in used and not self.sites[n].parents)
        }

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

    def observed_elements(self, tensor: Tensor) -> Tensor:
        """Which elements of a tensor the model observes."""
        # A small constant in the observation, such as a scale, is not itself observed.
        sources = {
            source
            for site in (self.sites[name] for name in self.observed_sites)
            for source in site.data
            if not source.indirect
            and (source.root.numel() >= site.value.numel() or source.positions is not None)
        }
        return touched(sources, tensor)

    def _release_row_latents(self, keep: Collection[str]) -> None:
        """Stop replaying latents that belong to training rows, unless these are those rows."""
        same_rows = False if self.targets else self.posterior.was_trained_on(self.call)
        steps = set(self.names_of("latent")) & (self.rows.one_each if self.rows else set())
        has_more_steps = bool(steps - self.posterior.example.keys())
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
            elif name not in keep and not (fits and same_rows):
                self.replayed.remove(name)
                # These may be the training rows; or, in a forecast, those and some more.
                longer = self.sites[name].value.numel() > self.posterior.example[name].numel()
                longer |= name in self.rows.one_each and has_more_steps
                if not self.targets and (longer or (fits and same_rows is None)):
                    self.doubtful.append(name)

    def draw(
        self, stored: Values, call: Call | None = None, fixed: Values | None = None
    ) -> Drawing:
        """Run the model once, at `call` or at the original arguments, with some latents `fixed`."""
        latents = self.posterior.draw(stored, call if self._amortized else None)
        return self.run(
            {name: latents[name] for name in self.replayed if name in latents} | (fixed or {}), call
        )

    def run(self, latents: Values, call: Call | None = None) -> Drawing:
        """Run the model once with these latents set."""
        with Drawing(self._rules, latents) as drawing:
            result = (call or self.call)(self.model)
        drawing.values |= named_outputs(result)
        drawing.laws |= {RETURN: result} if isinstance(result, Distribution) else {}
        return drawing

    def runner(self, run: Callable[[Values], Values], vectorize: bool = True) -> Runner:
        example = (
            {n: self.posterior.example[n] for n in self.replayed} if self.posterior.size else {}
        )
        return Runner(run, example, [self.model, self.guide, self.call.values], vectorize)

"""Latents from a guide or from stored draws."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pyro
import torch
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

from ..nn.arrays import as_numbers, narrow_columns, require_finite
from .call import Call, RowLayout
from .runner import Values
from .sites import Inspector


class Posterior:
    """The prior: it supplies no latents.

    Attributes:
        example: One draw of every latent that it has.
        size: The number of stored draws, if there are any.
    """

    example: Values = {}  # noqa: RUF012
    size: int | None = None

    def schedule(self, num_draws: int, names: Collection[str]) -> Callable[[slice], Values]:
        """The stored values for each range of `num_draws` runs."""
        return lambda _: {}

    def draw(self, stored: Values, call: Call | None = None) -> Values:
        """The latents of one run. An amortized guide is given `call`."""
        return stored

    def arguments_read(self, name: str) -> set[str]:
        """The arguments that a latent's value depends on."""
        return set()

    def was_trained_on(self, call: Call) -> bool | None:
        """Whether these are the training arguments, or None if that is unknown."""
        return None


class StoredDraws(Posterior):
    """Draws such as `MCMC.get_samples()` gives."""

    def __init__(self, samples: Mapping[str, Any], wide: bool) -> None:
        self.samples = {}
        for name, value in samples.items():
            title = f"posterior_samples[{name!r}]"
            tensor = as_numbers(title, value).detach()
            require_finite(tensor, title)
            convert = tensor.is_floating_point() and not isinstance(value, Tensor) and not wide
            self.samples[name] = narrow_columns(tensor) if convert else tensor
        sizes = {name: len(value) if value.dim() else 0 for name, value in self.samples.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise ValueError(
                "posterior_samples must hold the same, positive number of draws of each site, "
                f"got {sizes}"
            )
        self.size = max(sizes.values())
        self.example = {name: value[0] for name, value in self.samples.items()}
        self._queue = torch.empty(0, dtype=torch.long)

    def schedule(self, num_draws: int, names: Collection[str]) -> Callable[[slice], Values]:
        """In order if the numbers agree; otherwise shuffled, with each draw used equally often."""
        size = self.size or 0
        order = torch.arange(size)
        if num_draws != size:
            rounds = -(-(num_draws - len(self._queue)) // size)
            if rounds > 0:
                self._queue = torch.cat(
                    [self._queue, torch.rand(rounds, size).argsort(1).flatten()]
                )
            order, self._queue = self._queue[:num_draws], self._queue[num_draws:]
        return lambda part: {name: self.samples[name][order[part]] for name in names}


class Guide(Posterior):
    """A trained guide."""

    def __init__(self, guide: Callable[..., Any], call: Call) -> None:
        if getattr(guide, "prototype_trace", True) is None:
            raise ValueError(
                "guide has never run: train it, or call it once with its training arguments if "
                "its parameters were loaded"
            )
        self.guide, self.call = guide, call
        store = pyro.get_param_store()
        known = set(store.keys())
        with pyro.poutine.trace(param_only=True) as touched:
            try:
                self._inspector = Inspector(keep_data=True).run(guide, call)
            except Exception:
                sizes = {
                    n
                    for site in touched.trace.nodes.values()
                    for n in getattr(site.get("value"), "shape", ())
                }
                if not self._run_at_training_size(sorted(sizes, reverse=True)):
                    raise
        # A module keeps its own parameters; a bare `pyro.param` would start again, untrained.
        if lost := [
            n
            for n, p in store.named_parameters()
            if n not in known and not isinstance(p, nn.Parameter)
        ]:
            raise ValueError(
                f"guide's parameters {lost} are not in the parameter store, so it is untrained; "
                "was pyro.clear_param_store() called after training?"
            )
        sites = self._inspector.sites
        self.example = {n: s.value for n, s in sites.items() if s.kind == "latent"}

    def _run_at_training_size(self, sizes: list[int]) -> bool:
        """A guide with parameters for each training row runs only on that many rows."""
        given = self.call
        for length in dict.fromkeys(len(tensor) for tensor in given.tensors.values()):
            layout = RowLayout(
                length, tuple(n for n, t in given.tensors.items() if len(t) == length)
            )
            for size in sizes:
                self.call = layout.resize(given, size)
                try:
                    self._inspector = Inspector(keep_data=True).run(self.guide, self.call)
                except Exception:
                    continue
                return True
        return False

    def draw(self, stored: Values, call: Call | None = None) -> Values:
        with pyro.poutine.trace() as tracer:
            (call or self.call)(self.guide)
        nodes = tracer.trace.nodes
        return {
            n: nodes[n]["value"]
            for n in nodes
            if nodes[n]["type"] == "sample" and not site_is_subsample(nodes[n])
        }

    def arguments_read(self, name: str) -> set[str]:
        roots = {id(s.root) for s in self._inspector.ancestry(self._inspector.sites[name].reads)}
        return {argument for argument, tensor in self.call.tensors.items() if id(tensor) in roots}

    def was_trained_on(self, call: Call) -> bool | None:
        trace = getattr(self.guide, "prototype_trace", None)
        if trace is None or "_INPUT" not in trace.nodes:
            return None
        first = trace.nodes["_INPUT"]
        trained = dict(zip(call.values, first["args"], strict=False)) | first["kwargs"]
        pairs = [
            (t, trained[n]) for n, t in call.tensors.items() if isinstance(trained.get(n), Tensor)
        ]
        return (
            all(a.shape == b.shape and torch.allclose(a.to(b), b, 0, 0, True) for a, b in pairs)
            if pairs
            else None
        )


def posterior_from(guide: Any, posterior_samples: Any, call: Call, wide: bool) -> Posterior:
    if guide is not None and posterior_samples is not None:
        raise ValueError("pass guide or posterior_samples, not both")
    if guide is not None:
        return Guide(guide, call)
    return (
        Posterior()
        if posterior_samples is None
        else StoredDraws(getattr(posterior_samples, "samples", posterior_samples), wide)
    )

"""Where latents come from: the prior, stored draws or a guide."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.poutine.guide import GuideMessenger
from torch import Tensor, nn

from ..data.arrays import as_numbers, narrow_columns, require_finite
from ..execution.vmap import Values
from ..internals import training_arguments
from ..model import BoundModel, ModelStructure
from ..model.call import Call, Model
from ..model.handler import Handler
from ..model.structure import select_rows


class LatentSource:
    """The prior, which supplies no latents. Use any source within `isolated`.

    Attributes:
        example: One draw of every latent that it has.
        size: The number of stored draws, if there are any, in `num_chains` equal runs.
        trained_on: The arguments that it was fitted to, if they are known.
        has_outcomes: Whether it also draws unobserved outcomes, as a messenger guide does.
        code: The user's objects that run in each draw.
    """

    def __init__(self) -> None:
        self.example: Values = {}
        self.size: int | None = None
        self.num_chains = 1
        self.trained_on: Call | None = None
        self.has_outcomes = False
        self.code: list[object] = []

    @property
    def is_prior(self) -> bool:
        return not self.example and not self.code

    def match(self, model: BoundModel) -> None:
        """Adapt to the sites of the model that it is to serve."""

    def schedule(self, num_draws: int, names: Collection[str]) -> Callable[[slice], Values]:
        """The stored values for each range of `num_draws` runs."""
        return lambda _: {}

    def draw(self, stored: Values, call: Call | None = None) -> Values:
        """The latents of one run. An amortized guide is given `call`."""
        return stored

    def arguments_read(self, name: str) -> set[str]:
        """The arguments that a latent's value depends on."""
        return set()

    def follows_rows(self, name: str, rows: Collection[str]) -> bool:
        """Whether it gives the latent one more row when these arguments get one."""
        return False


class StoredDraws(LatentSource):
    """Draws such as `MCMC.get_samples()` gives, perhaps grouped by chain."""

    def __init__(self, samples: Mapping[str, Any]) -> None:
        super().__init__()
        if not hasattr(samples, "items"):
            raise TypeError(
                f"posterior_samples must be a dict of draws, got {type(samples).__name__}"
            )
        self.originals, self.samples = {}, {}
        for name, value in samples.items():
            title = f"posterior_samples[{name!r}]"
            tensor = self.originals[name] = as_numbers(title, value).detach()
            require_finite(tensor, title)
            is_converted = tensor.is_floating_point() and not isinstance(value, Tensor)
            self.samples[name] = narrow_columns(tensor) if is_converted else tensor
        sizes = {name: len(value) if value.dim() else 0 for name, value in self.samples.items()}
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise ValueError(
                "posterior_samples must hold the same, positive number of draws of each site, "
                f"got {sizes}"
            )
        self._use(self.samples)
        self._queue = torch.empty(0, dtype=torch.long)

    def _use(self, samples: Values) -> None:
        self.samples, self.size = samples, len(next(iter(samples.values())))
        self.example = {name: value[0] for name, value in samples.items()}

    def match(self, model: BoundModel) -> None:
        sites, samples = model.structure.sites, dict(self.samples)
        own = [name for name in samples if name in sites]
        for name in own:
            if model.example[name].dtype == torch.float64:
                samples[name] = self.originals[name].double()
        leading = {samples[name].shape[:2] for name in own}
        has_spare_axis = all(samples[name].dim() > len(sites[name].shape) + 1 for name in own)
        # Chains are long and few, unlike the draws of a site that has the wrong shape.
        if (
            has_spare_axis
            and len(leading) == 1
            and max(len(samples[own[0]]), 2) <= leading.pop()[1]
        ):
            self.num_chains = len(samples[own[0]])
            samples = {name: samples[name].flatten(0, 1) for name in own}
        self._use(samples)

    def schedule(self, num_draws: int, names: Collection[str]) -> Callable[[slice], Values]:
        """In order if the numbers agree; otherwise shuffled, with each draw used equally often."""
        size = self.size or 0
        order = torch.arange(size)
        if num_draws != size:
            rounds = max(-(-(num_draws - len(self._queue)) // size), 0)
            queue = torch.cat([self._queue, torch.rand(rounds, size).argsort(1).flatten()])
            order, self._queue = queue[:num_draws], queue[num_draws:]
        return lambda part: {name: self.samples[name][order[part]] for name in names}


class GuideDraws(LatentSource):
    """A trained guide."""

    def __init__(self, guide: Model, call: Call) -> None:
        super().__init__()
        if getattr(guide, "prototype_trace", True) is None:
            raise ValueError(
                "guide has never run: train it, or call it once with its training arguments if "
                "its parameters were loaded"
            )
        store = pyro.get_param_store()
        known = set(store.keys())
        self.guide = _inspected(guide, call)
        self.draw({})
        # A module keeps its own parameters; a bare `pyro.param` would start again, untrained.
        new = {name: value for name, value in store.named_parameters() if name not in known}
        if lost := [name for name, value in new.items() if not isinstance(value, nn.Parameter)]:
            raise ValueError(
                f"guide's parameters {lost} are not in the parameter store, so it is untrained; "
                "was pyro.clear_param_store() called after training?"
            )
        self.example = {n: self.guide.example[n] for n in self.guide.structure.names("latent")}
        self.code, self.has_outcomes = [guide], isinstance(guide, GuideMessenger)

    def draw(self, stored: Values, call: Call | None = None) -> Values:
        return self.guide.run({}, call, recorded=self.example).values

    def arguments_read(self, name: str) -> set[str]:
        structure = self.guide.structure
        sites = (structure.sites[site] for site in {name, *structure.ancestors([name])})
        return {argument for site in sites for argument in site.arguments}

    def follows_rows(self, name: str, rows: Collection[str]) -> bool:
        call = self.guide.call
        size = max((len(call.tensors.get(argument, ())) for argument in rows), default=0)
        try:
            grown = self.draw({}, select_rows(call, rows, torch.arange(size + 1) % size))
        except Exception:
            return False
        return grown[name].shape != self.example[name].shape


def _inspected(guide: Model, call: Call) -> BoundModel:
    """A guide with parameters for each training row runs only on that many rows."""
    try:
        return BoundModel.inspect(guide, call, thorough=False, rows=False)
    except Exception as error:
        with pyro.poutine.trace(param_only=True) as tracer, contextlib.suppress(Exception):
            Handler().run(guide, call)
        sizes = {size for site in tracer.trace.nodes.values() for size in site["value"].shape}
        for length in {len(tensor) for tensor in call.tensors.values()}:
            names = [name for name, tensor in call.tensors.items() if len(tensor) == length]
            for size in sorted(sizes, reverse=True):
                with contextlib.suppress(Exception):
                    resized = select_rows(call, names, torch.arange(size) % length)
                    return BoundModel.inspect(guide, resized, thorough=False, rows=False)
        raise error


def latent_source(model: Model, call: Call, guide: Model | None, samples: Any) -> LatentSource:
    """`samples` may be a dict of draws, a `Posterior`, or an MCMC that has run."""
    if guide is not None and samples is not None:
        raise ValueError("pass guide or posterior_samples, not both")
    source = LatentSource()
    if guide is not None:
        source = GuideDraws(guide, call)
    elif isinstance(samples, pyro.infer.MCMC):
        source = StoredDraws(samples.get_samples())
        source.num_chains = samples.num_chains
    elif samples is not None:
        source = StoredDraws(getattr(samples, "samples", samples))
        source.num_chains = samples.num_chains if hasattr(samples, "samples") else 1
    if arguments := training_arguments(samples if guide is None else guide):
        source.trained_on = Call.bind(model, *arguments)
    elif isinstance(fitted := getattr(samples, "model", None), BoundModel):
        source.trained_on = fitted.call
    elif getattr(guide, "is_amortized", False):
        source.trained_on = call
    return source


def call_like(
    samples: Any, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Call:
    """A model's arguments, with frames' columns as a `Posterior`'s model had them."""
    call, structure = Call.bind(model, args, kwargs), getattr(samples, "structure", None)
    if not isinstance(structure, ModelStructure):
        return call
    values = [(n, structure.ordered(n, v)) for n, v in (call.values | call.originals).items()]
    return Call.bind(model, [value for _, value in values[: len(args)]], dict(values[len(args) :]))

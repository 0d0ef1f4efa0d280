"""`LogJoint`: a model's density for one data set, at many points at once."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import pyro
import torch
from pyro.distributions import TorchDistribution
from torch import Tensor

from .. import internals
from ..execution.precision import DoublePrecision
from ..execution.runner import Runner, first_success
from ..execution.vmap import Run, Values
from .bound import BoundModel
from .call import Call
from .enumeration import draw_given_data, summed_log_density
from .handler import Handler
from .latents import LatentSpace

_TOTAL = ()  # a key that no site can have


class LogJoint:
    """`z ↦ log p(decode(z), data) + log |J(z)|` on vectors `(K, D)`, with gradients by autograd.

    Where the model fails numerically or gives NaN, the density is zero. Other errors are raised.

    Args:
        space: The latents that vary.
        summed: Discrete latents to sum out.

    Attributes:
        call: The model's arguments.
        given: Data by site name, the values of other latents, and the indices of subsamples.
        subsampled: Whether plates are subsampled as the model says, rather than whole.
    """

    def __init__(self, model: BoundModel, space: LatentSpace, summed: Collection[str] = ()) -> None:
        self.model, self.space, self.summed = model, space, summed
        self.call, self.subsampled, self.is_double = model.call, False, False
        self.given: Values = {}
        self.runners: dict[object, Runner] = {}

    def at(self, call: Call, given: Values, subsampled: bool = False) -> "LogJoint":
        """The same model with other data. What is known of how to run it is shared."""
        other = copy.copy(self)
        other.call, other.subsampled = call, subsampled
        other.given = {name: value for name, value in given.items() if name not in self.space.sites}
        return other

    def in_float64(self) -> "LogJoint":
        """The density in double precision throughout, and zero for any parameter out of bounds."""
        other = copy.copy(self)
        other.space, other.is_double = self.space.in_float64(), True
        return other

    def _precision(self) -> Any:
        return DoublePrecision() if self.is_double else contextlib.nullcontext()

    @property
    def runner(self) -> Runner:
        """The runner of the density, once that has been evaluated."""
        return self.runners[self._key("density")]

    def _key(self, job: object) -> object:
        return job, self.is_double, self.subsampled, *(own.shape for own in self.given.values())

    def __call__(self, vectors: Tensor, plate: str | None = None) -> Tensor:
        """The log-density `(K,)`; or each row's `(K, rows)`, at `(K, rows, D)` in a plate."""

        def run(inputs: Values) -> Values:
            log_jacobians: list[Tensor] = []
            options = self._options(log_jacobians)
            if self.summed:
                total = summed_log_density(self.model, inputs | self.given, self.summed, options)
            elif plate is None:
                own = self.model.run(
                    inputs | self.given, scored=None, strict=self.is_double, **options
                )
                total = sum((term.weighted().sum() for term in own.terms.values()), torch.zeros(()))
                if own.conditions:
                    total = total.where(
                        functools.reduce(torch.logical_and, own.conditions), -torch.inf
                    )
            else:
                total = self._by_row(
                    self.model.run(inputs | self.given, scored=None, **options), plate
                )
            return {_TOTAL: sum((part.sum() for part in log_jacobians), total)}

        space = self.space
        inputs, log_jacobians = (
            space.decode(vectors) if space.is_static else (space.split(vectors), {})
        )
        total = self._map("density", run, inputs or {_TOTAL: vectors})[_TOTAL]
        total = sum((j.reshape(*total.shape, -1).sum(-1) for j in log_jacobians.values()), total)
        return total.where(total < torch.inf, -torch.inf)

    def _by_row(self, handler: Handler, plate: str) -> Tensor:
        """For each row of a plate, the terms within it, without the plate's scaling."""
        total = torch.zeros(())
        for term in handler.terms.values():
            for frame in (frame for frame in term.frames if frame.name == plate):
                rows = term.weighted().movedim(frame.dim, 0).reshape(frame.size, -1).sum(1)
                total = total + rows * frame.size / (frame.full_size or frame.size)
        return total

    def _options(self, log_jacobians: list[Tensor] | None = None, **more: Any) -> dict[str, Any]:
        """The handler's options. Given a list, latents whose supports move are decoded."""

        def decode(name: str, fn: TorchDistribution, value: Tensor) -> Tensor:
            if name in self.space.sites and log_jacobians is not None:
                value, log_jacobian = self.space.decode_site(name, value, fn)
                log_jacobians.append(log_jacobian)
            return value

        minibatches = None if self.subsampled else self.model.structure.minibatches
        convert = None if self.space.is_static else decode
        return {
            "call": self.call,
            "minibatches": minibatches,
            "recorded": (),
            "convert": convert,
        } | more

    def decode(self, vectors: Tensor) -> tuple[Values, Tensor]:
        """Stacked latents in their supports, and the log-Jacobian `(K,)`."""
        values, log_jacobians = self.decode_sites(vectors)
        parts = (part.reshape(len(vectors), -1).sum(1) for part in log_jacobians.values())
        return values, sum(parts, vectors.new_zeros(len(vectors)))

    def decode_sites(self, vectors: Tensor) -> tuple[Values, Values]:
        """Stacked latents, each with its log-Jacobian in the site's batch shape."""
        if self.space.is_static:
            return self.space.decode(vectors)

        def convert(name: str, fn: TorchDistribution, free: Values, result: Values) -> Tensor:
            result[name], result[_TOTAL, name] = self.space.decode_site(name, free[name], fn)
            return result[name]

        values = self.through_model("decode", self.space.split(vectors), convert)
        return values, {name: values.pop((_TOTAL, name)) for name in self.space.sites}

    def encode(self, values: Values) -> Tensor:
        """Stacked latents as vectors."""
        if self.is_double:
            values = {
                n: own.double() if own.is_floating_point() else own for n, own in values.items()
            }
        if self.space.is_static:
            vectors = self.space.encode(values)
            return vectors.double() if self.is_double else vectors

        def convert(name: str, fn: TorchDistribution, own: Values, result: Values) -> Tensor:
            result[name] = self.space.encode_site(name, own[name], fn)
            return own[name]

        latents = {name: values[name] for name in self.space.sites}
        return self.space.join(self.through_model("encode", latents, convert))

    def through_model(self, job: str, values: Values, convert: Callable[..., Tensor]) -> Values:
        """Convert each latent with the distribution that it has, given the earlier ones.

        `convert` gets a site's name, its distribution, one row of `values`, and a dict for its
        results. It returns the value with which the model goes on.
        """

        def run(inputs: Values) -> Values:
            result: Values = {}
            options = self._options(last=list(self.space.sites)[-1])
            options["convert"] = lambda n, fn, v: (
                convert(n, fn, inputs, result) if n in inputs else v
            )
            self.model.run(inputs | self.given, **options)
            return result

        return self._map(job, run, values)

    def derive(self, latents: Values, names: Sequence[str]) -> Values:
        """The values of these sites, in order, at stacked latents. Other latents are drawn."""

        def run(inputs: Values) -> Values:
            options = self._options(recorded=names, last=names[-1])
            values = self.model.run(inputs | self.given, **options).values
            return {name: values[name] for name in names if name in values}

        return self._map(("derive", *latents, *names), run, latents) if names else {}

    def draw_summed(self, latents: Values, size: int) -> Values:
        """The discrete latents that are summed out, drawn given the data and stacked latents."""

        def run(inputs: Values) -> Values:
            given = inputs | self.given
            return draw_given_data(self.model, given, self.summed, call=self.call)

        return (
            self._map("summed", run, latents or {_TOTAL: torch.zeros(size)}) if self.summed else {}
        )

    def draw_prior(self, fallback: Tensor) -> Tensor:
        """A draw of the prior for each row of `fallback`, which serves latents with flat priors."""
        improper = [name for name, site in self.space.sites.items() if site.is_improper]
        values = self.decode(fallback)[0] if improper else {}
        flat = {name: values[name] for name in improper}
        return self.encode(self.derive({_TOTAL: fallback, **flat}, list(self.space.sites)))

    def pointwise(self, latents: Values, terms: Mapping[str, Sequence[str]]) -> Values:
        """Sites' log-densities at stacked latents: unscaled, and NaN where masked out.

        Args:
            terms: For each site, the discrete latents of its rows to sum out.
        """
        summed = [name for names in terms.values() for name in names]
        nesting = self.model.structure.plate_nesting
        model = pyro.poutine.enum(self.model.run, -1 - nesting) if summed else self.model.run

        def run(inputs: Values) -> Values:
            options = self._options(scored=[*terms, *summed], summed=summed)
            handler, result = model(inputs | self.given, **options), {}
            for name, own in terms.items():
                term = handler.terms[name]
                result[name] = sum((handler.terms[k].log_prob for k in own), term.log_prob)
                if own:
                    shape = self.model.structure.sites[name].batch_shape
                    result[name] = result[name].reshape(-1, *shape).logsumexp(0)
                for mask in (term.mask, internals.own_mask(handler.laws[name])):
                    if mask is not None and torch.as_tensor(mask).dim() <= result[name].dim():
                        result[name] = torch.where(torch.as_tensor(mask), result[name], torch.nan)
            return result

        inputs = {name: value for name, value in latents.items() if name not in summed}
        return self._map(
            ("pointwise", *terms), run, {_TOTAL: next(iter(latents.values()))} | inputs
        )

    def _map(self, job: object, run: Run, inputs: Values) -> Values:
        key = self._key(job)
        needs_gradient = any(value.requires_grad for value in inputs.values())
        with self.model.running(), torch.set_grad_enabled(needs_gradient), self._precision():
            if key not in self.runners:
                self.runners[key] = self._runner(run, inputs)
            return self.runners[key](run, inputs)

    def _runner(self, run: Run, inputs: Values) -> Runner:
        """A runner needs one point at which the model runs, so the first few are tried in turn."""
        rows = itertools.cycle(range(len(next(iter(inputs.values())))))

        def attempt() -> Runner:
            row = next(rows)
            example = {name: value[row].detach() for name, value in inputs.items()}
            return Runner(run, example, [self.model.function], "nan", self.model.vectorize)

        with torch.no_grad():
            return first_success(attempt)

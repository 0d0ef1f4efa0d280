"""`BoundModel`: a model with its arguments and its structure."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor

from .. import internals
from ..data.arrays import as_numbers
from ..execution.isolation import unchecked
from ..execution.runner import Runner, first_success
from ..execution.vmap import Values
from .call import Call, Model
from .handler import Handler
from .probes import Rerun, follow_bounds, probe_numbers
from .roles import Roles
from .rows import ROW_ROLES, likely_outcomes, with_plated_rows, with_rows
from .structure import ModelStructure, Names
from .tracing import Tracer


@dataclass(frozen=True, eq=False)
class BoundModel:
    """A model, the arguments in the form that it runs on, and what both were taken to be.

    Attributes:
        example: Every site's value in one run, with the data as they are.
        laws: Every site's distribution in that run.
        vectorize: False if the user forbade vmap.
        allowance: If runs are costly, how many the user allowed. No later call makes more unasked.
    """

    function: Model
    call: Call
    structure: ModelStructure
    example: Values
    laws: Mapping[str, Any]
    vectorize: bool = True
    allowance: int | None = None

    @classmethod
    def inspect(
        cls,
        function: Model,
        call: Call,
        roles: Mapping[str, str] | None = None,
        *,
        known: Values | None = None,
        targets: Callable[[ModelStructure], list[str]] | None = None,
        thorough: bool = True,
        rows: bool = True,
        subsampled: bool = False,
    ) -> "BoundModel":
        """Find the structure, by running the model a few times.

        Args:
            roles: Roles that the user gave.
            known: Values of latents at which to run; others are drawn from their prior.
            targets: Names the sites whose rows count; by default, the model's outcomes.
            thorough: Whether to try each density, and plain numbers that cannot be data.
            rows: Whether to find the rows.
            subsampled: Whether to leave plates subsampled, where the whole may be too large.
        """
        roles = roles or {}
        with unchecked(function):
            call, trace = _trace_any_variant(function, call, known or {})
            minibatches = _minibatches(trace, call)
            if trace.subsamples.keys() - minibatches and not subsampled:
                trace = _trace(function, call, trace.known, minibatches)
            rerun = Rerun(function, trace, None if subsampled else minibatches)
            follow_bounds(trace, call, rerun)
            numbers = probe_numbers(trace, call, rerun, thorough)
            structure = Roles(call, trace, roles, numbers).structure(minibatches, thorough)
            guesses = [targets(structure)] if targets else likely_outcomes(structure)
            for outcomes in filter(None, guesses if rows else []):
                if not any(site.rows for site in structure.sites.values()):
                    structure = with_rows(structure, call, trace, rerun, outcomes, roles)
        if rows:
            unexplained = [] if any(site.rows for site in structure.sites.values()) else guesses[0]
            structure = with_plated_rows(structure, call, unexplained, roles)
        pinned = [
            name
            for name in call.values
            if roles.get(name) in ROW_ROLES and name not in structure.names("latent")
        ]
        if rows and (stray := [name for name in pinned if not structure.arguments[name].has_rows]):
            raise ValueError(f"{stray} cannot be row-aligned: none of {guesses[0]} has those rows")
        return cls(function, call, structure, trace.values, trace.laws)

    @classmethod
    def restore(
        cls, function: Model, call: Call, structure: ModelStructure, latents: Values
    ) -> "BoundModel":
        """Bind a model to a recorded structure, with one run at these latents."""
        sites = structure.sites.values()
        subsampled = [plate for site in sites if site.is_scaled for plate in site.plates]
        with unchecked(function):
            trace = first_success(lambda: Tracer(latents, subsampled).run(function, call))
        return cls(function, call, structure, trace.values, trace.laws)

    @property
    def latents(self) -> Values:
        """The example's values of the latents."""
        return {name: self.example[name] for name in self.structure.names("latent")}

    def at(self, call: Call, data: Values) -> "BoundModel":
        """The model at other arguments and data, with latents of the same shapes."""
        with self.running():
            run = self.run(self.latents | data, call)
        return replace(self, call=call, example=run.values, laws=run.laws)

    def running(self) -> AbstractContextManager[None]:
        return unchecked(self.function)

    def run(self, given: Values, call: Call | None = None, **options: Any) -> Handler:
        """One run under a `Handler`, here or at another call. Plates are whole by default."""
        options.setdefault("minibatches", self.structure.minibatches)
        # Under vmap every run takes the path that was traced.
        copies = (
            self.structure.edits_values
            or not internals.under_transform()
            or torch.is_inference_mode_enabled()
        )
        return Handler(given, copies=copies, **options).run(self.function, call or self.call)

    def with_path(self, vectorize: bool = True) -> "BoundModel":
        """The model, with its structure saying whether it runs under vmap."""
        sites = self.structure.sites
        flat = {name: self.example[name] for name, site in sites.items() if site.is_improper}

        def run(given: Values) -> Values:
            kept = self.structure.names("fixed", "deterministic")
            return self.run(given, kept=kept).values

        with self.running():
            runner = Runner(run, flat, [self.function, self.call.values], "nan", vectorize)
        return replace(self.with_obstacle(runner.obstacle), vectorize=vectorize)

    def with_obstacle(self, obstacle: str | None) -> "BoundModel":
        return replace(self, structure=replace(self.structure, obstacle=obstacle))

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> Call:
        """Other arguments, in the form of these: columns by name, and numbers of the same type."""
        call, conformed = Call.bind(self.function, args, kwargs), {}
        for name, value in (call.values | call.originals).items():
            like = self.call.values.get(name)
            if isinstance(like, Tensor) and (name in call.originals or name in call.numbers):
                tensor = as_numbers(name, self.structure.ordered(name, value))
                conformed[name] = tensor.to(like.device, _wider(like.dtype, tensor.dtype))
            elif name in call.originals and like is not None:
                conformed[name] = value
        originals = {n: self.structure.ordered(n, v) for n, v in call.originals.items()}
        originals = {n: v for n, v in originals.items() if n in self.call.originals}
        return Call(call.values | conformed, call.num_positional, originals, self.call.as_given)


def _wider(trained: torch.dtype, given: torch.dtype) -> torch.dtype:
    """The trained type, unless that is for whole numbers and these may not be."""
    is_lossy = given.is_floating_point and not trained.is_floating_point
    return torch.get_default_dtype() if is_lossy else trained if trained != torch.bool else given


def _trace(function: Model, call: Call, known: Mapping[str, Tensor], minibatches: Any) -> Tracer:
    return first_success(lambda: Tracer(known, minibatches, follow=True).run(function, call))


def _trace_any_variant(function: Model, call: Call, known: Values) -> tuple[Call, Tracer]:
    errors = []
    for variant in call.variants():
        try:
            return variant, _trace(function, variant, known, None)
        except Exception as error:
            errors.append(error)
    if isinstance(errors[0], AttributeError) and _is_deterministic_call(errors[0]):
        raise TypeError(
            "pyro.deterministic needs a tensor; write "
            "pyro.deterministic(name, torch.as_tensor(value))"
        ) from errors[0]
    raise errors[0]


def _is_deterministic_call(error: BaseException) -> bool:
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_code is pyro.deterministic.__code__ for frame, _ in frames)


def _minibatches(trace: Tracer, call: Call) -> Names:
    """The subsampled plates whose indices go unused, as the arguments are the batch already."""
    if not trace.subsamples:
        return ()
    sources = trace.flow.escaped.union(*(node.reads | node.data for node in trace.nodes.values()))
    roots = {id(source.root) for source in sources}
    sizes = {size for value in call.tensors.values() for size in value.shape}
    return tuple(
        name
        for name, indices in trace.subsamples.items()
        if id(indices) not in roots and len(indices) in sizes
    )

"""An inference problem as a model states it: what is observed, what is latent, and how to draw."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from ..seeding import draw_seed, seeded
from ..simulation.call import Call
from ..simulation.dataflow import touched
from ..simulation.pitfalls import refuse_unreadable_arguments, refuse_wrong_laws
from ..simulation.program import Program
from ..simulation.runner import Job, Resources, Runner, Values
from ..simulation.sites import isolated
from . import coding
from .density import Density, Scoring, unvalidated


class _Done(Exception):
    """Ends a run once every latent has its value, before a costly simulator starts."""


class Problem:
    """The sites of a model at example arguments.

    Attributes:
        observed: The observed sites, in execution order.
        latents: The latent sites to be inferred.
        has_density: Whether importance weights can be computed.
        is_static: Whether the latents' supports are the same in every run.
    """

    def __init__(
        self,
        model: Callable[..., Any],
        call: Call,
        observed: Collection[str],
        wanted: Collection[str],
        arguments_vary: bool,
    ) -> None:
        self.model, self.call, self.arguments_vary = model, call, arguments_vary
        with self.running(call):
            self.program = program = refuse_wrong_laws(_program(model, call, observed))
        self.call, self.sites = program.call, program.sites
        if unknown := [name for name in observed if name not in self.sites]:
            raise ValueError(f"observed names {unknown}, but the model has {list(self.sites)}")
        self.observed = [
            name
            for name, site in self.sites.items()
            if name in observed
            or (site.kind in ("observed", "conditioned") and name not in program.held)
            or (site.kind == "deterministic" and name in self._unread_arguments())
        ]
        if not self.observed:
            raise ValueError(
                "the model observes nothing at these arguments; pass example data to its obs=, "
                "or name sites with observed="
            )
        everything = [n for n, s in self.sites.items() if s.kind == "latent" and n not in observed]
        if unknown := [name for name in wanted if name not in everything]:
            raise ValueError(
                f"sites names {unknown}, but the model's latent sites are {everything}"
            )
        self.latents = [name for name in everything if name in (wanted or everything)]
        if not self.latents:
            raise ValueError("the model has no latent site to infer")
        scorable = all(self.sites[name].has_density for name in everything + self.observed)
        self.has_density = scorable and self.latents == everything
        self.is_static = not any(self._support_moves(name) for name in self.latents)
        self._refuse_unsupported()
        self._densities: dict[Any, Density] = {}
        self._runners: dict[str, Runner] = {}

    @contextlib.contextmanager
    def running(self, call: Call) -> Iterator[None]:
        with isolated(call, self.model), unvalidated():
            yield

    def _unread_arguments(self) -> list[str]:
        """A simulator's data may be passed in an argument named like its deterministic site."""
        read = {id(s.root) for site in self.sites.values() for s in site.reads}
        return [n for n, v in self.call.values.items() if v is not None and id(v) not in read]

    def _support_moves(self, name: str) -> bool:
        support = coding.element_support(self.sites[name].fn.support)
        if (
            support.is_discrete
            and not hasattr(support, "lower_bound")
            and support is not dist.constraints.one_hot
        ):
            raise ValueError(
                f"{name!r} has the discrete support {support}, which amortize cannot propose"
            )
        sources = self.sites[name].bounds
        parents = {source.site for source in sources if source.site} - self.program.held
        if missing := sorted(parents - set(self.latents)):
            raise ValueError(
                f"the support of {name!r} depends on {missing}, so sites must include them"
            )
        arguments = (
            {id(value) for value in self.call.values.values()} if self.arguments_vary else set()
        )
        return bool(parents) or any(id(source.root) in arguments for source in sources)

    def _refuse_unsupported(self) -> None:
        data = [self.call.values[name] for name in self.program.observed_arguments]
        for name, site in self.sites.items():
            if site.kind == "latent" and any(
                (touched(site.reads, d) & self.program.observed_elements(d)).any() for d in data
            ):
                raise ValueError(
                    f"the prior of {name!r} is computed from the data, so it would differ for "
                    "each data set; compute that number outside the model"
                )
            if site.is_reweighted and name in self.observed:
                raise ValueError(
                    f"{name!r} is masked or scaled, which simulating the model would ignore; pass "
                    "only the entries that are observed"
                )
        refuse_unreadable_arguments(self.program)

    def _runner(self, job: str, run: Callable[[Values], Values], example: Values) -> Runner:
        if job not in self._runners:
            self._runners[job] = Runner(run, example, [self.model, self.call.values])
        return self._runners[job]

    def _draw(self, call: Call) -> Callable[[Values], Values]:
        program, latents, observed = self.program, self.latents, self.observed

        def run(_: Values) -> Values:
            drawing = program.run({}, call)
            encoded = {n: coding.encode(drawing.laws[n], drawing.values[n]) for n in latents}
            return encoded | {name: drawing.values[name] for name in observed}

        return run

    @property
    def simulator(self) -> Runner:
        with self.running(self.call):
            return self._runner("draw", self._draw(self.call), {})

    def simulate(
        self, calls: Sequence[tuple[Call, int]], resources: Resources = Resources()
    ) -> list[Values]:
        """So many draws at each call, of encoded latents and observed sites; NaN on failure."""
        runner, seed = self.simulator, draw_seed()
        with self.running(self.call):
            if runner.vectorized and resources.folder is None:
                results = [runner.apply(self._draw(call), {}, size) for call, size in calls]
            else:
                results = runner.map(
                    [
                        Job(runner.forgiving(self._draw(call)), call, (0, seed, k), size)
                        for k, (call, size) in enumerate(calls)
                    ],
                    resources,
                )
        if missing := [
            n for n in self.latents + self.observed if not all(n in draws for draws in results)
        ]:
            raise ValueError(
                f"the sites {missing} are missing from some runs, or change their shape"
            )
        return results

    def _decoder(self, msg: Any, free: Tensor) -> tuple[Tensor, Tensor]:
        value, terms = coding.decode(msg["fn"], free, self.sites[msg["name"]].value)
        return value, terms.sum()

    def _through_model(
        self, job: str, call: Call, values: Values, convert: Callable[..., Any]
    ) -> Values:
        """Convert each latent with the support that it has, given the earlier ones."""

        def run(stored: Values) -> Values:
            result: Values = {}

            def decode(msg: Any, value: Tensor) -> tuple[Tensor, float]:
                constrained = convert(msg, value, result)
                if msg["name"] == self.latents[-1]:
                    raise _Done
                return constrained, 0.0

            with contextlib.suppress(_Done), Scoring(stored, decode, score=False):
                call(self.model)
            return result

        with self.running(call):
            example = {name: value[0].detach() for name, value in values.items()}
            runner = self._runner(job, run, example)
            with torch.set_grad_enabled(any(value.requires_grad for value in values.values())):
                return runner.apply(run, values)

    def encode(self, values: Values) -> Values:
        """Stacked values of the latents, unconstrained."""
        if self.is_static:
            return {n: coding.encode(self.sites[n].fn, values[n]) for n in self.latents}

        def convert(msg: Any, value: Tensor, result: Values) -> Tensor:
            result[msg["name"]] = coding.encode(msg["fn"], value)
            return value

        return self._through_model(
            "encode", self.call, {n: values[n] for n in self.latents}, convert
        )

    def decode(self, call: Call, encoded: Values) -> tuple[Values, Tensor]:
        """Stacked latents in their supports, and the log-Jacobian."""
        if self.is_static:
            pairs = {
                n: coding.decode(self.sites[n].fn, v, self.sites[n].value)
                for n, v in encoded.items()
            }
            return {n: p[0] for n, p in pairs.items()}, sum(
                t.reshape(len(t), -1).sum(1) for _, t in pairs.values()
            )  # type: ignore[return-value]

        def convert(msg: Any, free: Tensor, result: Values) -> Tensor:
            result[msg["name"]], log_jacobian = self._decoder(msg, free)
            result[""] = result.get("", 0) + log_jacobian
            return result[msg["name"]]

        values = self._through_model("decode", call, encoded, convert)
        return values, values.pop("")

    def log_density(self, call: Call, data: Values, encoded: Values) -> Tensor:
        """`log p(latents, data)` in encoded coordinates, with gradients if those need them."""
        needs_gradient = any(value.requires_grad for value in encoded.values())
        with self.running(call), torch.set_grad_enabled(needs_gradient):
            key = tuple(value.shape for value in data.values())
            if key not in self._densities:
                with seeded(0):
                    example = {
                        n: coding.encode(self.sites[n].fn, self.sites[n].value)
                        for n in self.latents
                    }
                self._densities[key] = Density(
                    self.model, call, example, data, decode=self._decoder
                )
            return self._densities[key].evaluate(call, encoded, data)

    def derived(self, call: Call, data: Values, latents: Values) -> Values:
        """The deterministic sites at stacked latents, if those are all the latents."""
        names = [n for n, s in self.sites.items() if s.kind == "deterministic" and s.fn is not None]
        # An argument that still holds the training example would give the wrong values.
        stale = {
            id(v)
            for n, v in self.call.values.items()
            if isinstance(v, Tensor)
            and id(call.values.get(n)) == id(v)
            and self.program.observed_elements(v).any()
        }
        names = [n for n in names if not any(id(s.root) in stale for s in self.sites[n].reads)]
        if not self.has_density or not names:
            return {}

        def run(stored: Values) -> Values:
            with Scoring(stored | data, score=False) as scoring:
                call(self.model)
            return {name: scoring.values[name] for name in names if name in scoring.values}

        with self.running(call):
            return self._runner("derive", run, {n: v[0] for n, v in latents.items()}).apply(
                run, latents
            )


def _program(model: Callable[..., Any], call: Call, observed: Collection[str]) -> Program:
    """The model's structure. A simulator may fail on part of its prior, so it gets ten tries."""
    for _ in range(9):
        with contextlib.suppress(ArithmeticError, RuntimeError, ValueError):
            return Program(model, call, data=observed)
    return Program(model, call, data=observed)

"""The posterior that an autoguide is fitted to, as the guide can evaluate it by itself."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.block_messenger import BlockMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ..simulation.call import Call
from ..simulation.runner import Runner, Values
from ..simulation.sites import Inspector, is_improper, isolated
from .density import Density, Scoring, unvalidated
from .modes import Gaussians, cover
from .packing import Packing


def unblocked(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model inside any `poutine.block`, which hides sites that the posterior depends on."""
    wrapped: Any = getattr(getattr(model, "func", None), "args", ())
    return unblocked(wrapped[1]) if wrapped and isinstance(wrapped[0], BlockMessenger) else model


class Target:
    """A whole model's density, as a function of some of its latents.

    Args:
        known: A value for every latent that this guide or its siblings draw.

    Attributes:
        is_known: Whether every other latent can be summed out, so that the density is known.
        has_parameters: Whether the model has parameters, which move the posterior as they learn.
    """

    def __init__(self, model: Callable[..., Any], call: Call, known: Values) -> None:
        self.model = unblocked(model)
        with (
            poutine.block(),
            torch.no_grad(),
            poutine.trace() as tracer,
            Scoring(known, score=False),
        ):
            call(self.model)
        nodes = tracer.trace.nodes.values()
        sites = [n for n in nodes if n["type"] == "sample" and not site_is_subsample(n)]
        others = [site for site in sites if not site["is_observed"] and site["name"] not in known]
        self.is_known = all(getattr(site["fn"], "has_enumerate_support", False) for site in others)
        self.has_parameters = any(node["type"] == "param" for node in nodes)
        depth = max(
            (-f.dim for s in sites for f in s["cond_indep_stack"] if f.dim is not None), default=0
        )
        self.plate_nesting = depth if others else None
        self._densities: dict[Any, Density] = {}

    def log_density(
        self, call: Call, packing: Packing, vectors: Tensor, fixed: Values, plate: str | None = None
    ) -> Tensor:
        """At unconstrained `vectors` `(K, D)`; or row by row, at `(K, *rows, D)` in a plate."""
        latents, log_jacobians = packing.unpack(vectors)
        fixed = {name: value for name, value in fixed.items() if name not in latents}
        if packing not in self._densities:
            example = {name: value[0].detach() for name, value in latents.items()}
            self._densities[packing] = Density(
                self.model, call, example, fixed, plate=plate, plate_nesting=self.plate_nesting
            )
        scores = self._densities[packing].evaluate(call, latents, fixed)
        return scores + sum(
            part.reshape(*scores.shape, -1).sum(-1) for part in log_jacobians.values()
        )

    def find_modes(
        self, call: Call, packing: Packing, initial: Tensor, fixed: Values, count: int, full: bool
    ) -> Gaussians | None:
        """Cover the modes reached from `initial` and from draws of the prior, on all the data."""

        def log_density(vectors: Tensor) -> Tensor:
            return self.log_density(call, packing, vectors, fixed)

        with isolated(call, self.model, whole_plates=not fixed):
            log_density(initial)
            runner = self._densities[packing].runner
            # A costly model gets fewer starts and steps.
            cheap = runner.vectorized and runner.chunk_size >= 256
            size = (
                32 * count if cheap and runner.chunk_size >= 1024 else 4 * count if cheap else count
            )
            starts = torch.cat([initial, self._prior_draws(call, packing, initial, fixed, size)])
            return cover(log_density, starts, count, full, 1 if cheap else 0.6, 8 if cheap else 4)

    def _prior_draws(
        self, call: Call, packing: Packing, initial: Tensor, fixed: Values, size: int
    ) -> Tensor:
        """Draws of the prior; a quarter, and any that fail, from a box around `initial`."""
        boxed = initial + 4 * torch.rand(size, packing.size).to(initial) - 2
        sites = (
            Inspector(packing.unpack(initial[0])[0] | fixed, keep_data=True)
            .run(self.model, call, False)
            .sites
        )
        held = {n: v for n, v in packing.unpack(boxed)[0].items() if is_improper(sites[n].fn)}
        run = _forward(
            self.model,
            call,
            packing.shapes,
            {n: v for n, v in fixed.items() if n not in packing.shapes},
        )
        with unvalidated():
            runner = Runner(run, {name: value[0] for name, value in held.items()}, [self.model])
            drawn = packing.pack(runner.apply(run, held, size))
        usable = drawn.isfinite().all(1) & (torch.arange(size, device=drawn.device) % 4 > 0)
        return torch.where(usable.unsqueeze(1), drawn, boxed)


def _forward(
    model: Callable[..., Any], call: Call, names: Collection[str], fixed: Values
) -> Callable[[Values], Values]:
    def run(held: Values) -> Values:
        with poutine.trace() as tracer, Scoring(held | fixed, score=False):
            call(model)
        return {name: tracer.trace.nodes[name]["value"] for name in names}

    return run

"""One run of a model that notes all that there is to see of each site."""

import contextlib
import sys
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, biject_to

from .. import internals
from ..distributions.tensors import broadcast_shapes
from ..internals import Message
from .call import Call, Model
from .dataflow import Dataflow, Sources, tensors_in
from .handler import (
    RETURN,
    Handler,
    base_of,
    batch_shape_of,
    bounds_of,
    fitted_to,
    is_improper,
    shape_of,
)


@dataclass
class Node:
    """A site in one run.

    Attributes:
        kind: "latent", "observed", "conditioned", "deterministic" or "factor".
        statement: The places in the code on the way to it.
        observation: The value that the model gave it, if any.
        reads: What its distribution was computed from, or may have been through Python numbers.
        hints: All else that Python may have passed on to it: summaries and truth values.
        data: What its observed value was computed from.
        weights: What its mask and scale were computed from.
        bounds: What each bound of its support was computed from.
    """

    kind: str
    msg: Message
    statement: frozenset[object] = frozenset()
    is_auxiliary: bool = False
    observation: Any = None
    reads: Sources = frozenset()
    hints: Sources = frozenset()
    data: Sources = frozenset()
    weights: Sources = frozenset()
    bounds: dict[str, Sources] = field(default_factory=dict)


class Tracer(Handler):
    """Keeps the data, and sets the `known` latents where they fit. It may `follow` the dataflow.

    Attributes:
        nodes: The sites in execution order, then the return value.
        parameters: The names of the `pyro.param` sites.
        returned: The site whose value the model returned, if there is one.
        subsamples: The indices of each plate that drew a subsample.
    """

    def __init__(
        self, known: Mapping[str, Tensor], minibatches: Container[str] | None, follow: bool = False
    ) -> None:
        super().__init__(minibatches=minibatches)
        self.known, self.follow, self.flow = known, follow, Dataflow()
        self.nodes: dict[str, Node] = {}
        self.parameters: dict[str, None] = {}
        self.returned: str | None = None
        self._lent: list[tuple[Tensor, int]] = []
        self.subsamples: dict[str, Tensor] = {}

    def run(self, model: Model, call: Call) -> Self:
        with self.flow if self.follow else contextlib.nullcontext():
            return super().run(model, call)

    def finish(self, result: Any) -> None:
        super().finish(result)
        self.returned = next(
            (n for n, own in self.nodes.items() if own.msg["value"] is result), None
        )
        for name in [name for name in self.values if name not in self.nodes]:
            msg = {"fn": self.laws.get(RETURN), "cond_indep_stack": (), "mask": None, "scale": 1}
            node = self.nodes[name] = Node("deterministic", msg, frozenset([name]))
            node.observation = self.values[name]
            self._follow(node, self.laws.get(RETURN, self.values[name]))

    def draw(self, msg: Message) -> None:
        if (value := self.known.get(msg["name"])) is not None:
            is_wide = any(part.dtype == torch.float64 for part in tensors_in(msg["fn"]))
            value = value.double() if is_wide and value.is_floating_point() else value
            msg["value"] = fitted_to(value, shape_of(msg["fn"]))
        if msg["value"] is None and is_improper(msg["fn"]):
            msg["value"] = origin_of(msg["fn"])

    def _pyro_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        node = self.nodes[msg["name"]] = Node(_kind_of(msg), msg, observation=msg["value"])
        frame: Any = sys._getframe(1)
        while frame.f_code is not Call.__call__.__code__:
            node.statement |= {(frame.f_code, frame.f_lasti)}
            node.is_auxiliary |= internals.is_reparameterizing(frame)
            frame = frame.f_back
        self._follow(node, base_of(msg["fn"]))
        super()._pyro_sample(msg)
        if node.kind in ("observed", "conditioned") and isinstance(msg["fn"], Distribution):
            # A series of any length has the event size 1.
            shape = batch_shape_of(msg) + msg["fn"].event_shape
            msg["value"] = msg["value"].expand(broadcast_shapes(shape, msg["value"].shape))

    def _pyro_param(self, msg: Message) -> None:
        self.parameters[msg["name"]] = None

    def _follow(self, node: Node, law: TorchDistribution) -> None:
        if not self.follow:
            return
        flow, msg = self.flow, node.msg
        node.reads = flow.sources(law) | flow.copied
        node.hints = frozenset(flow.escaped | flow.tested)
        node.data = flow.sources(msg.get("value"))
        node.weights = flow.sources([msg["mask"], msg["scale"], internals.own_mask(msg["fn"])])
        node.bounds = {end: flow.sources(bound) for end, bound in bounds_of(msg["fn"]).items()}

    def _pyro_post_sample(self, msg: Message) -> None:
        super()._pyro_post_sample(msg)
        name = msg["name"]
        if site_is_subsample(msg):
            if len(msg["value"]) < msg["fn"].size:
                self.subsamples[name] = msg["value"]
                self.flow.mark(msg["value"])
        elif self.nodes[name].kind == "factor":
            self.values[name] = msg["fn"].log_factor.expand(msg["fn"].batch_shape)
        elif name not in self.values:  # such as a sampled function or module
            del self.nodes[name]
        elif self.nodes[name].kind != "deterministic" and isinstance(msg["value"], Tensor):
            msg["value"] = msg["value"].clone()
            self.flow.mark(msg["value"], name)
        if isinstance(msg["value"], Tensor) and not msg["value"].is_inference():
            self._lent.append((msg["value"], internals.num_writes(msg["value"])))

    @property
    def edits_values(self) -> bool:
        return any(internals.num_writes(value) != count for value, count in self._lent)


def _kind_of(msg: Message) -> str:
    if internals.is_conditioned(msg):
        return "conditioned"
    if isinstance(msg["fn"], dist.Unit):
        return "factor"
    if not msg["is_observed"]:
        return "latent"
    # Reparameterisers and older models record a value by observing it at its own Delta.
    base, value = base_of(msg["fn"]), msg["value"]
    is_delta = isinstance(base, dist.Delta) and isinstance(value, Tensor)
    is_own = is_delta and base.v.data_ptr() == value.data_ptr()
    return "deterministic" if is_own or internals.is_deterministic(msg) else "observed"


def origin_of(fn: TorchDistribution) -> Tensor:
    """The point of a distribution's support whose unconstrained coordinates are zero."""
    transform = biject_to(fn.support)
    return transform(torch.zeros(transform.inverse_shape(fn.shape())))

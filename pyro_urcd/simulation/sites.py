"""What one run of a model shows about its sample sites."""

import numbers
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.condition_messenger import ConditionMessenger
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK
from pyro.poutine.subsample_messenger import SubsampleMessenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn
from torch.distributions import Distribution, biject_to

from ..distributions.tensors import broadcast_shapes
from .call import Call
from .dataflow import Dataflow, Sources
from .vectorize import replaced

RETURN = "_RETURN"
Kind = Literal["latent", "observed", "conditioned", "deterministic", "factor"]


@contextmanager
def blocked() -> Iterator[None]:
    """Hide a run from the handlers and the plates that are active around it."""
    with pyro.poutine.block(), replaced(_DIM_ALLOCATOR, "_stack", []):
        yield


@contextmanager
def isolated(call: Call, *code: Any, whole_plates: bool = True) -> Iterator[None]:
    """Run user code with whole plates, and leave no mark on the parameter store or on buffers."""
    lengths = {len(tensor) for tensor in call.tensors.values()}
    subsample = SubsampleMessenger._subsample

    def whole(
        name: str, size: Any = None, subsample_size: Any = None, indices: Any = None, *rest: Any
    ) -> Any:
        # A plate may also just scale a minibatch that the caller has already taken.
        is_minibatch = subsample_size in lengths and size not in lengths
        return subsample(
            name,
            size,
            subsample_size if is_minibatch or indices is not None else None,
            indices,
            *rest,
        )

    modules = [m for c in code if isinstance(c, nn.Module) for m in c.modules()]
    statistics = [
        b for m in modules if getattr(m, "track_running_stats", False) for b in m.buffers(False)
    ]
    saved, store = [buffer.clone() for buffer in statistics], pyro.get_param_store()
    with (
        store.scope(store.get_state()),
        blocked(),
        replaced(
            SubsampleMessenger, "_subsample", staticmethod(whole if whole_plates else subsample)
        ),
        torch.no_grad(),
    ):
        try:
            yield
        finally:
            for buffer, value in zip(statistics, saved, strict=True):
                buffer.copy_(value)


def kind_of(msg: Any) -> Kind:
    conditions = (m for m in _PYRO_STACK if isinstance(m, ConditionMessenger))
    if msg["is_observed"] and any(msg["name"] in m.data for m in conditions):
        return "conditioned"
    if msg["infer"].get("_deterministic"):
        return "deterministic"
    if isinstance(msg["fn"], dist.Unit):
        return "factor"
    return "observed" if msg["is_observed"] else "latent"


def free(msg: Any) -> None:
    """Make an observed site draw afresh, in the shape of its data."""
    fn, shape = msg["fn"], np.shape(msg["value"])
    batch = broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - len(fn.event_shape), 0)])
    msg["fn"] = fn if batch == fn.batch_shape else fn.expand(batch)
    msg["value"], msg["is_observed"] = None, False


def fitted_to(value: Tensor, fn: Any) -> Tensor | None:
    """The value in the site's shape, if the two differ only in dimensions of size one."""
    if not isinstance(fn, Distribution):
        return value
    shape = fn.batch_shape + fn.event_shape
    return (
        value.reshape(shape)
        if [n for n in value.shape if n != 1] == [n for n in shape if n != 1]
        else None
    )


def is_improper(fn: Any) -> bool:
    """Whether a latent has a flat prior, by either of Pyro's idioms."""
    while fn is not None:
        if isinstance(fn, dist.ImproperUniform) or getattr(fn, "_mask", None) is False:
            return True
        fn = getattr(fn, "base_dist", None)
    return False


def origin_of(fn: Any) -> Tensor:
    """The point of a distribution's support whose unconstrained coordinates are zero."""
    transform = biject_to(fn.support)
    return transform(torch.zeros(transform.inverse_shape(fn.shape())))


def named_outputs(result: Any) -> dict[str, Tensor]:
    """A return value under Pyro's name for it; the parts of a tuple or dict under their keys."""
    if isinstance(result, Distribution):
        result = result.sample()
    parts: Any = {"": result}
    if isinstance(result, Mapping | tuple):
        parts = {
            f".{k}": v
            for k, v in (result.items() if isinstance(result, Mapping) else enumerate(result))
        }
    found = {RETURN + key: as_output(value) for key, value in parts.items()}
    return {name: value for name, value in found.items() if value is not None}


def as_output(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value
    if (
        isinstance(value, list)
        and value
        and all(isinstance(v, Tensor) and v.shape == value[0].shape for v in value)
    ):
        return torch.stack(value)
    is_numbers = isinstance(value, list) and all(isinstance(v, numbers.Real) for v in value)
    if is_numbers or isinstance(value, numbers.Real) or hasattr(value, "__array__"):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None


@dataclass
class Site:
    """A sample site, or a return value.

    Attributes:
        reads: What its distribution was computed from.
        data: What its observed value was computed from.
        plates: The dimension of each vectorised plate around it, by name.
        is_reweighted: Whether its density is masked or scaled.
        observation: The data that `value` stands in for.
        bounds: What the bounds of its support were computed from.
    """

    kind: Kind
    value: Tensor
    fn: Any = None
    reads: Sources = frozenset()
    data: Sources = frozenset()
    plates: dict[str, int] = field(default_factory=dict)
    is_reweighted: bool = False
    observation: Any = None
    bounds: Sources = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        """Sources are known by the identity of tensors, which a copy loses."""
        return {**vars(self), "reads": frozenset(), "data": frozenset(), "bounds": frozenset()}

    @property
    def has_density(self) -> bool:
        """Whether it can be scored, unlike a simulator's output."""
        base = self.fn
        while hasattr(base, "base_dist"):
            base = base.base_dist
        try:
            return not isinstance(base, dist.Delta) and self.fn.log_prob(self.value) is not None
        except (AttributeError, NotImplementedError):
            return False

    @property
    def parents(self) -> set[str]:
        return {source.site for source in self.reads | self.data if source.site}


class Inspector(Messenger):
    """Records one run. Observations are drawn afresh, and `known` latents set where they fit.

    Attributes:
        sites: The sites in execution order, then the return value.
        flow: The run's dataflow.
    """

    def __init__(self, known: Mapping[str, Tensor] | None = None, keep_data: bool = False) -> None:
        super().__init__()
        self.known, self.keep_data, self.flow = known or {}, keep_data, Dataflow()
        self.sites: dict[str, Site] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"sites": self.sites}

    def run(self, model: Callable[..., Any], call: Call, follow: bool = True) -> "Inspector":
        self.flow.paused = not follow
        with self, self.flow:
            result = call(model)
        for name, value in named_outputs(result).items():
            fn = result if isinstance(result, Distribution) else None
            self.sites[name] = Site("deterministic", value, fn, self.flow.sources(result))
        return self

    def _pyro_sample(self, msg: Any) -> None:
        if site_is_subsample(msg):
            return
        name, kind, fn = msg["name"], kind_of(msg), msg["fn"]
        if name in self.sites:
            raise ValueError(f"the model has two sample sites named {name!r}")
        plates = {f.name: f.dim for f in msg["cond_indep_stack"] if f.dim is not None}
        site = Site(
            kind,
            msg["value"],
            fn,
            self.flow.sources(fn) | self.flow.escaped,
            self.flow.sources(msg["value"]),
            plates,
        )
        base = getattr(fn, "base_dist", fn)
        if kind == "observed" and isinstance(base, dist.Delta) and site.data <= site.reads:
            site.kind = "deterministic"  # the older way to record a value
        if kind == "latent":
            support = getattr(fn, "support", None)
            while hasattr(support, "base_constraint"):
                support = support.base_constraint  # type: ignore[union-attr]
            site.bounds = self.flow.sources(getattr(support, "__dict__", None))
        masked = msg["mask"] is not None or isinstance(fn, dist.MaskedDistribution)
        scaled = isinstance(msg["scale"], Tensor) or msg["scale"] != 1
        site.is_reweighted = (masked or scaled) and not msg["infer"].get("_deterministic")
        self.sites[name], site.observation = site, msg["value"]
        if site.kind == "observed" and not self.keep_data:
            free(msg)
        elif kind == "latent" and msg["value"] is None:
            msg["value"] = fitted_to(self.known[name], fn) if name in self.known else None
            if msg["value"] is None and is_improper(fn):
                msg["value"] = origin_of(fn)

    def _pyro_post_sample(self, msg: Any) -> None:
        if site := self.sites.get(msg["name"]):
            if site.kind != "deterministic" and isinstance(msg["value"], Tensor):
                msg["value"] = msg["value"].clone()
                self.flow.mark(msg["value"], msg["name"])
            site.value = torch.as_tensor(msg["value"])

    def ancestry(self, sources: Sources) -> Sources:
        """The sources, and all that the sites among them were drawn from."""
        found, pending = set(sources), {source.site for source in sources if source.site}
        for name in reversed(self.sites):
            if name in pending:
                found |= self.sites[name].reads
                pending |= self.sites[name].parents
        return frozenset(found)

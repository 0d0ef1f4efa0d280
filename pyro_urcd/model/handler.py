"""The one effect handler: it sets, redraws, records and scores the sites of a run."""

import contextlib
import numbers
from collections.abc import Callable, Container, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pyro.distributions as dist
import torch
from pyro.distributions import TorchDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor
from torch.distributions import Distribution

from .. import internals
from ..data.arrays import as_numbers
from ..distributions.tensors import broadcast_shapes, element_support
from ..execution.vmap import Values
from ..internals import Message
from .call import Call, Model
from .validity import restricted, validity

RETURN = "_RETURN"
_WRAPPERS = torch.distributions.Independent, dist.MaskedDistribution, ExpandedDistribution
_ROUNDS_TO_ZERO = (
    torch.distributions.HalfNormal,
    torch.distributions.HalfCauchy,
    torch.distributions.Exponential,
)


class Term(NamedTuple):
    """A site's log-density as its distribution gives it, and what Pyro then does to it."""

    log_prob: Tensor
    scale: Tensor | float
    mask: Tensor | bool | None
    frames: tuple[Any, ...]

    def weighted(self) -> Tensor:
        return scale_and_mask(self.log_prob, self.scale, self.mask)


class _Done(BaseException):
    """Ends a run early, past any `except Exception` in the model."""


class Handler(Messenger):
    """One run of a model. The model gets copies, so it can alter nothing that is given or kept.

    Args:
        given: Values of sites, and the indices of subsampled plates. Other latents are drawn.
        kept: The observed sites that keep their data; by default all. Others are drawn afresh.
        minibatches: The plates that stay subsampled; by default all. Others run whole.
        recorded: The sites whose values are wanted; by default all.
        convert: Maps a site's name, distribution and given value to the value to use.
        summed: Latents to mark for parallel enumeration.
        scored: The sites whose `terms` are wanted. None means the whole density, for which every
            latent must be given or summed.
        copies: False saves the copies, where the model is known to write into no site's value.
        last: A site after which the run ends, as before a costly simulator starts.
        strict: Whether to check the bounds of all scored values and parameters, in `conditions`.

    Attributes:
        values: The recorded values, with the return value.
        laws: Every site's distribution.
        conditions: What must all be true for the density not to be zero.
        drawn: The latents that were drawn from their prior.
        factors: The names of the factors.
    """

    def __init__(
        self,
        given: Mapping[str, Tensor] | None = None,
        *,
        kept: Container[str] | None = None,
        minibatches: Container[str] | None = None,
        recorded: Container[str] | None = None,
        convert: Callable[[str, Any, Tensor], Tensor] | None = None,
        summed: Container[str] = (),
        scored: Container[str] | None = (),
        copies: bool = True,
        last: str | None = None,
        strict: bool = False,
    ) -> None:
        super().__init__()
        self.given, self.convert = given or {}, convert
        self.kept, self.summed, self.minibatches = kept, summed, minibatches
        self.recorded, self.scored, self.last = recorded, scored, last
        self._copy: Callable[[Tensor], Tensor] = Tensor.clone if copies else lambda value: value
        self.values: Values = {}
        self.laws: dict[str, Any] = {}
        self.terms: dict[str, Term] = {}
        self.strict = strict
        self.conditions: list[Tensor] = []
        self.drawn: list[str] = []
        self.factors: list[str] = []

    def run(self, model: Model, call: Call) -> Self:
        plates: Any = contextlib.nullcontext()
        if self.minibatches is not None:
            plates = internals.whole_plates(but=self.minibatches)
        with contextlib.suppress(_Done):
            with plates, self:
                result = call(model)
            self.finish(result)
        return self

    def finish(self, result: Any) -> None:
        """Record the return value; the parts of a tuple or dict under their keys."""
        if result is None:
            return
        if isinstance(result, Distribution):
            self.laws[RETURN] = result
            result = result.sample() if self._records(RETURN) else None
        parts = {RETURN: result}
        if isinstance(result, Mapping | tuple):
            items = result.items() if isinstance(result, Mapping) else enumerate(result)
            parts = {f"{RETURN}.{key}": part for key, part in items}
        for name, part in parts.items():
            if self._records(name) and (value := as_output(part)) is not None:
                self.values[name] = self._copy(value)  # the model may reuse it

    def _records(self, name: str) -> bool:
        return self.recorded is None or name in self.recorded

    def _pyro_sample(self, msg: Message) -> None:
        name, fn = msg["name"], msg["fn"]
        if site_is_subsample(msg):
            msg["value"] = self.given.get(name, msg["value"])
        elif isinstance(fn, dist.Unit):
            self.factors.append(name)
        elif name in self.given:
            value = self.given[name]
            msg["value"] = self.convert(name, fn, value) if self.convert else value
            msg["infer"] = {**msg["infer"], "enumerate": None}
        elif msg["is_observed"]:
            self._observe(msg)
        elif name in self.summed:
            msg["infer"] = {**msg["infer"], "enumerate": "parallel", "expand": False}
        elif msg["value"] is None:
            self.draw(msg)

    def _observe(self, msg: Message) -> None:
        msg["value"] = as_value(msg["name"], msg["value"], msg["fn"])
        if self.kept is None or msg["name"] in self.kept:
            return
        if not internals.is_deterministic(msg) or internals.is_conditioned(msg):
            batch = batch_shape_of(msg)
            msg["fn"] = msg["fn"] if batch == msg["fn"].batch_shape else msg["fn"].expand(batch)
            msg["value"], msg["is_observed"] = None, False

    def draw(self, msg: Message) -> None:
        """Let Pyro draw a latent that has no value."""
        name = msg["name"]
        self.drawn.append(name)
        if self.scored is None:
            raise ValueError(
                f"the latent {name!r} appears in only some runs, so the model has no density on "
                "one space; sample it in every run, even where it is not used"
            )
        if is_improper(msg["fn"]):
            raise ValueError(
                f"{name!r} has an improper prior, which cannot be drawn from; pass a guide or "
                "posterior_samples"
            )

    def _pyro_post_sample(self, msg: Message) -> None:
        if site_is_subsample(msg):
            return
        name, fn, value = msg["name"], msg["fn"], msg["value"]
        if name in self.laws:
            raise ValueError(f"the model has two sample sites named {name!r}")
        self.laws[name] = fn
        if (self.scored is None or name in self.scored) and not internals.is_deterministic(msg):
            log_prob = self._log_prob(msg)
            self.terms[name] = Term(log_prob, msg["scale"], msg["mask"], msg["cond_indep_stack"])
        if isinstance(fn, _ROUNDS_TO_ZERO) and self.drawn[-1:] == [name]:
            # One float32 draw in ten million is exactly zero, which no scale may be.
            least = torch.finfo(value.dtype).tiny ** 0.5
            value = msg["value"] = value.masked_fill(value == 0, least)
        is_wanted = self._records(name) and not isinstance(fn, dist.Unit)
        if name in self.given:
            self.values[name], msg["value"] = value, self._copy(value)
        elif is_wanted and (output := as_output(value)) is not None:
            self.values[name] = self._copy(output)
        if name == self.last:
            raise _Done

    def _log_prob(self, msg: Message) -> Tensor:
        """Torch scores values outside a support wrongly, which matters where latents set it."""
        fn, value = msg["fn"], without_gaps(msg)
        log_prob = fn.log_prob(value)
        if not self.strict:
            return restricted(log_prob, fn, value) if bounds_of(fn, Tensor) else log_prob
        hidden = False if msg["mask"] is None else ~torch.as_tensor(msg["mask"])
        self.conditions += [
            (own if hidden is False else own | hidden).all() for own in validity(fn, value)
        ]
        return log_prob


def without_gaps(msg: Message) -> Tensor:
    """A site's data, with another datum where a masked one is NaN or an integer.

    The NaN would spoil all gradients, and a code such as −1 could not be looked up.
    """
    value, mask, fn = msg["value"], msg["mask"], msg["fn"]
    if not isinstance(mask, Tensor):
        mask, fn = internals.own_mask(fn), base_of(fn)
    if not isinstance(mask, Tensor) or not msg["is_observed"] or value.dtype == torch.bool:
        return value
    hidden = ~mask[(..., *[None] * len(fn.event_shape))]
    if hidden.dim() > value.dim() or not value.numel():
        return value
    if not value.is_floating_point():
        return torch.where(hidden, torch.where(hidden, 0, value).max(), value)
    filler = value.detach().nan_to_num(-torch.inf).max().nan_to_num(neginf=1)
    return torch.where(hidden & value.isnan(), filler, value)


def support_of(fn: TorchDistribution) -> Any:
    """The constraint on one element of a site, or None if it declares none."""
    try:
        return element_support(fn.support)
    except (AttributeError, NotImplementedError):
        return None


def bounds_of(fn: TorchDistribution, kind: type = object) -> dict[str, Any]:
    """The bounds of a support by their names; or only those of one kind, such as tensors."""
    support = support_of(fn)
    ends = {end: getattr(support, end, None) for end in ("lower_bound", "upper_bound")}
    return {end: own for end, own in ends.items() if own is not None and isinstance(own, kind)}


def base_of(fn: TorchDistribution) -> Any:
    """The distribution inside `to_event`, `mask` and `expand`."""
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
    return fn


def is_improper(fn: TorchDistribution) -> bool:
    """Whether a latent has a flat prior, by either of Pyro's idioms."""
    return isinstance(base_of(fn), dist.ImproperUniform) or internals.own_mask(fn) is False


def can_score(fn: TorchDistribution, value: Tensor) -> bool:
    try:
        return not isinstance(base_of(fn), dist.Delta) and fn.log_prob(value) is not None
    except (AttributeError, NotImplementedError):
        return False


def batch_shape_of(msg: Message) -> torch.Size:
    """An observed site's batch shape, which unplated data may widen."""
    fn, shape = msg["fn"], msg["value"].shape
    try:
        return broadcast_shapes(fn.batch_shape, shape[: max(len(shape) - len(fn.event_shape), 0)])
    except ValueError:
        raise ValueError(
            f"{msg['name']} has shape {tuple(shape)}, but its distribution has {tuple(fn.shape())}"
        ) from None


def fitted_to(value: Tensor, shape: tuple[int, ...] | None) -> Tensor | None:
    """The value in this shape, if the two differ only in dimensions of size one."""
    if shape is None or value.shape == shape:
        return value
    is_same = [n for n in value.shape if n != 1] == [n for n in shape if n != 1]
    return value.reshape(shape) if is_same else None


def shape_of(fn: TorchDistribution) -> torch.Size | None:
    return fn.batch_shape + fn.event_shape if isinstance(fn, Distribution) else None


def as_value(name: str, value: Any, fn: TorchDistribution) -> Tensor:
    """A number, list or array as a tensor of the kind that the site would draw."""
    if isinstance(value, Tensor):
        return value
    tensor = as_numbers(name, value)
    is_index = isinstance(base_of(fn), torch.distributions.Categorical)
    return tensor.to(torch.long if is_index else torch.get_default_dtype())


def as_output(value: Any) -> Tensor | None:
    """A tensor of what a model returned, if that is numbers."""
    if isinstance(value, Tensor):
        return value
    is_list = isinstance(value, list) and len(value) > 0
    if is_list and all(isinstance(v, Tensor) and v.shape == value[0].shape for v in value):
        return torch.stack(value)
    is_numbers = is_list and all(isinstance(v, numbers.Real) for v in value)
    if is_numbers or isinstance(value, numbers.Real) or hasattr(value, "__array__"):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else None
    return None

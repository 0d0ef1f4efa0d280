"""Every private name of torch, Pyro and NumPy that the package uses.

Other files use such names only as the hooks of a class that they extend. `tests/test_internals.py`
checks that, and says which entry here a new release has broken.
"""

import functools
import types
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.infer.reparam import reparam
from pyro.ops import special
from pyro.poutine import condition_messenger, runtime, subsample_messenger
from pyro.poutine.messenger import Messenger, _bound_partial
from pyro.poutine.reparam_messenger import ReparamHandler
from pyro.poutine.trace_messenger import TraceHandler
from torch import Tensor
from torch.distributions import Distribution, dirichlet, transforms
from torch.utils._python_dispatch import TorchDispatchMode

Message = dict[str, Any]  # what Pyro's handlers pass to one another

all_true = torch._is_all_true  # under vmap, of all draws at once
under_transform = torch._C._are_functorch_transforms_active  # such as vmap
foreach_add_ = torch._foreach_add_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
CHECK_LINALG = torch.ops.aten._linalg_check_errors.default
NUMPY_GENERATOR = np.random.mtrand._rand
SAMPLERS_WITHOUT_VMAP_RULE = {torch._standard_gamma, torch._sample_dirichlet}
# Code that branches on a tensor, where one branch is right for a whole batch of draws. It is
# taken if the test holds for "all" of them, as in validation, or for "any".
BATCH_BRANCHES = {
    "torch.distributions.constraints.": "all",
    "torch.distributions.distribution.": "all",
    "torch.distributions.geometric.": "all",
    "pyro.infer.reparam.stable.apply": "all",
    "pyro.infer.reparam.stable._safe_shift": "any",
    "pyro.distributions.stable._standard_stable": "any",
}


class replaced(AbstractContextManager[None]):
    """Swap an attribute while a model runs. Pyro's handlers are process-wide in the same way."""

    def __init__(self, owner: Any, name: str, value: Any) -> None:
        self.owner, self.name, self.value = owner, name, value

    def __enter__(self) -> None:
        self.original = vars(self.owner)[self.name]
        setattr(self.owner, self.name, self.value)

    def __exit__(self, *_: object) -> None:
        setattr(self.owner, self.name, self.original)


@contextmanager
def plain_functions(safe_log: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace the autograd functions that vmap refuses: Dirichlet's draw and Pyro's safe log."""
    sampler = types.SimpleNamespace(apply=torch._sample_dirichlet)
    log = types.SimpleNamespace(apply=safe_log)
    with replaced(dirichlet, "_Dirichlet", sampler), replaced(special, "_SafeLog", log):
        yield


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


def num_writes(tensor: Tensor) -> int:
    return tensor._version


def parts_of(item: Distribution | transforms.Transform) -> list[Any]:
    """Its attributes, without caches. A transform and its cached inverse refer to each other."""
    is_inverse = isinstance(item, transforms._InverseTransform)
    skipped = ("_cached_x_y",) if is_inverse else ("_cached_x_y", "_inv")
    return [part for name, part in vars(item).items() if name not in skipped]


def is_validating() -> bool:
    return Distribution._validate_args


def validates(law: Distribution) -> bool:
    return getattr(law, "_validate_args", True)


def validated_as_usual(law: Distribution) -> Distribution:
    """Make a law that was built without checks follow the global setting from now on."""
    law._validate_args = is_validating()
    return law


@contextmanager
def validation(enabled: bool) -> Iterator[None]:
    """Pyro's own context would leave torch's setting equal to Pyro's."""
    with replaced(Distribution, "_validate_args", enabled), pyro.validation_enabled(enabled):
        yield


def own_mask(fn: Any) -> Tensor | bool | None:
    """The mask that `fn.mask(...)` put on a distribution, or on one that it wraps."""
    while fn is not None and not hasattr(fn, "_mask"):
        fn = getattr(fn, "base_dist", None)
    return None if fn is None else fn._mask


def is_deterministic(msg: Message) -> bool:
    return bool(msg["infer"].get("_deterministic"))


def is_conditioned(msg: Message) -> bool:
    """Whether `poutine.condition` gave the site its value."""
    kind = condition_messenger.ConditionMessenger
    handlers = runtime._PYRO_STACK
    return msg["is_observed"] and any(
        isinstance(handler, kind) and msg["name"] in handler.data for handler in handlers
    )


def is_reparameterizing(frame: types.FrameType) -> bool:
    """Whether a frame of the call stack is a reparameteriser at work."""
    is_apply = frame.f_code.co_name == "apply"
    return is_apply and isinstance(frame.f_locals.get("self"), reparam.Reparam)


@contextmanager
def no_handlers() -> Iterator[None]:
    """Hide the handlers, plates and enumerated dimensions that are active around a run."""
    handlers = runtime._PYRO_STACK[:]
    runtime._PYRO_STACK.clear()
    try:
        with replaced(runtime._DIM_ALLOCATOR, "_stack", []), _restored(runtime._ENUM_ALLOCATOR):
            yield
    finally:
        runtime._PYRO_STACK[:] = handlers


@contextmanager
def _restored(owner: Any) -> Iterator[None]:
    attributes = dict(vars(owner))
    try:
        yield
    finally:
        vars(owner).update(attributes)


_SUBSAMPLE = subsample_messenger.SubsampleMessenger._subsample


def whole_plates(but: Container[str]) -> AbstractContextManager[None]:
    """Make plates ignore `subsample_size`. One with an explicit `subsample=` keeps it."""

    def whole(name: str, size: Any, wanted: Any, indices: Any, *rest: Any) -> Any:
        is_kept = name in but or indices is not None
        return _SUBSAMPLE(name, size, wanted if is_kept else None, indices, *rest)

    return replaced(subsample_messenger.SubsampleMessenger, "_subsample", staticmethod(whole))


def unwrapped(model: Any, kinds: type | tuple[type, ...] = Messenger) -> Any:
    """The function inside the outer handlers of these kinds."""
    if isinstance(model, _bound_partial) and isinstance(model.func, functools.partial):
        handler, inner = model.func.args[:2]
    elif isinstance(model, ReparamHandler | TraceHandler):
        handler, inner = model.msngr, model.fn
    else:
        return model
    return unwrapped(inner, kinds) if isinstance(handler, kinds) else model


def training_arguments(fitted: Any) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """The arguments of an MCMC run or of an autoguide's first call, if they were kept."""
    if isinstance(fitted, pyro.infer.MCMC):
        return fitted._args, fitted._kwargs
    nodes = getattr(getattr(fitted, "prototype_trace", None), "nodes", {})
    first = nodes.get("_INPUT")
    return (first["args"], first["kwargs"]) if first else None


def trace_prototype(guide: AutoGuide, args: Any, kwargs: Any) -> None:
    """The set-up of a plain autoguide, without what its subclasses add."""
    AutoGuide._setup_prototype(guide, *args, **kwargs)


def forget_training_arguments(guide: Any) -> None:
    """Make `training_arguments` give None for an autoguide."""
    guide.prototype_trace.remove_node("_INPUT")


def divergences(mcmc: Any) -> list[list[int]]:
    """For each chain, the draws that diverged. `mcmc.diagnostics()` would also compute R-hat."""
    return [(chain or {}).get("divergences", []) for chain in mcmc._diagnostics]


@contextmanager
def keeping_models(guides: list[Any]) -> Iterator[None]:
    """Pickling an autoguide makes the original forget its model."""
    with ExitStack() as stack:
        for guide in guides:
            stack.enter_context(_restored(guide))
        yield


def rename(module: Any, name: str) -> None:
    """Set the prefix of a `PyroModule`'s entries in the parameter store."""
    for path, part in module.named_modules(prefix=name):
        if isinstance(part, pyro.nn.PyroModule):
            part._pyro_name = path


class DispatchMode(TorchDispatchMode):
    """Sees operations as the kernels do. Torch's own would import its compiler, for seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def kernel(op: Any) -> Callable[..., Any]:
    """An operation without its Python wrapper."""
    return op._op


@functools.cache
def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def outer_scale() -> Tensor | float:
    """The factor by which the handlers around this call would scale a site."""
    return runtime._inspect()["scale"]


def submodule(module: Any, name: str) -> Any:
    """A `PyroModule`'s plain submodule, without the entry in the store that reading it makes."""
    return module._modules[name]

"""Records the tensor operations of a function, below vmap, autograd and all Python."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import internals

aten = torch.ops.aten


class NotRecordable(Exception):
    """A function does something that a replay of its operations would not do."""


class Step(NamedTuple):
    """One operation, with the tensors that it had when it was recorded."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    inputs: list[Tensor]
    outputs: list[Tensor]


class Tape(NamedTuple):
    """The steps from `source` to `results`. Tensors are known by their identity.

    Attributes:
        written: The storages that are changed in place.
    """

    source: Tensor
    steps: list[Step]
    results: Sequence[Tensor]
    written: set[int]

    def is_pure(self, step: Step) -> bool:
        """Whether a step's tensors keep their values, so that it may be moved or merged."""
        tensors = step.inputs + step.outputs
        return not self.written or self.written.isdisjoint(map(_storage, tensors))

    def pruned(self, results: Sequence[Tensor]) -> "Tape":
        """The tape without the steps that these results do not need."""
        needed, storages, steps = set(map(id, results)), set(map(_storage, results)), []
        for step in reversed(self.steps):
            is_needed = step.op is internals.CHECK_LINALG or any(
                id(output) in needed for output in step.outputs
            )
            if is_needed or not storages.isdisjoint(_written_by(step)):
                steps.append(step)
                needed.update(map(id, step.inputs))
                storages.update(map(_storage, step.inputs) if self.written else ())
        return Tape(self.source, steps[::-1], results, self.written)


def _tensors(items: Any) -> Iterator[Tensor]:
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif isinstance(item, list | tuple):
            yield from _tensors(item)


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _written_by(step: Step) -> list[int]:
    """An operation returns what it writes into."""
    return [_storage(output) for output in step.outputs] if internals.is_mutating(step.op) else []


class _Recorder(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Step] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A tensor made from Python numbers is copied, as the function may write into it.
        op = aten.clone.default if op is aten.lift_fresh.default else op
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        inputs, outputs = list(_tensors([*args, *kwargs.values()])), list(_tensors([result]))
        self.steps.append(Step(op, args, kwargs, result, inputs, outputs))
        return result


def record(function: Callable[[Tensor], Sequence[Tensor]], source: Tensor) -> Tape:
    """Run the function once, and keep the steps that its results need."""
    with _Recorder() as recorder:
        results = function(source)
    varying, made, written = {id(source)}, set(), set()
    for step in recorder.steps:
        if not varying.isdisjoint(map(id, step.inputs)):
            varying.update(map(id, step.outputs))
            if not step.outputs and step.result is not None:
                raise NotRecordable(f"{step.op} turns a varying tensor into a Python value")
        made |= set(map(_storage, step.outputs)) - set(map(_storage, step.inputs))
        written.update(_written_by(step))
    tape = Tape(source, recorder.steps, results, written).pruned(results)
    for step in tape.steps:
        if torch.Tag.nondeterministic_seeded in step.op.tags:
            raise NotRecordable(f"{step.op} is random")
        if not made.issuperset(_written_by(step)):
            raise NotRecordable(f"{step.op} writes into a tensor from outside")
    return tape

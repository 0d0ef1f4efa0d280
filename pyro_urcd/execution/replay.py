"""Turns a tape into straight-line Python, for batches of any size."""

import functools
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from .. import internals
from .tape import Step, Tape, aten

_SIZES = {"size", "shape", "input_sizes", "self_size", "self_sizes", "sizes", "stride", "end"}
_VIEWS = {"view", "_unsafe_view", "expand", "alias", "detach", "slice", "slice_backward"}
_ARITHMETIC = {aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor}
_CHUNK_ELEMENTS = 2**17  # in a chunk's largest tensor, which then stays in the cache


class _Stage(IntEnum):
    """How often a step has to run."""

    ONCE = 0
    EACH_SIZE = 1
    EACH_CALL = 2


class Replay:
    """A recorded function of points `(K, D)`. Constants are folded, and repeated steps merged.

    The tape's K must divide no other size in it, since all its multiples are taken to grow with K.

    Attributes:
        num_steps: The number of operations in a call.
        num_elements: How many numbers they compute for each point.
    """

    def __init__(self, tape: Tape) -> None:
        writer = _Writer(tape)
        self._outside = writer.outside
        self._code = [compile(text, "<tape>", "exec") for text in writer.sources()]
        sizes = [size // len(tape.source) for size in writer.sizes]
        self.num_steps, self.num_elements = len(writer.lines[_Stage.EACH_CALL]), sum(sizes)
        self._chunk_size = max(_CHUNK_ELEMENTS // max([1, *sizes]), 4)
        self.refresh()
        # Until it has freed a large block, glibc returns each step's memory to the system, which
        # doubles the time of a call.
        torch.empty(2**24, dtype=torch.uint8, device="cpu")

    @torch.inference_mode()
    def refresh(self) -> None:
        """Fold the constants again, after tensors from outside have been changed in place."""
        constants = dict(self._outside)
        exec(self._code[0], constants)
        self._function = functools.lru_cache(8)(functools.partial(_sized, self._code[1], constants))

    def __call__(self, points: Tensor) -> tuple[Tensor, ...]:
        with torch.inference_mode():
            if len(points) <= self._chunk_size:
                return self._function(len(points))(points.contiguous())
            chunks = points.contiguous().split(self._chunk_size)
            results = [self._function(len(chunk))(chunk) for chunk in chunks]
            return tuple(map(torch.cat, zip(*results, strict=True)))


def _sized(code: Any, constants: dict[str, Any], size: int) -> Callable[[Tensor], Any]:
    names: dict[str, Any] = constants | {"K": size}
    exec(code, names)
    return names.pop("call")


class _Writer:
    """Writes one line for each step. The lines hold only names that are made here, and integers."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.count = tape, len(tape.source)
        self.outside: dict[str, Any] = {}
        self.names: dict[object, str] = {id(tape.source): "points"}
        self.stages = {"points": _Stage.EACH_CALL, "K": _Stage.EACH_SIZE}
        self.lines: list[list[tuple[str, list[str]]]] = [[] for _ in _Stage]
        self.known: dict[str, list[str]] = {}
        self.sizes: list[int] = []
        for step in tape.steps:
            self._write(step)

    def _name(self, key: object, value: Any) -> str:
        if key not in self.names:
            self.names[key] = f"c{len(self.outside)}"
            self.outside[self.names[key]] = value
        return self.names[key]

    def _text(self, item: Any, is_size: bool, used: list[str]) -> str:
        if isinstance(item, Tensor):
            used.append(self._name(id(item), item))
            return used[-1]
        if isinstance(item, list | tuple):
            return f"[{', '.join(self._text(part, is_size, used) for part in item)}]"
        if type(item) is int and is_size and item > 0 and item % self.count == 0:
            used.append("K")
            return f"{item // self.count} * K"
        return repr(item) if type(item) is int else self._name(repr(item), item)

    def _write(self, step: Step) -> None:
        op, args, is_pure = step.op, step.args, self.tape.is_pure(step)
        kind = op.overloadpacket.__name__
        if is_pure and kind in _VIEWS and _is_same(args[0], step.result):
            self.names[id(step.result)] = self._name(id(args[0]), args[0])
            return
        used: list[str] = []
        texts = [
            self._text(item, name in _SIZES and (name != "end" or kind == "arange"), used)
            for name, item in zip(internals.argument_names(op), args, strict=False)
        ]
        has_number = op in _ARITHMETIC and len(step.inputs) == 1 and step.inputs[0] is args[0]
        if has_number and args[0].dtype == torch.float64:  # torch would wrap it at every call
            number = torch.tensor(args[1], dtype=torch.float64)
            texts[1] = self._name(("wrapped", repr(args[1])), number)
        texts += [f"{key}={self._text(item, False, used)}" for key, item in step.kwargs.items()]
        call = f"{self._name(op, internals.kernel(op))}({', '.join(texts)})"
        if not is_pure or call not in self.known:
            stage = max((self.stages.get(name, _Stage.ONCE) for name in used), default=_Stage.ONCE)
            self._add(step, call, used, stage if is_pure else _Stage.EACH_CALL)
        self.names.update(zip(map(id, step.outputs), self.known[call], strict=True))

    def _add(self, step: Step, call: str, used: list[str], stage: _Stage) -> None:
        parts = step.result if isinstance(step.result, list | tuple) else [step.result]
        targets = [f"v{len(self.stages) + index}" for index in range(len(parts))]
        self.stages.update(dict.fromkeys(targets, stage))
        pairs = zip(targets, parts, strict=True)
        self.known[call] = [name for name, part in pairs if isinstance(part, Tensor)]
        left = f"[{', '.join(targets)}]" if parts is step.result else targets[0]
        self.lines[stage].append((f"{left} = {call}", used))
        if stage is _Stage.EACH_CALL and not step.op.is_view:
            self.sizes += [output.numel() for output in step.outputs]

    def sources(self) -> tuple[str, str]:
        """The code that runs once, and the code that defines `call` for a size `K`."""
        results = [self._name(id(result), result) for result in self.tape.results]
        body, alive = [f"return {', '.join(results)},"], {*results, "points"}
        for line, used in reversed(self.lines[_Stage.EACH_CALL]):
            last = {name for name in used if self.stages.get(name) is _Stage.EACH_CALL} - alive
            body.append(f"{line}; del {', '.join(last)}" if last else line)
            alive |= last
        once, sized = ([line for line, _ in lines] for lines in self.lines[:2])
        function = ["def call(points):", *(f" {line}" for line in reversed(body))]
        return "\n".join(once), "\n".join(sized + function)


def _is_same(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and first.dtype == second.dtype

"""What a user's code can reach: its constants, closures, modules and random generators."""

import functools
import hashlib
import random
import sys
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from .. import frames
from ..data.arrays import as_array
from ..internals import NUMPY_GENERATOR

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_GLOBAL_GENERATORS = NUMPY_GENERATOR, random.random.__self__, torch.default_generator  # type: ignore[attr-defined]
_LIBRARIES = {"torch", "pyro", "pyro_urcd", "numpy", "scipy", "sklearn", "pandas", "polars"}
_LIBRARIES |= sys.stdlib_module_names
_SCALARS = str, bytes, int, float, complex, type(None), np.generic, range, torch.dtype
_MAX_OBJECTS = 100_000


class Reached(NamedTuple):
    """An object, the `path` of names that leads to it, and the `module` whose global it is."""

    path: str
    value: Any
    module: str | None = None


def reachable(*roots: object) -> Iterator[Reached]:
    """Walk outwards from the roots, breadth first, without entering the libraries' own code."""
    queue = deque((Reached(f"<{index}>", root), set[str]()) for index, root in enumerate(roots))
    seen: dict[object, object] = {}  # holds each object, so that its id is not reused
    while queue and len(seen) < _MAX_OBJECTS:
        item, names = queue.popleft()
        yield item
        is_module = isinstance(item.value, types.ModuleType)
        key = (id(item.value), frozenset(names)) if is_module else id(item.value)
        if key in seen or isinstance(item.value, (*_SCALARS, *_GENERATORS, Tensor, np.ndarray)):
            continue
        seen[key] = item.value
        if isinstance(item.value, types.FunctionType):
            names = _names_in(item.value.__code__)
        queue.extend((child, names) for child in _children(item.path, item.value, names))


def _is_library(module: object) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _names_in(code: types.CodeType) -> set[str]:
    inner = (_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*inner)


def _globals(scope: dict[str, Any], names: set[str]) -> Iterator[Reached]:
    module = scope.get("__name__")
    if not _is_library(module):
        for name in sorted(names & scope.keys()):
            yield Reached(f"{module}.{name}", scope[name], module)


def _children(path: str, value: Any, names: set[str]) -> Iterator[Reached]:
    """What an object refers to. Of a module, only the `names` that the code before it mentions."""
    parts: dict[Any, Any] = {}
    if isinstance(value, types.ModuleType):
        yield from _globals(vars(value), names)
    elif isinstance(value, types.FunctionType):
        yield from _globals(value.__globals__, names)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            parts[name] = None if cell == types.CellType() else cell.cell_contents
        if not _is_library(value.__globals__.get("__name__")):
            parts |= {name: sys.modules[name] for name in sorted(names) if name in sys.modules}
            parts |= {"defaults": value.__defaults__, "keywords": value.__kwdefaults__}
    elif isinstance(value, type):
        parts = {} if _is_library(value.__module__) else {**vars(value), "bases": value.__bases__}
    elif isinstance(value, dict):
        parts = {k if isinstance(k, str | int) else i: v for i, (k, v) in enumerate(value.items())}
    elif isinstance(value, list | tuple | deque):
        parts = dict(enumerate(value))
    elif isinstance(value, AutoGuide):  # its other attributes vary with how it was started
        parts = dict(enumerate([*value.parameters(), *value.children()]))
    elif frames.is_tabular(value):
        parts = {"values": as_array(path, value)}
    else:
        parts = {**getattr(value, "__dict__", {}), "type": type(value)}
        slots = getattr(type(value), "__slots__", ())
        wraps = isinstance(value, functools.partial | property | staticmethod | classmethod)
        if wraps or isinstance(value, types.MethodType | types.BuiltinMethodType):
            slots = "func", "args", "keywords", "fget", "__func__", "__self__"
        parts |= {name: getattr(value, name) for name in slots if hasattr(value, name)}
    for name, part in parts.items():
        yield Reached(f"{path}.{name}", part)


def own_generators(*roots: object) -> list[Any]:
    """The random generators that code can reach, other than the global ones."""
    found = {id(r.value): r.value for r in reachable(*roots) if isinstance(r.value, _GENERATORS)}
    return [
        generator
        for generator in found.values()
        if generator not in _GLOBAL_GENERATORS and not isinstance(generator, random.SystemRandom)
    ]


def _content(value: Any) -> bytes:
    """What an object holds by itself, apart from the objects that it refers to."""
    if isinstance(value, Tensor):
        flat = value.detach().cpu().to_dense().flatten().contiguous()
        return f"{value.dtype}{value.shape}".encode() + flat.view(torch.uint8).numpy().tobytes()
    if isinstance(value, np.ndarray):
        content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
        return f"{value.dtype}{value.shape}".encode() + content
    if isinstance(value, types.FunctionType):
        return _content(value.__code__)
    if isinstance(value, types.CodeType):
        return b"\0".join([value.co_code, *map(_content, (*value.co_consts, value.co_names))])
    if isinstance(value, set | frozenset | tuple):
        plain = [repr(item) for item in value if isinstance(item, _SCALARS)]
        return repr(plain if isinstance(value, tuple) else sorted(plain)).encode()
    if isinstance(value, dict | list | deque):
        return str(len(value)).encode()
    if isinstance(value, types.BuiltinFunctionType | type | np.ufunc):
        return value.__name__.encode()
    return (repr(value) if isinstance(value, _SCALARS) else type(value).__name__).encode()


def fingerprints(*roots: object) -> dict[str, str]:
    """A digest of everything that can be reached, by its path. Any process gives the same."""
    return {r.path: hashlib.sha256(_content(r.value)).hexdigest()[:16] for r in reachable(*roots)}


def digest(*roots: object) -> str:
    return hashlib.sha256(repr(fingerprints(*roots)).encode()).hexdigest()

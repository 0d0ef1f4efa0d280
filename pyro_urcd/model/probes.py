"""What dataflow cannot show, because it passes through Python numbers, found by further runs."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

from ..execution.runner import first_success
from ..seeding import seeded
from .call import Call, Model, are_equal, leaves
from .dataflow import tensors_in
from .handler import bounds_of
from .structure import Names
from .tracing import Tracer


class Rerun:
    """Runs a traced model at other arguments, with the same latents where they fit."""

    def __init__(self, function: Model, trace: Tracer, minibatches: Names | None) -> None:
        self.function, self.minibatches = function, minibatches
        self.latents = {
            n: trace.values[n] for n, own in trace.nodes.items() if own.kind == "latent"
        }

    def __call__(self, call: Call, afresh: bool = False) -> Tracer | None:
        """The trace, or None if the model fails there."""
        known = {} if afresh else self.latents
        try:
            return first_success(lambda: Tracer(known, self.minibatches).run(self.function, call))
        except Exception:
            return None


def follow_bounds(trace: Tracer, call: Call, rerun: Rerun) -> None:
    """A bound that moves from run to run comes from the sites that became Python numbers."""
    escaped = {source for source in trace.flow.escaped if source.site}
    other = rerun(call, afresh=True) if escaped else None
    for name, end in _moved_bounds(trace, other) if other else ():
        trace.nodes[name].bounds[end] |= escaped


def _moved_bounds(first: Tracer, second: Tracer) -> list[tuple[str, str]]:
    return [
        (name, end)
        for name in first.nodes.keys() & second.nodes.keys()
        for end, bound in bounds_of(first.laws.get(name)).items()
        if not are_equal(bound, bounds_of(second.laws.get(name)).get(end, bound))
    ]


class Numbers(NamedTuple):
    """What becomes of the arguments that are plain numbers.

    Attributes:
        observed: For each observed site, the numbers that its data come from.
        read: For each site, the observed sites whose numbers its distribution reads.
        bounds: For each site and bound of its support, the numbers that set it.
        idle: The numbers that the model never looks at.
    """

    observed: dict[str, Names]
    read: dict[str, Names]
    bounds: dict[tuple[str, str], Names]
    idle: list[str]


class _Untouchable:
    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("the argument is used")

    __bool__ = __eq__ = __ne__ = __hash__ = __array__ = _refuse


def probe_numbers(trace: Tracer, call: Call, rerun: Rerun) -> Numbers:
    """Change each number in turn, and see what follows."""
    found, tensors = Numbers({}, {}, {}, []), {id(leaf) for leaf in leaves(call.values)}
    untraced = [
        name
        for name, node in trace.nodes.items()
        if node.kind == "observed" and not any(id(source.root) in tensors for source in node.data)
    ]
    for name in call.opaque:
        others = {other: value for other, value in call.originals.items() if other != name}
        if rerun(replace(call, originals=others).with_values({name: _Untouchable()})):
            found.idle.append(name)
        elif name in call.numbers:
            value, pair = call.values[name], []
            for number in (value, value + 1 if abs(value) < 10 else value - value // 2):
                with seeded(0):
                    pair.append(rerun(call.with_values({name: number})))
            if pair[0] and pair[1]:
                _compare(name, pair[0], pair[1], untraced, found)
    return found


def _compare(number: str, first: Tracer, second: Tracer, sites: list[str], found: Numbers) -> None:
    """Laws that change before the number is observed have read it outside `obs=`."""
    for bound in _moved_bounds(first, second):
        found.bounds[bound] = (*found.bounds.get(bound, ()), number)
    readers, is_seen = [], False
    for name in (name for name in first.nodes if name in second.nodes):
        laws = [list(tensors_in(trace.laws.get(name))) for trace in (first, second)]
        readers += [name] * (not is_seen and not are_equal(*laws))
        data = [trace.nodes[name].observation for trace in (first, second)]
        if name in sites and not are_equal(*data):
            found.observed[name] = (*found.observed.get(name, ()), number)
            found.read.update(dict.fromkeys(readers, (name,)))
            is_seen = True

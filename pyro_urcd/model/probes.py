"""What dataflow cannot show, because it passes through Python numbers, found by further runs."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

from ..execution.runner import first_success
from ..execution.vmap import Values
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

    def __call__(
        self, call: Call, afresh: bool = False, data: Values | None = None
    ) -> Tracer | None:
        """The trace, or None if the model fails there. Observed sites may be given other `data`."""

        def attempt() -> Tracer:
            tracer = Tracer({} if afresh else self.latents, self.minibatches)
            tracer.given = data or {}
            return tracer.run(self.function, call)

        try:
            return first_success(attempt)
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


def probe_numbers(trace: Tracer, call: Call, rerun: Rerun, thorough: bool) -> Numbers:
    """Change each number in turn, and see what follows; unless `thorough`, only for data."""
    found, tensors = Numbers({}, {}, {}, []), {id(leaf) for leaf in leaves(call.values)}
    untraced = {
        name: trace.values[name]
        for name, node in trace.nodes.items()
        if node.kind == "observed" and not any(id(source.root) in tensors for source in node.data)
    }
    for name in (name for name in call.opaque if thorough or untraced or name in trace.nodes):
        others = {other: value for other, value in call.originals.items() if other != name}
        if rerun(replace(call, originals=others).with_values({name: _Untouchable()})):
            found.idle.append(name)
        elif name in call.numbers:
            value, pair = call.values[name], []
            for number in (value, value + 1 if abs(value) < 10 else value - value // 2):
                with seeded(0):
                    pair.append(rerun(call.with_values({name: number}), data=untraced))
            if pair[0] and pair[1]:
                _compare(name, pair[0], pair[1], untraced, found)
    return found


def _compare(number: str, first: Tracer, second: Tracer, data: Values, found: Numbers) -> None:
    """Both runs went on with the same data, so a law that differs has read the number itself."""
    for bound in _moved_bounds(first, second):
        found.bounds[bound] = (*found.bounds.get(bound, ()), number)
    for name in data.keys() & first.nodes.keys() & second.nodes.keys():
        if are_equal(first.nodes[name].observation, second.nodes[name].observation):
            continue
        found.observed[name] = (*found.observed.get(name, ()), number)
        for reader in first.laws.keys() & second.laws.keys():
            if not are_equal(*(list(tensors_in(trace.laws[reader])) for trace in (first, second))):
                found.read[reader] = (*found.read.get(reader, ()), name)

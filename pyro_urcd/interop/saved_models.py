"""A guide's model in a file: its structure, a fingerprint, and its arguments without data."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import frames
from ..execution.isolation import unchecked
from ..execution.vmap import Values
from ..model import BoundModel, ModelStructure
from ..model.call import Call, Model
from ..model.handler import as_value, can_score
from ..model.tracing import Tracer
from .saved_calls import Record, call_record, is_plain, restore_call, stand_ins


class _Fingerprint(NamedTuple):
    """A site's shape and, if it is repeatable, its log-density at the saved latents."""

    shape: tuple[int, ...] | None = None
    score: float | None = None


def _run(
    model: Model, call: Call, structure: ModelStructure, latents: Values
) -> dict[str, _Fingerprint]:
    with unchecked(model):
        trace, found = Tracer(latents, structure.minibatches).run(model, call), {}
        for name in trace.nodes.keys() & trace.laws.keys():
            law, given = trace.laws[name], trace.nodes[name].observation
            value = trace.values[name] if given is None else as_value(name, given, law)
            score = float(law.log_prob(value).double().sum()) if can_score(law, value) else math.nan
            found[name] = _Fingerprint(np.shape(value), score if math.isfinite(score) else None)
    return found


def _fingerprints(
    model: Model, call: Call, structure: ModelStructure, latents: Values
) -> dict[str, _Fingerprint]:
    first, *others = (_run(model, call, structure, latents) for _ in range(3))
    return {
        name: own if all(other.get(name) == own for other in others) else _Fingerprint(own.shape)
        for name, own in sorted(first.items())
    }


@contextlib.contextmanager
def trying_model(model: Any) -> Iterator[None]:
    """Say that an error in the enclosed runs of a model means that it is the wrong one."""
    if not callable(model):
        raise ValueError("the file holds a guide; pass its model to load as model=")
    try:
        yield
    except Exception as error:
        message = f"model is not the guide's model: it fails on the saved arguments ({error})"
        raise ValueError(message) from error


def _needed(structure: ModelStructure) -> set[str]:
    """The arguments that a guide needs to decode its latents."""
    computed = structure.reparameterized()
    sites = [structure.sites[name] for name in {*computed, *structure.ancestors(computed)}]
    data = [structure.sites[name] for site in sites for name in site.reads_data]
    bounds = [structure.sites[name].bounds_from for name in structure.names("latent")]
    names = [*(site.arguments for site in sites), *(site.data_from for site in data), *bounds]
    return {name for own in names for name in own}


def _without_data(
    model: BoundModel, latents: Values, keeps_covariates: bool
) -> tuple[Call, list[str], list[str]]:
    """A call that runs alike, the arguments that it makes up, and those that must be withheld."""
    structure, call = model.structure, model.call
    real = _run(model.function, call, structure, latents)

    def runs_alike(other: Call) -> bool:
        try:
            found = _run(model.function, other, structure, latents)
        except Exception:
            return False
        return found.keys() == real.keys() and all(
            found[name].shape == own.shape and (own.score is None or found[name].score is not None)
            for name, own in real.items()
        )

    made_up, withheld, needed = [], [], _needed(structure)
    tables = [n for n, v in call.originals.items() if call.as_given and frames.is_tabular(v)]
    as_arrays = {name: call.values[name].cpu().numpy() for name in tables}
    if tables and not runs_alike(dataclasses.replace(call, originals=call.originals | as_arrays)):
        withheld += tables
    for name, argument in structure.arguments.items():
        value, is_data = call.values[name], argument.role == "observed"
        if name in withheld or value is None or not is_plain(value):
            continue
        trials: list[Iterator[Call]] = []
        is_array = isinstance(value, Tensor | dict | list | tuple)
        if name not in needed and not keeps_covariates and is_array and not is_data:
            trials.append(stand_ins(call, name))
        if name not in needed and is_data:
            counts = not argument.observed
            trials += [stand_ins(call, name, counts=counts)] * (counts or not keeps_covariates)
            trials += [stand_ins(call, name, argument.observed)] * (not counts)
        if found := next(filter(runs_alike, itertools.chain(*trials)), None):
            call = found
            made_up.append(name)
        elif is_data:
            withheld.append(name)
    return call, made_up, withheld


def model_record(model: BoundModel, latents: Values, keeps_covariates: bool) -> Record:
    """With `keeps_covariates`, only the observed data are left out."""
    call, made_up, withheld = _without_data(model, latents, keeps_covariates)
    fingerprint = _fingerprints(model.function, call, model.structure, latents)
    for name, own in fingerprint.items():
        site = model.structure.sites.get(name)
        if site and set(site.data_from) & set(withheld):  # its score would give the data away
            fingerprint[name] = _Fingerprint(own.shape)
    return {
        "call": call_record(call, withheld),
        "made_up": made_up,
        "structure": model.structure.as_record(),
        "latents": latents,
        "fingerprint": fingerprint,
    }


def checked_model(
    saved: Record, model: Any, arguments: Mapping[str, Any]
) -> tuple[Call, ModelStructure]:
    """The arguments and the structure, if this model has the saved fingerprint."""
    structure = ModelStructure.from_record(saved["structure"])
    arguments = {name: structure.ordered(name, value) for name, value in arguments.items()}
    absent = {name: value for name, value in arguments.items() if name in saved["call"]["absent"]}
    call = restore_call(saved["call"], absent)
    with trying_model(model):
        found = _fingerprints(model, call, structure, saved["latents"])
    for name in sorted(found.keys() | saved["fingerprint"].keys()):
        old = _Fingerprint(*saved["fingerprint"].get(name, ()))
        new = found.get(name, _Fingerprint())
        if old.shape != new.shape:
            raise ValueError(
                f"model is not the guide's model: site {name!r} has shape {new.shape}, but had "
                f"{old.shape}"
            )
        if old.score is not None and (
            new.score is None or abs(old.score - new.score) > 1e-4 * (1 + abs(old.score))
        ):
            raise ValueError(
                f"model is not the guide's model: site {name!r} has another distribution. If the "
                "model has parameters of its own, restore those first"
            )
    return restore_call(saved["call"], arguments), structure

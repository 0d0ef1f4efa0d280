"""Guides as plain descriptions, and back. A model is code, so the user passes it in again."""

import contextlib
import dataclasses
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyro

from .. import internals
from ..archive import restore
from ..execution.isolation import isolated, unchecked
from ..execution.vmap import Values
from ..inference import AmortizedGuide, AutoMixture
from ..inference.amortized.datasets import DataLayout
from ..inference.amortized.estimator import Estimator
from ..inference.amortized.groups import Groups
from ..inference.amortized.scaling import LatentScaling
from ..inference.auto_mixture.guide import Recorded
from ..model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ..model.call import Call, Model
from ..model.handler import as_value, can_score
from ..model.tracing import Tracer
from ..training.loop import History
from .saved_laws import Record, call_record, family_record, passed, restore_call, restore_family


class _Fingerprint(NamedTuple):
    """A site's shape and, if it is repeatable, its log-density at the saved latents."""

    shape: tuple[int, ...] | None = None
    score: float | None = None


def _fingerprints(
    model: Model, call: Call, structure: ModelStructure, latents: Values
) -> dict[str, _Fingerprint]:
    def run() -> dict[str, _Fingerprint]:
        trace, found = Tracer(latents, structure.minibatches).run(model, call), {}
        for name in trace.nodes.keys() & trace.laws.keys():
            law, given = trace.laws[name], trace.nodes[name].observation
            value = trace.values[name] if given is None else as_value(name, given, law)
            score = float(law.log_prob(value).double().sum()) if can_score(law, value) else None
            found[name] = _Fingerprint(np.shape(value), score)
        return found

    with unchecked(model):
        first, *others = (run() for _ in range(3))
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


def _model_record(model: BoundModel, latents: Values) -> Record:
    return {
        "call": call_record(model.call),
        "structure": model.structure.as_record(),
        "latents": latents,
        "fingerprint": _fingerprints(model.function, model.call, model.structure, latents),
    }


def _checked_model(saved: Record, model: Any) -> tuple[Call, ModelStructure]:
    call, structure = restore_call(saved["call"]), ModelStructure.from_record(saved["structure"])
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
    return call, structure


def amortized_record(guide: AmortizedGuide) -> Record:
    model, estimator, local = guide.joint.model, guide.estimator, guide.estimator.local
    latents = {name: model.example[name] for name in model.structure.names("latent")}
    return {
        **_model_record(model, latents),
        "inferred": list(guide.joint.space.sites),
        "vectorize": model.vectorize,
        "datasets": guide.datasets._asdict(),
        "components": family_record(estimator.law.components),
        "sizes": estimator.sizes,
        "groups": None if local is None else (local.shared, local.local, local.members),
        "history": dataclasses.asdict(guide.history),
        "failure_rate": guide.failure_rate,
        "family": guide.family,
        "state": dict(guide.state_dict()),
    }


def restore_amortized(saved: Record, modules: dict[str, Any]) -> AmortizedGuide:
    function = modules["model"]
    model = BoundModel.restore(function, *_checked_model(saved, function), saved["latents"])
    model = dataclasses.replace(model, vectorize=saved["vectorize"])
    space = LatentSpace(model, saved["inferred"], soft_box=True)
    datasets = DataLayout(**saved["datasets"])
    example = datasets.data(
        model.call, {name: model.example[name][None] for name in datasets.shapes}
    )
    encoder = datasets.encoder(
        example, passed(modules, "encoder") if datasets.kind == "own" else None
    )
    groups = saved["groups"] and Groups(*saved["groups"])
    estimator = Estimator(
        encoder, restore_family(saved["components"], {}), groups, example, *saved["sizes"]
    )
    guide = AmortizedGuide(LogJoint(model, space), LatentScaling(space.size), datasets, estimator)
    restore(guide, saved["state"])
    guide.history = History(**saved["history"])
    guide.failure_rate, guide.family = saved["failure_rate"], saved["family"]
    return guide.eval()


def autoguide_record(guide: AutoMixture) -> Record:
    if guide.prototype_trace is None or guide.bound is None:
        raise ValueError("the guide has not been trained or called yet, or it has lost its model")
    if guide.master is not None:
        raise ValueError("the guide is part of an AutoGuideList; save the parameter store instead")
    sites = guide.prototype_trace.iter_stochastic_nodes()
    return {
        **_model_record(guide.bound, {name: site["value"].detach() for name, site in sites}),
        "num_components": guide.num_components,
        "rank": guide.rank,
        "encoded": {name: site.arguments for name, site in guide.encoded.items()},
        "num_steps": guide.num_steps,
        "relative": guide.mixture is not None and guide.mixture.relative,
        "has_own_plates": guide.create_plates not in (None, guide.row_plates),
        "state": dict(guide.state_dict()),
    }


def restore_autoguide(saved: Record, modules: dict[str, Any]) -> AutoMixture:
    model, encoded = modules["model"], saved["encoded"]
    call, structure = _checked_model(saved, model)
    encoders = passed(modules, "encoders") if encoded else {}
    if encoders.keys() != encoded.keys():
        raise ValueError(f"encoders must have the keys {list(encoded)}")
    hidden = set(structure.names("latent")) - saved["latents"].keys()
    guide = AutoMixture(
        pyro.poutine.block(model, hide_fn=lambda msg: msg["name"] in hidden),
        saved["num_components"],
        rank=saved["rank"],
        encoders={name: encoders[name] for name in encoded},
        create_plates=passed(modules, "create_plates") if saved["has_own_plates"] else None,
    )
    guide.recorded = Recorded(structure, encoded)
    # A name of its own, or another guide's entries in the parameter store would replace its own.
    internals.rename(guide, f"AutoMixture_{uuid.uuid4().hex[:8]}")
    with isolated(model):
        call(guide)
        restore(guide, saved["state"])
    guide.num_steps = saved["num_steps"]
    if guide.mixture is not None:
        guide.mixture.relative = saved["relative"]
    return guide

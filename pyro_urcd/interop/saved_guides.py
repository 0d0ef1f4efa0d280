"""Guides as plain descriptions, and back. A model is code, so the user passes it in again."""

import dataclasses
from typing import Any

import pyro
import torch

from .. import internals
from ..archive import restore
from ..execution.isolation import unchecked
from ..inference import AmortizedGuide, AutoMixture
from ..inference.amortized.datasets import DataLayout
from ..inference.amortized.estimator import Estimator
from ..inference.amortized.groups import Groups
from ..inference.amortized.scaling import LatentScaling
from ..inference.auto_mixture.drift import UNKNOWN
from ..inference.auto_mixture.guide import Recorded
from ..inference.simulators.problem import joint_for
from ..inference.simulators.tables import WithStoredData
from ..model import BoundModel
from ..training.loop import History
from .saved_calls import Record
from .saved_laws import family_record, passed, restore_family
from .saved_models import checked_model, model_record


def amortized_record(guide: AmortizedGuide) -> Record:
    model, estimator = guide.joint.model, guide.estimator
    is_stored = isinstance(model.function, WithStoredData)
    return {
        **model_record(model, model.latents, keeps_covariates=True),
        "inferred": list(guide.joint.space.sites),
        "derived": guide.derived,
        "ranges": guide.ranges,
        "placeholders": model.function.placeholders if is_stored else None,  # type: ignore[attr-defined]
        "vectorize": model.vectorize,
        "allowance": model.allowance,
        "datasets": guide.datasets._asdict(),
        "components": family_record(estimator.law.components),
        "sizes": estimator.sizes,
        "groups": estimator.groups and tuple(estimator.groups),
        "history": dataclasses.asdict(guide.history),
        "failure_rate": guide.failure_rate,
        "family": guide.family,
        "state": dict(guide.state_dict()),
    }


def restore_amortized(saved: Record, modules: dict[str, Any]) -> AmortizedGuide:
    function = modules["model"]
    if saved["placeholders"] and callable(function):
        function = WithStoredData(function, saved["placeholders"])
    call, structure = checked_model(saved, function, modules["arguments"])
    model = BoundModel.restore(function, call, structure, saved["latents"])
    model = dataclasses.replace(model, vectorize=saved["vectorize"], allowance=saved["allowance"])
    joint = joint_for(model, saved["inferred"], saved["ranges"])
    datasets = DataLayout(**saved["datasets"])
    example = datasets.data(call, {name: model.example[name][None] for name in datasets.shapes})
    example = example._replace(rows=example.rows.nan_to_num(), present=example.present | True)
    encoder = datasets.encoder(example, passed(modules, "encoder") if datasets.is_own else None)
    groups = saved["groups"] and Groups(*saved["groups"])
    estimator = Estimator(
        encoder, restore_family(saved["components"], {}), groups, example, *saved["sizes"]
    )
    scaling = LatentScaling(joint.space.size)
    guide = AmortizedGuide(joint, scaling, datasets, estimator, saved["ranges"], saved["derived"])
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
    latents = {name: site["value"].detach() for name, site in sites}
    return {
        **model_record(guide.bound, latents, keeps_covariates=False),
        "num_components": guide.num_components,
        "rank": guide.rank,
        "encoded": {name: site.arguments for name, site in guide.encoded.items()},
        "num_steps": guide.num_steps,
        "relative": guide.mixture is not None and guide.mixture.relative,
        "digest": UNKNOWN if guide.mixture is None else int(guide.mixture.state[1]),
        "has_own_plates": guide.create_plates not in (None, guide.row_plates),
        "state": dict(guide.state_dict()),
    }


def restore_autoguide(saved: Record, modules: dict[str, Any]) -> AutoMixture:
    model, encoded = modules["model"], saved["encoded"]
    call, structure = checked_model(saved, model, modules["arguments"])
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
    guide.take_own_name()
    with unchecked(model):
        call(guide)
        restore(guide, saved["state"])
    if set(saved["made_up"]) - modules["arguments"].keys():
        internals.forget_training_arguments(guide)
    guide.num_steps = saved["num_steps"]
    if guide.mixture is not None:
        guide.mixture.state = torch.tensor([float(saved["relative"]), saved.get("digest", UNKNOWN)])
    return guide

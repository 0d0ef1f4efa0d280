"""Laws and generators as plain descriptions, and back."""

import copy
import dataclasses
from typing import Any

import torch
from torch import nn

from .. import nn as parts
from ..archive import restore
from ..data.inputs import Argument, Signature
from ..data.outcomes import Outcomes
from ..data.supports import Support
from ..distributions import Pushforward
from ..model import ModelStructure
from ..model.ensemble import Ensemble
from ..nn import ConditionalMixture, Family
from ..nn.generators import RandomFeatureGenerator
from ..nn.network import Fallback, ResidualNetwork
from ..simulation import PredictiveLaw
from ..simulation.distillation.members import EnsembleLaw
from ..simulation.distillation.report import DistillationReport
from ..simulation.distillation.uncertainty import PositiveMeans
from ..training.loop import History
from .saved_calls import Record, call_record, is_plain, restore_call

_MOVING = {kind.__name__: kind for kind in (parts.MovingGaussians, parts.MovingAtoms, parts.Chain)}


def passed(modules: dict[str, Any], name: str) -> Any:
    """A copy of one of the user's own objects, which a file cannot hold."""
    if modules.get(name) is None:
        raise ValueError(
            f"the file was saved with your own {name}; pass one like it to load as {name}="
        )
    return copy.deepcopy(modules[name])


def generators_record(law: Pushforward) -> Record:
    own = [isinstance(g, RandomFeatureGenerator) for g in law.generators]
    return {
        "features": [len(g.offset) for g in law.generators] if all(own) else None,
        "shapes": [law.latent_dim, tuple(law.batch_shape), tuple(law.event_shape)],
        "state": dict(nn.ModuleList(law.generators).state_dict()),
    }


def restore_generators(saved: Record, modules: dict[str, Any]) -> Pushforward:
    latent_dim, batch_shape, event_shape = saved["shapes"]
    if saved["features"] is None:
        generators = passed(modules, "network")
        generators = (
            [generators] if not isinstance(generators, list | tuple | nn.ModuleList) else generators
        )
    else:
        generators = [
            RandomFeatureGenerator(event_shape, count, 1.0) for count in saved["features"]
        ]
    restore(nn.ModuleList(generators).requires_grad_(False), saved["state"])
    return Pushforward(
        generators if len(generators) > 1 else generators[0], latent_dim, event_shape
    ).expand(batch_shape)


def family_record(family: Any) -> Record:
    kind, event_shape = type(family), tuple(family.event_shape)
    if kind in _MOVING.values():
        options = {"diagonal": family.diagonal} if kind is parts.MovingGaussians else {}
        details = {
            "size": family.num_components,
            "support": dataclasses.asdict(family.support),
            "options": options,
        }
    elif kind is parts.Labels:
        details = {"values": family.atoms[:, 0]}
    elif kind is parts.Choices:
        details = {"size": family.num_components, "values": family.values}
    elif kind is parts.Inflated:
        smooth = family_record(family.gaussians)
        details = {"gaussians": smooth, "atoms": family.atoms, "limits": family.limits}
    elif kind is parts.Joint:
        details = {"parts": list(map(family_record, family.parts)), "at": family.coordinates}
    elif kind is parts.NearbyAtoms:
        details = {"sizes": (family.num_atoms, family.num_outputs)}
    elif kind is parts.FixedAtoms:
        details = {
            "shape": tuple(family.atoms.shape),
            "weighted": family.weights is not None,
            "bandwidth": family.bandwidth,
        }
    elif kind in (parts.Generators, PositiveMeans):
        details = {"size": family.num_outputs}
    elif kind is parts.FixedComponents and isinstance(family.components, Pushforward):
        details = {"generators": generators_record(family.components)}
    else:
        return {"kind": "own", "size": family.num_outputs, "event_shape": event_shape}
    return {"kind": kind.__name__, "event_shape": event_shape, **details}


def restore_family(saved: Record, modules: dict[str, Any]) -> Family:
    match saved["kind"]:
        case kind if kind in _MOVING:
            return _MOVING[kind](
                saved["size"],
                saved["event_shape"],
                support=Support(**saved["support"]),
                **saved["options"],
            )
        case "Labels":
            return parts.Labels(saved["values"])
        case "Choices":
            return parts.Choices(saved["size"], saved["values"])
        case "Inflated":
            gaussians: Any = restore_family(saved["gaussians"], modules)
            return parts.Inflated(gaussians, saved["atoms"], saved["limits"])
        case "Joint":
            return parts.Joint([restore_family(p, modules) for p in saved["parts"]], saved["at"])
        case "NearbyAtoms":
            return parts.NearbyAtoms(*saved["sizes"])
        case "FixedAtoms":
            weights = torch.ones(saved["shape"][:2]) if saved["weighted"] else None
            return parts.FixedAtoms(
                torch.zeros(saved["shape"]), weights=weights, bandwidth=saved["bandwidth"]
            )
        case "Generators":
            return parts.Generators(saved["size"], saved["event_shape"])
        case "PositiveMeans":
            return PositiveMeans(saved["size"])
        case "FixedComponents":
            return parts.FixedComponents(restore_generators(saved["generators"], modules))
    family = passed(modules, "components")
    if (family.num_outputs, family.event_shape) != (saved["size"], saved["event_shape"]):
        raise ValueError("components differs in size or event shape from the saved family")
    return family


def _as_text(labels: dict[int, list[Any]]) -> dict[int, list[Any]]:
    """Labels such as intervals and dates are matched by their spelling, so that is saved."""
    return {index: [v if is_plain(v) else str(v) for v in own] for index, own in labels.items()}


def law_record(law: Any) -> Record:
    network, is_own = law.network, not isinstance(law.network, ResidualNetwork)
    children = {
        name: law_record(child)
        for name, child in law.named_children()
        if name in ("mean_law", "parts")
    }
    distilled = ensemble = None
    if isinstance(law, PredictiveLaw):
        structure = law.structure and law.structure.as_record()
        distilled = {"structure": structure, "extrapolate": law.extrapolate}
    if isinstance(law, EnsembleLaw):
        inputs = [argument.name for argument in law.signature.arguments]
        call = law.call.with_values({n: torch.zeros_like(law.call.values[n]) for n in inputs})
        ensemble = {"call": call_record(call), "size": len(network.members)}
    signature = dataclasses.asdict(law.signature)
    for argument in signature["arguments"]:
        argument["levels"] = _as_text(argument["levels"])
    return {
        "signature": signature,
        "family": family_record(law.components),
        "network": None if is_own else network.sizes,
        "fallback": law.fallback and law.fallback.network.sizes,
        "has_feature_map": law.feature_map is not None,
        "history": law.history and dataclasses.asdict(law.history),
        "resting": law._resting,
        "outcomes": {"columns": law.outcomes.columns, "labels": _as_text(law.outcomes.labels)},
        "trainable": [name for name, p in law.named_parameters() if p.requires_grad],
        "report": tuple(law.report) if hasattr(law, "report") else None,
        "distilled": distilled,
        "children": children,
        "part_shape": getattr(law, "part_shape", None),
        "ensemble": ensemble,
        "state": {n: t for n, t in law.state_dict().items() if n.partition(".")[0] not in children},
    }


def restore_law(saved: Record, modules: dict[str, Any]) -> ConditionalMixture:
    arguments = [Argument(**argument) for argument in saved["signature"]["arguments"]]
    signature = Signature(**{**saved["signature"], "arguments": arguments})
    family = restore_family(saved["family"], modules)
    law: Any
    if saved["ensemble"]:
        members, count = passed(modules, "model"), saved["ensemble"]["size"]
        if not isinstance(members, list | tuple | nn.ModuleList) or len(members) != count:
            raise ValueError(f"model must be the list of the ensemble's {count} members")
        call = restore_call(saved["ensemble"]["call"], modules["arguments"])
        law = EnsembleLaw(signature, family, Ensemble(list(members)), call)
    else:
        options = saved["network"] or {"network": passed(modules, "network")}
        feature_map = passed(modules, "feature_map") if saved["has_feature_map"] else None
        law = (PredictiveLaw if saved["distilled"] else ConditionalMixture)(
            signature, family, feature_map=feature_map, **options
        )
    if saved["fallback"]:
        law.fallback = Fallback(saved["fallback"], law.network, saved["state"]["fallback.columns"])
    restore(law, saved["state"])
    for name, child in saved["children"].items():
        setattr(law, name, restore_law(child, modules))
    for name, parameter in law.named_parameters():
        parameter.requires_grad_(name in saved["trainable"])
    law.history, law._resting = saved["history"] and History(**saved["history"]), saved["resting"]
    law.outcomes = Outcomes(**saved["outcomes"])
    if saved["report"]:
        law.report, law.part_shape = DistillationReport(*saved["report"]), saved["part_shape"]
    if distilled := saved["distilled"]:
        law.structure = distilled["structure"] and ModelStructure.from_record(
            distilled["structure"]
        )
        law.extrapolate = distilled["extrapolate"]
    return law.eval()

"""Guides as plain descriptions, and back. A model is code, so the user passes it in again."""

import dataclasses
import uuid
from collections.abc import Callable
from typing import Any

import pyro
import torch
from torch import Tensor

from ..archive import restore
from ..inference import AmortizedGuide, AutoMixture
from ..inference.coding import Layout
from ..inference.datasets import DataLayout
from ..inference.density import unvalidated
from ..inference.estimator import Estimator
from ..inference.groups import Groups
from ..inference.problem import Problem
from ..simulation.call import Call
from ..simulation.sites import Inspector, blocked, isolated
from ..training.loop import History
from .saved_laws import build_family, describe_family, passed


def _fingerprint(
    model: Callable[..., Any], call: Call, latents: dict[str, Tensor]
) -> dict[str, Any]:
    """Each site's shape and, if it is repeatable, its log-density at these latents."""

    def run() -> dict[str, Any]:
        sites = Inspector(latents, keep_data=True).run(model, call, follow=False).sites
        return {
            name: (
                tuple(site.value.shape),
                float(site.fn.log_prob(site.value).double().sum()) if site.has_density else None,
            )
            for name, site in sites.items()
            if site.fn is not None
        }

    with isolated(call, model), unvalidated():
        runs = [run() for _ in range(3)]
    return {
        n: own if all(other.get(n) == own for other in runs) else (own[0], None)
        for n, own in runs[0].items()
    }


def _check_model(model: Any, call: Call, saved: dict[str, Any]) -> None:
    if not callable(model):
        raise ValueError("the file holds a guide; pass its model to load as model=")
    try:
        found = _fingerprint(model, call, saved["latents"])
    except Exception as error:
        raise ValueError(
            f"model is not the guide's model: it fails on the saved arguments ({error})"
        ) from error
    for name in sorted(found.keys() | saved["fingerprint"].keys()):
        (shape, score), (own_shape, own_score) = (
            sites.get(name, (None, None)) for sites in (saved["fingerprint"], found)
        )
        if shape != own_shape:
            raise ValueError(
                f"model is not the guide's model: site {name!r} has shape {own_shape}, but had "
                f"{shape}"
            )
        if score is not None and (
            own_score is None or abs(score - own_score) > 1e-4 * (1 + abs(score))
        ):
            raise ValueError(
                f"model is not the guide's model: site {name!r} has another distribution. If the "
                "model has parameters of its own, restore those first"
            )


def _describe_model(
    model: Callable[..., Any], call: Call, latents: dict[str, Tensor]
) -> dict[str, Any]:
    return {
        "call": [call.values, call.num_positional],
        "latents": latents,
        "fingerprint": _fingerprint(model, call, latents),
    }


def describe_amortized(guide: AmortizedGuide) -> dict[str, Any]:
    problem, datasets, estimator, local = (
        guide.problem,
        guide.datasets,
        guide.estimator,
        guide.estimator.local,
    )
    latents = {name: site.value for name, site in problem.sites.items() if site.kind == "latent"}
    return {
        **_describe_model(problem.model, problem.call, latents),
        "sites": [problem.observed, problem.latents, bool(datasets.varying)],
        "shapes": {name: tuple(shape) for name, shape in guide.layout.shapes.items()},
        "datasets": {
            name: getattr(datasets, name)
            for name in ("kind", "varying", "covariates", "max_rows", "sizes_vary")
        },
        "components": describe_family(estimator.law.components),
        "sizes": estimator.sizes,
        "groups": None if local is None else (local.shared, local.local, local.members),
        "history": dataclasses.asdict(guide.history),
        "failure_rate": guide.failure_rate,
        "family": guide.family,
        "state": dict(guide.state_dict()),
    }


def build_amortized(saved: dict[str, Any], modules: dict[str, Any]) -> AmortizedGuide:
    model, call = modules.get("model"), Call(*saved["call"])
    _check_model(model, call, saved)
    problem = Problem(model, call, *saved["sites"])  # type: ignore[arg-type]
    datasets = DataLayout(
        problem, [], passed(modules, "encoder") if saved["datasets"]["kind"] == "own" else "flat"
    )
    vars(datasets).update(saved["datasets"])
    example = datasets.data(
        problem.call, {name: problem.sites[name].value[None] for name in problem.observed}
    )
    groups = saved["groups"] and Groups(*saved["groups"])
    estimator = Estimator(
        datasets.encoder(example),
        build_family(saved["components"], {}),
        groups,
        example,
        *saved["sizes"],
    )
    guide = AmortizedGuide(
        problem, Layout({n: torch.Size(s) for n, s in saved["shapes"].items()}), datasets, estimator
    )
    restore(guide, saved["state"])
    guide.history, guide.failure_rate, guide.family = (
        History(**saved["history"]),
        saved["failure_rate"],
        saved["family"],
    )
    return guide.eval()


def describe_auto(guide: AutoMixture) -> dict[str, Any]:
    if guide.prototype_trace is None:
        raise ValueError("the guide has not been trained or called yet")
    if guide.master is not None:
        raise ValueError("the guide is part of an AutoGuideList; save the parameter store instead")
    first = guide.prototype_trace.nodes["_INPUT"]
    call = guide.bind(first["args"], first["kwargs"])
    latents = {
        name: site["value"].detach() for name, site in guide.prototype_trace.iter_stochastic_nodes()
    }
    return {
        **_describe_model(guide.whole_model, call, latents),
        "options": [guide.num_components, guide.rank, list(guide._encoded)],
        "progress": [guide._steps, guide.mixture is not None and guide.mixture.relative],
        "has_own_plates": guide.create_plates not in (None, guide._row_plates),
        "state": dict(guide.state_dict()),
    }


def build_auto(saved: dict[str, Any], modules: dict[str, Any]) -> AutoMixture:
    model, call, (count, rank, encoded) = (
        modules.get("model"),
        Call(*saved["call"]),
        saved["options"],
    )
    _check_model(model, call, saved)
    encoders = passed(modules, "encoders") if encoded else {}
    if set(encoders) != set(encoded):
        raise ValueError(f"encoders must have the keys {encoded}")
    plates = passed(modules, "create_plates") if saved["has_own_plates"] else None
    shown = pyro.poutine.block(
        model,
        hide_fn=lambda msg: (
            msg["type"] == "sample"
            and not msg["is_observed"]
            and msg["name"] in saved["fingerprint"]
            and msg["name"] not in saved["latents"]
        ),
    )
    guide = AutoMixture(
        shown,
        count,
        rank=rank,
        encoders={name: encoders[name] for name in encoded},
        create_plates=plates,
    )
    # A name of its own, or another guide's entries in the parameter store would replace its own.
    guide._pyro_name, guide._searches = f"AutoMixture_{uuid.uuid4().hex[:8]}", False
    store = pyro.get_param_store()
    with store.scope(store.get_state()), blocked(), torch.no_grad():
        call(guide)
        restore(guide, saved["state"])
    guide._steps = saved["progress"][0]
    if guide.mixture is not None:
        guide.mixture.relative = saved["progress"][1]
    return guide

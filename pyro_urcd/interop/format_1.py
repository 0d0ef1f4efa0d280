"""Upgrades a description of format 1 to format 2. Only this file knows the old layout.

Format 1 recorded no structure, so a guide's is found once more, with the sites that the file
names as observed. What its network takes as inputs follows the rules that it was trained under.
"""

import re
from typing import Any

import torch
from torch import Tensor

from ..model import BoundModel
from ..model.call import Call, parameter_names
from ..nn.network import GATE_SPEED, SCALE_SPEED
from .saved_calls import Record, call_record
from .saved_models import trying_model


def upgrade(saved: Record, model: Any) -> Record:
    if saved["kind"] == "law":
        return _law(saved, is_distilled=bool(saved["report"]))
    if saved["kind"] == "generator":
        return saved
    values, num_positional = saved["call"]
    with trying_model(model):
        # The arguments of a model inside a handler were called x, x1 and so on.
        names = dict(
            zip(list(values)[:num_positional], parameter_names(model, num_positional), strict=False)
        )
        call = Call(
            {names.get(name, name): value for name, value in values.items()}, num_positional
        )
        is_auto = saved["kind"] == "autoguide"
        roles = {} if is_auto else dict.fromkeys(saved["sites"][0], "observed")
        found = BoundModel.inspect(model, call, known=saved["latents"], subsampled=is_auto)
        if roles.keys() <= found.structure.sites.keys() and not is_auto:  # else load will say so
            found = BoundModel.inspect(model, call, roles, known=saved["latents"]).with_path()
    saved = saved | {"call": call_record(call), "structure": found.structure.as_record()}
    saved |= {"state": _state(saved["state"], "estimator.local.law.network."), "made_up": []}
    return _autoguide(saved, found) if is_auto else _amortized(saved, found, names)


def _law(saved: Record, is_distilled: bool) -> Record:
    """A distilled law kept no record of its inputs' range, so it still answers everywhere."""
    network, ensemble = saved["network"], saved["ensemble"]
    state = _state(saved["state"], network and "network.")
    if network and "network.embedding.weight" in state:
        network = network | {"embedding_size": state["network.embedding.weight"].shape[-1]}
    if network and network["frequencies"]:  # waves had one fixed amplitude, and inputs no scales
        like = state["network.first.weight"][..., 0].unsqueeze(1)
        state["network.waves.scale"] = torch.full_like(like, 1 / SCALE_SPEED)
        state["network.waves.gate"] = torch.full_like(
            state["network.waves.phase"], 0.3 / GATE_SPEED
        )
    levels = [a["levels"][i] for a in saved["signature"]["arguments"] for i in sorted(a["levels"])]
    has_gaps = [False] * len(state["standardize.centre"]) + [len(own) == 1 for own in levels]
    state["input_summary.has_gaps"] = state["standardize.is_heavy"].new_tensor(has_gaps)
    names = saved["family"].get("names")
    if is_distilled:
        low = torch.full_like(state["standardize.centre"], -torch.inf, dtype=torch.float64)
        state |= {"domain.low": low, "domain.high": -low}
        state |= dict.fromkeys(["domain.step", "domain.slack"], torch.zeros_like(low))
    if ensemble:
        values, num_positional, as_given, count = ensemble
        inputs = [argument["name"] for argument in saved["signature"]["arguments"]]
        call = {"values": values, "size": num_positional, "arrays": inputs * as_given, "absent": []}
        ensemble = {"call": call, "size": count}
    return saved | {
        "state": state,
        "network": network,
        "fallback": None,
        "outcomes": {"columns": saved["outcome_columns"], "labels": {0: names} if names else {}},
        "trainable": _parameters(saved["trainable"], network),
        "resting": _parameters(saved["resting"], network),
        "ensemble": ensemble,
        "distilled": {"structure": None, "extrapolate": False} if is_distilled else None,
        "children": {name: _law(child, True) for name, child in saved["children"].items()},
    }


def _parameters(names: list[str], network: Record | None) -> list[str]:
    renamed = (re.sub(r"^network\.embeddings\.\d+", "network.embedding", name) for name in names)
    return list(dict.fromkeys(renamed)) if network else names


def _state(old: dict[str, Tensor], network: str | None) -> dict[str, Tensor]:
    """Rename buffers, and join the embeddings of the default network with this prefix.

    The training rows serve as cluster centres. Each column's vectors take their own block of
    coordinates, and its unknown category gets their mean, so that every answer stays the same.
    """
    state, blocks = {}, []
    for name, tensor in old.items():
        if network and name.startswith(f"{network}embeddings."):
            blocks.append(torch.cat([tensor.mean(1, keepdim=True), tensor], 1))
        elif name.endswith("training_inputs.rows"):
            prefix = name.replace("training_inputs.rows", "input_summary")
            state[f"{prefix}.centres"] = tensor
            state[f"{prefix}.has_gaps"] = tensor.new_zeros(0, dtype=torch.bool)
        else:
            name = name.replace("training_inputs.radius", "input_summary.radius")
            state[name.replace("standardize.wild", "standardize.is_heavy")] = tensor
    if blocks:
        tables = [torch.block_diag(*member) for member in zip(*blocks, strict=True)]
        state[f"{network}embedding.weight"] = torch.stack(tables) * len(blocks) ** 0.5
    return state


def _autoguide(saved: Record, model: BoundModel) -> Record:
    num_components, rank, encoded = saved["options"]
    num_steps, relative = saved["progress"]
    lengths = {name: len(tensor) for name, tensor in model.call.tensors.items()}
    arguments = {}
    for name in encoded:  # all that were as long as the whole plate, or else as its subsample
        sizes = saved["fingerprint"][name][0][0], len(saved["latents"][name])
        size = sizes[0] if sizes[0] in lengths.values() else sizes[1]
        arguments[name] = [argument for argument, length in lengths.items() if length == size]
    options = {"num_components": num_components, "rank": rank, "encoded": arguments}
    return saved | options | {"num_steps": num_steps, "relative": relative}


def _amortized(saved: Record, model: BoundModel, names: dict[str, str]) -> Record:
    observed, inferred, _ = saved["sites"]
    old, sites = saved["datasets"], model.structure.sites
    shapes = {name: sites[name].shape for name in observed if name in sites}
    varying, covariates = ([names.get(n, n) for n in old[key]] for key in ("varying", "covariates"))
    size = next((shape[0] for shape in shapes.values() if shape), None)
    counts = [n for n, v in model.call.values.items() if type(v) is int and v == size]
    stems = {re.sub(r"\d+", "", name) for name in shapes}
    datasets = {
        "kind": "flat" if old["kind"] == "own" else old["kind"],
        "is_own": old["kind"] == "own",
        "quantiles": 0,
        "shapes": shapes,
        "in_steps": len(shapes) > 1 and len(stems) == len(set(shapes.values())) == 1,
        "covariates": covariates,
        "extras": [n for n in varying if n not in covariates + counts * (old["kind"] == "set")],
        "max_rows": old["max_rows"],
        "sizes_vary": old["sizes_vary"],
    }
    if old["kind"] == "series":
        datasets["max_rows"] = len(shapes) if datasets["in_steps"] else size
    datasets["min_rows"] = 1 if old["kind"] == "set" else datasets["max_rows"]
    renamed = {"centre": "centre", "scale": "scale", "wild": "is_heavy"}
    renamed = {f"layout.{before}": f"scaling.{after}" for before, after in renamed.items()}
    renamed |= {"known": "usual.near.known", "radius": "usual.near.radius"}
    state = {renamed.get(name, name): tensor for name, tensor in saved["state"].items()}
    # Unusual data had only the test by nearest neighbours.
    empty = "usual.precision", "usual.centre", "usual.limits", "simulated.known", "simulated.radius"
    state |= dict.fromkeys(empty, state["scaling.centre"].new_zeros(0))
    others = set(model.structure.names("latent")) - set(inferred)
    computed = model.structure.reparameterized()
    return saved | {
        "inferred": inferred,
        "derived": [name for name in computed if not model.structure.ancestors([name]) & others],
        "ranges": {},
        "placeholders": None,
        "vectorize": True,
        "allowance": None,
        "datasets": datasets,
        "state": state,
    }

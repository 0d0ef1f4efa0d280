"""What `AutoMixture` keeps in Pyro's parameter store, so that a reloaded store is the guide."""

import json
from collections.abc import Collection

import pyro
import torch
from torch import Tensor, nn

from ...model import ModelStructure

_MARK = ".sites_"


def record_name(guide: str, tag: str, sites: Collection[str]) -> str:
    """The name of the entry that says which sites a mixture covers."""
    return f"{guide}{_MARK}{tag}{json.dumps(list(sites))}"


def holds(guide: str, tag: str, sites: Collection[str]) -> bool:
    """Whether the store has a mixture for this guide and layout."""
    store = pyro.get_param_store()
    return f"{guide}.mixture.start_{tag}" in store and record_name(guide, tag, sites) in store


def covered_sites(
    guide: str, structure: ModelStructure, latents: Collection[str]
) -> list[list[str]]:
    """The sites of the stored guides of this name that lack only outcomes, most sites first.

    A model that is called without its data has them as latents, on which nothing else depends.
    """
    prefix, found = guide + _MARK, []
    scored = structure.names("observed", "fixed", "factor")
    for name in list(pyro.get_param_store().keys()):
        sites = json.loads(name[name.index("[", len(prefix)) :]) if name.startswith(prefix) else []
        if sites and set(sites) <= set(latents):
            lacking = set(latents) - set(sites)
            found += [sites] * lacking.isdisjoint(structure.ancestors([*sites, *scored]))
    return sorted(found, key=len, reverse=True)


def shared(name: str, tensor: Tensor) -> Tensor:
    """The store's untrained entry of this name; a new one is this tensor."""
    return pyro.get_param_store().setdefault(name, lambda: nn.Parameter(tensor.detach())).detach()


def register(name: str, encoder: nn.Module, family: nn.Module) -> None:
    """Tie an encoder's parameters and its family's buffers to the store, whose values prevail."""
    pyro.module(name, encoder, update_module_params=True)
    for key, buffer in family.named_buffers():
        if buffer.is_floating_point():
            stored = shared(f"{name}.{key}", buffer)
            if not torch.equal(stored, buffer):
                buffer.copy_(stored)

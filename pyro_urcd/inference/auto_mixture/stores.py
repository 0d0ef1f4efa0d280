"""What `AutoMixture` keeps in Pyro's parameter store, so that a reloaded store is the guide."""

import json
from collections.abc import Collection

import pyro
import torch
from torch import Tensor, nn

from ... import internals
from ...model import ModelStructure

_MARK = ".sites_"


def record_name(guide: str, tag: str, sites: Collection[str]) -> str:
    """The name of the entry that says which sites a mixture covers."""
    return f"{guide}{_MARK}{tag}{json.dumps(list(sites))}"


def stored_sites(guide: str, structure: ModelStructure, latents: list[str]) -> list[str]:
    """The latents that a guide of this name was trained on, or all if the store has no such guide.

    Others must be outcomes, which nothing observed or trained depends on: a model that is called
    without its data has them as latents.
    """
    prefix, choices = guide + _MARK, []
    for name in (name for name in list(pyro.get_param_store().keys()) if name.startswith(prefix)):
        sites = json.loads(name[name.index("[", len(prefix)) :])
        needed = (
            structure.ancestors([*sites, *structure.names("observed", "fixed", "factor")])
            if set(sites) <= set(latents)
            else None
        )
        if needed is not None and not needed & set(latents) - set(sites):
            choices.append(sites)
    return max(choices, key=len, default=latents)


def shared(name: str, tensor: Tensor) -> Tensor:
    """The store's untrained entry of this name; a new one is this tensor."""
    with internals.no_handlers():
        return pyro.param(name, lambda: nn.Parameter(tensor.detach())).detach()


def register(name: str, encoder: nn.Module, family: nn.Module) -> None:
    """Tie an encoder's parameters and its family's buffers to the store, whose values prevail."""
    pyro.module(name, encoder, update_module_params=True)
    for key, buffer in family.named_buffers():
        if buffer.is_floating_point():
            stored = shared(f"{name}.{key}", buffer)
            if not torch.equal(stored, buffer):
                buffer.copy_(stored)

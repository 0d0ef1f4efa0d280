"""`save` and `load`: safetensors plus JSON, with a format version and no pickle."""

import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .. import archive
from ..distributions import Pushforward
from ..inference import AmortizedGuide, AutoMixture
from ..nn import ConditionalMixture
from ..seeding import seeded
from . import format_1, saved_guides, saved_laws
from .saved_calls import Record


class _Kind(NamedTuple):
    type: type
    record: Callable[[Any], Record]
    restore: Callable[[Record, dict[str, Any]], Any]


_KINDS = {
    "law": _Kind(ConditionalMixture, saved_laws.law_record, saved_laws.restore_law),
    "generator": _Kind(Pushforward, saved_laws.generators_record, saved_laws.restore_generators),
    "amortized guide": _Kind(
        AmortizedGuide, saved_guides.amortized_record, saved_guides.restore_amortized
    ),
    "autoguide": _Kind(AutoMixture, saved_guides.autoguide_record, saved_guides.restore_autoguide),
}
_OWN = ("feature_map", "network", "components", "encoder", "encoders", "create_plates")


def save(trained: Any, path: str | os.PathLike[str]) -> None:
    """Write a law, a generator or a guide. A crash leaves any old file at `path` whole.

    The file holds no training rows or observed data, except for atoms and for the fixed
    covariates that a guide needs.
    """
    for name, kind in _KINDS.items():
        if isinstance(trained, kind.type):
            with seeded(0):
                return archive.write(path, {"kind": name, **kind.record(trained)})
    raise TypeError(f"trained must be a law, a generator or a guide, got {type(trained).__name__}")


def load(
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    arguments: Mapping[str, Any] | None = None,
    device: torch.device | str = "cpu",
    **modules: Any,
) -> Any:
    """Read what `save` wrote. No code from the file is run.

    Args:
        path: The file.
        model: A guide's model, or an ensemble's list of members.
        arguments: Arguments of the model, by name: any that the file had to leave out, or all
            the training data, so that an `AutoMixture` knows its rows again.
        device: Where to put the tensors, whichever device they were saved from.
        **modules: Objects like your own that were used in training: `feature_map`, `network`,
            `components`, `encoder`, `encoders` or `create_plates`. Copies get the saved weights.
    """
    if unknown := sorted(modules.keys() - set(_OWN)):
        raise TypeError(f"load got the unexpected keywords {unknown}")
    saved, version = archive.read(path, device)
    if not isinstance(saved, dict) or saved.get("kind") not in _KINDS:
        raise ValueError(f"{os.fspath(path)!r} holds no law, generator or guide")
    with seeded(0):
        saved = format_1.upgrade(saved, model) if version == 1 else saved
        return _KINDS[saved["kind"]].restore(
            saved, {**modules, "model": model, "arguments": arguments or {}}
        )

"""`save` and `load`: safetensors plus JSON, with a format version and no pickle."""

import os
from typing import Any

import torch

from .. import archive
from ..distributions import Pushforward
from ..inference import AmortizedGuide, AutoMixture
from ..nn import ConditionalMixture
from ..seeding import seeded
from . import saved_guides, saved_laws

_KINDS: dict[str, tuple[type, Any, Any]] = {
    "law": (ConditionalMixture, saved_laws.describe_law, saved_laws.build_law),
    "generator": (Pushforward, saved_laws.describe_generators, saved_laws.build_generators),
    "amortized guide": (
        AmortizedGuide,
        saved_guides.describe_amortized,
        saved_guides.build_amortized,
    ),
    "autoguide": (AutoMixture, saved_guides.describe_auto, saved_guides.build_auto),
}
_OWN = ("feature_map", "network", "components", "encoder", "encoders", "create_plates")


def save(trained: Any, path: str | os.PathLike[str]) -> None:
    """Write a law, a generator or a guide. A crash leaves any old file at `path` whole.

    A law's file holds training inputs, for `localize`; a guide's holds its example arguments.
    """
    for name, (kind, describe, _) in _KINDS.items():
        if isinstance(trained, kind):
            with seeded(0):
                return archive.write(path, {"kind": name, **describe(trained)})
    raise TypeError(f"trained must be a law, a generator or a guide, got {type(trained).__name__}")


def load(
    path: str | os.PathLike[str],
    *,
    model: Any = None,
    device: torch.device | str = "cpu",
    **modules: Any,
) -> Any:
    """Read what `save` wrote. No code from the file is run.

    Args:
        path: The file.
        model: A guide's model, or an ensemble's list of members.
        device: Where to put the tensors, whichever device they were saved from.
        **modules: Objects like your own that were used in training: `feature_map`, `network`,
            `components`, `encoder`, `encoders` or `create_plates`. Copies get the saved weights.
    """
    if unknown := sorted(modules.keys() - set(_OWN)):
        raise TypeError(f"load got the unexpected keywords {unknown}")
    saved = archive.read(path, device)
    if not isinstance(saved, dict) or saved.get("kind") not in _KINDS:
        raise ValueError(f"{os.fspath(path)!r} holds no law, generator or guide")
    with seeded(0):
        return _KINDS[saved["kind"]][2](saved, {**modules, "model": model})

"""A folder of finished chunks, from which a killed run resumes."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import archive
from ..training.pieces import Pieces
from .dataflow import tensors_in
from .workers import Chunk, Values

_MANIFEST = "manifest.safetensors"


def _describe(value: Any) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from _describe(item)
    elif hasattr(value, "co_code"):
        yield from _describe([value.co_code, value.co_consts, value.co_names])
    elif isinstance(value, frozenset):
        yield from _describe(sorted(map(repr, value)))
    elif value is None or isinstance(value, bytes | str | int | float):
        yield repr(value).encode()
    else:  # any other object shows in the trial run
        yield type(value).__qualname__.encode()


def digest(value: Any) -> str:
    return hashlib.sha256(b"\0".join(_describe(value))).hexdigest()


class Folder:
    """Keeps the chunks of one run: of one function, model, set of arguments and seed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest = (
            archive.read(self.path / _MANIFEST) if (self.path / _MANIFEST).exists() else None
        )

    def _refuse(self, what: str) -> None:
        raise ValueError(
            f"folder {str(self.path)!r} holds a run with another {what}; use an empty folder"
        )

    def claim(self, description: dict[str, Any]) -> None:
        """Start a run, or check that this is the run that was started."""
        summary = {
            name: value if isinstance(value, str | int) else digest(value)
            for name, value in description.items()
        }
        if self.manifest is None:
            self.path.mkdir(parents=True, exist_ok=True)
            if any(self.path.glob("chunk_*")):
                self._refuse("manifest")
            archive.write(self.path / _MANIFEST, summary)
            self.manifest = summary
        for name in summary:
            if self.manifest.get(name) != summary[name]:
                self._refuse(name)

    def _file(self, chunk: Chunk) -> Path:
        return self.path / f"chunk_{'_'.join(map(str, chunk.key[1:]))}.safetensors"

    @staticmethod
    def _identity(chunk: Chunk) -> str:
        return digest([chunk.key, chunk.size, chunk.inputs, chunk.call.values])

    def read(self, chunk: Chunk) -> Values | None:
        if not self._file(chunk).exists():
            return None
        device = next((tensor.device for tensor in tensors_in(chunk.call.values)), "cpu")
        saved = archive.read(self._file(chunk), device)
        if saved["identity"] != self._identity(chunk):
            self._refuse("set of arguments")
        return saved["draws"]

    def write(self, chunk: Chunk, draws: Values) -> None:
        archive.write(self._file(chunk), {"identity": self._identity(chunk), "draws": draws})


def read_folder(
    folder: str | os.PathLike[str], x: str | Sequence[str], y: str | Sequence[str]
) -> Pieces:
    """The draws that `simulate` kept in a folder, for `fit` to train on a few chunks at a time.

    Args:
        folder: The folder. The run may be unfinished.
        x: The site that is the input; several are flattened and joined.
        y: The site that is the outcome, or several.
    """
    kept = Folder(folder)
    files = sorted(kept.path.glob("chunk_*.safetensors"))
    if not files or (kept.manifest or {}).get("function") != "simulate":
        raise ValueError(f"folder {os.fspath(folder)!r} holds no draws from simulate")

    def read(index: int) -> tuple[Tensor, Tensor]:
        draws = archive.read(files[index])["draws"]

        def joined(names: str | Sequence[str]) -> Tensor:
            names = [names] if isinstance(names, str) else names
            if unknown := [name for name in names if name not in draws]:
                raise ValueError(f"the folder has the sites {list(draws)}, not {unknown}")
            parts = [draws[name].reshape(len(draws[name]), -1) for name in names]
            return (
                draws[names[0]]
                if len(names) == 1 and draws[names[0]].dim() <= 2
                else torch.cat(parts, 1)
            )

        return joined(x), joined(y)

    return Pieces(len(files), read)

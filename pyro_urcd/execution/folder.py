"""A folder of finished chunks, from which a killed run resumes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import archive
from ..training.chunks import Chunks
from .reachable import digest
from .vmap import Values
from .workers import Chunk

_MANIFEST, _CONSTANTS = "manifest.safetensors", "constants.safetensors"


class Folder:
    """Keeps the chunks of one run: of one function, model, set of arguments and seed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.manifest: dict[str, Any] = {}
        self.is_resumable = False
        if (self.path / _MANIFEST).exists():
            self.manifest, version = archive.read(self.path / _MANIFEST)
            self.is_resumable = version > 1  # before that, constants were not recorded

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"folder {str(self.path)!r} holds a run with another {what}; use an empty folder"
        )

    def claim(self, facts: Mapping[str, str | int], constants: Mapping[str, str]) -> None:
        """Start a run, or check that this is the run that was started.

        Args:
            facts: What must be the same.
            constants: Digests of all that the code reads and leaves unchanged, by path.
        """
        if not self.manifest:
            self.path.mkdir(parents=True, exist_ok=True)
            if any(self.path.glob("chunk_*")):
                self._refuse("manifest")
            self.manifest, self.is_resumable = dict(facts), True
            archive.write(self.path / _MANIFEST, self.manifest)
        if not self.is_resumable:
            self._refuse("version of pyro_urcd, which only read_folder can use")
        for name, fact in facts.items():
            if self.manifest.get(name) != fact:
                self._refuse(name)
        if not (self.path / _CONSTANTS).exists():
            return archive.write(self.path / _CONSTANTS, dict(constants))
        for path, known in archive.read(self.path / _CONSTANTS)[0].items():
            if constants.get(path, known) != known:
                self._refuse(
                    f"model, in which {path} differs (if no draw depends on that, delete "
                    f"{_CONSTANTS})"
                )

    def _file(self, chunk: Chunk) -> Path:
        return self.path / f"chunk_{'_'.join(map(str, chunk.key[1:]))}.safetensors"

    def read(self, chunk: Chunk, arguments: object, device: torch.device) -> tuple[int, Values]:
        """How many of a chunk's draws are kept, which may be more or fewer than its size."""
        if not self._file(chunk).exists():
            return 0, {}
        saved = archive.read(self._file(chunk), device)[0]
        if saved["identity"] != _identity(chunk, arguments):
            self._refuse("set of arguments")
        return saved["size"], saved["draws"]

    def write(self, chunk: Chunk, arguments: object, draws: Values) -> None:
        record = {"identity": _identity(chunk, arguments), "size": chunk.size, "draws": draws}
        archive.write(self._file(chunk), record)

    def recall(self, name: str, device: torch.device) -> dict[str, Any] | None:
        """What `note` kept under this name, if anything."""
        file = self.path / f"{name}.safetensors"
        return archive.read(file, device)[0] if file.exists() else None

    def note(self, name: str, record: dict[str, Any]) -> None:
        archive.write(self.path / f"{name}.safetensors", record)


def _identity(chunk: Chunk, arguments: object) -> str:
    return digest(chunk.key, sorted(chunk.inputs.items()), arguments)


def read_folder(
    folder: str | os.PathLike[str],
    x: str | Sequence[str] | None = None,
    y: str | Sequence[str] | None = None,
) -> Any:
    """The draws that `simulate`, `amortize` or `posterior` kept in a folder.

    Args:
        folder: The folder. The run may be unfinished.
        x: For `fit`, the site that is the input; several are flattened and joined.
        y: For `fit`, the site that is the outcome, or several.

    Returns:
        A dict of every site's draws, in the order in which they were asked for. With `x` and
        `y`, a source from which `fit` reads a few chunks at a time.
    """
    kept = Folder(folder)
    files = sorted(kept.path.glob("chunk_*.safetensors"), key=_position)
    # Format 1 kept no latents of amortize, but only their codes.
    if not files or not (kept.manifest.get("function") == "simulate" or kept.is_resumable):
        raise ValueError(f"folder {os.fspath(folder)!r} holds no draws that can be read")
    if (x is None) != (y is None):
        raise ValueError("pass both x and y, or neither")
    if x is None or y is None:
        return stacked([archive.read(file)[0]["draws"] for file in files])

    def read(index: int) -> tuple[Tensor, Tensor]:
        draws = archive.read(files[index])[0]["draws"]
        return _joined(draws, x), _joined(draws, y)

    return Chunks(len(files), read)


def _position(file: Path) -> list[int]:
    return [int(part) for part in file.stem.split("_")[1:]]


def stacked(chunks: Sequence[Values]) -> Values:
    """Each site's draws end to end. Shorter sets and series are filled up with NaN."""
    whole = {}
    for name in dict.fromkeys(name for chunk in chunks for name in chunk):
        like = max((chunk[name][0] for chunk in chunks if name in chunk), key=Tensor.numel)
        parts = []
        for chunk in chunks:
            part = chunk.get(name)
            if part is None or part.shape[1:] != like.shape:
                shape = (len(next(iter(chunk.values()))), *like.shape)
                filled = torch.full(shape, torch.nan, dtype=torch.result_type(like, torch.nan))
                if part is not None:
                    filled[tuple(map(slice, part.shape))] = part
                part = filled
            parts.append(part)
        whole[name] = torch.cat(parts)
    return whole


def _joined(draws: Values, names: str | Sequence[str]) -> Tensor:
    names = [names] if isinstance(names, str) else names
    if unknown := [name for name in names if name not in draws]:
        raise ValueError(f"the folder has the sites {list(draws)}, not {unknown}")
    if len(names) == 1 and draws[names[0]].dim() <= 2:
        return draws[names[0]]
    return torch.cat([draws[name].reshape(len(draws[name]), -1) for name in names], 1)

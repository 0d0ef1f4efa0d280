"""The container of a saved file: tensors in safetensors, and a JSON description in its header."""

import hashlib
import json
import math
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

FORMAT = 2
_KEY, _CHECKSUM = "pyro_urcd", "sha256"


class Writer:
    """Collects tensors, and describes values as JSON that refers to them."""

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def value(self, value: Any) -> Any:
        """Nested tensors, numbers, strings and None."""
        value = value.item() if isinstance(value, np.generic) else value
        if isinstance(value, Tensor):
            name = str(len(self.tensors))
            self.tensors[name] = value.detach().to("cpu", copy=True).contiguous()
            return {"tensor": name}
        if isinstance(value, dict):
            return {"dict": [[self.value(key), self.value(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            items = [self.value(item) for item in value]
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        raise TypeError(
            f"cannot save a value of type {type(value).__name__}; files hold only tensors, "
            "numbers and text"
        )


def _checksum(header: str, tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write(path: str | os.PathLike[str], description: dict[str, Any]) -> None:
    """Replace the file at once, so that a crash leaves the old one whole."""
    writer, target = Writer(), Path(path).resolve()
    header = json.dumps({"format": FORMAT, "content": writer.value(description)})
    metadata = {_KEY: header, _CHECKSUM: _checksum(header, writer.tensors)}
    content = safetensors.torch.save(writer.tensors, metadata)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)


def read(path: str | os.PathLike[str], device: torch.device | str = "cpu") -> tuple[Any, int]:
    """The description that was written, and its format."""
    if not Path(path).is_file():
        raise FileNotFoundError(f"path {os.fspath(path)!r} is not a file")
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        header = json.loads(metadata[_KEY])
        version = int(header["format"])
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"{os.fspath(path)!r} is damaged or truncated, or was not saved by pyro_urcd"
        ) from error
    if version > FORMAT:
        raise ValueError(
            f"{os.fspath(path)!r} has format {version}, but this version reads up to {FORMAT}; "
            "upgrade pyro_urcd"
        )
    is_checked = version > 1 or _CHECKSUM in metadata  # format 1 has no checksum
    if is_checked and metadata.get(_CHECKSUM) != _checksum(metadata[_KEY], tensors):
        raise ValueError(f"{os.fspath(path)!r} is damaged: its checksum does not match")

    def value(item: Any) -> Any:
        match item:
            case {"tensor": name}:
                return tensors[name].to(device)
            case {"dict": pairs}:
                return {value(key): value(own) for key, own in pairs}
            case {"tuple": items}:
                return tuple(map(value, items))
            case {"float": text}:
                return float(text)
        return list(map(value, item)) if isinstance(item, list) else item

    return value(header["content"]), version


def restore(module: nn.Module, state: dict[str, Tensor]) -> None:
    """Give a module saved tensors, with their dtype. Only buffers may differ in shape."""
    own, parameters = module.state_dict(), dict(module.named_parameters(remove_duplicate=False))
    wrong = sorted(own.keys() ^ state.keys()) or [
        n for n, p in parameters.items() if p.shape != state[n].shape
    ]
    if wrong:
        raise ValueError(f"the modules passed to load differ from the saved ones in {wrong[:5]}")
    for name, tensor in state.items():
        path, _, attribute = name.rpartition(".")
        if name in parameters:
            parameters[name].data = tensor
        else:
            setattr(module.get_submodule(path), attribute, tensor)

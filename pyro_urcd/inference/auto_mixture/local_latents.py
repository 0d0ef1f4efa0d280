"""A latent with one value for each row, whose guide is computed from that row."""

from typing import Any

import pyro
import torch
from torch import Tensor

from ...internals import Message
from ...model import BoundModel, LatentSpace
from ...model.call import Call


class EncodedSite:
    """A site's plate and its encoder's arguments, at training rows or at new ones.

    Args:
        site: The site's message in the guide's prototype.
        arguments: What a saved file recorded as `arguments`.

    Attributes:
        prior: Unconstrained draws from the site's prior.
        arguments: The model's tensor arguments that have one entry for each row of the plate.
    """

    def __init__(
        self, model: BoundModel, site: Message, arguments: list[str] | None = None
    ) -> None:
        name = site["name"]
        if len(site["cond_indep_stack"]) != 1:
            raise ValueError(f"encoders names {name!r}, which must be in exactly one plate")
        self.frame = site["cond_indep_stack"][0]
        self.full_size = self.frame.full_size or self.frame.size
        self.space = LatentSpace(model, [name], row_dims=-self.frame.dim)
        draws = site["fn"].sample((2000 // self.frame.size + 1,)).flatten(0, -self.frame.dim)
        self.prior = self.space.encode({name: draws})
        lengths = {argument: len(tensor) for argument, tensor in model.call.tensors.items()}
        rows = [argument for argument in lengths if argument in model.structure.sites[name].rows]
        # With an explicit `subsample=`, the site grows with the indices and not with the data.
        whole = [argument for argument, length in lengths.items() if length == self.full_size]
        is_batch = self.frame.name in model.structure.minibatches or set(rows) & set(whole)
        self.arguments = arguments or (rows if is_batch else whole or rows)
        if not self.arguments:
            raise ValueError(
                f"the encoder of {name!r} needs an argument with one entry for each row of plate "
                f"{self.frame.name!r}"
            )
        # The caller may pass a minibatch, which the plate then only scales up.
        self.is_minibatch = lengths[self.arguments[0]] != self.full_size

    def _tensors(self, call: Call) -> list[Tensor]:
        if missing := [name for name in self.arguments if name not in call.tensors]:
            raise ValueError(f"the encoder needs the arguments {missing}")
        return [call.tensors[name] for name in self.arguments]

    def plate(self, call: Call) -> Any:
        """The plate for these arguments, subsampled as in the model."""
        frame, size = self.frame, len(self._tensors(call)[0])
        if self.is_minibatch:
            return pyro.plate(frame.name, self.full_size, size, dim=frame.dim)
        batch = min(frame.size, size) if frame.size < self.full_size else None
        return pyro.plate(frame.name, size, batch, dim=frame.dim)

    def rows(self, call: Call, indices: Tensor | None = None) -> list[Tensor]:
        """What the encoder receives; all rows if there are no indices."""
        tensors = self._tensors(call)
        if indices is None or self.is_minibatch:
            return tensors
        return [tensor[indices.to(tensor.device)] for tensor in tensors]

    def batch_shape(self, num_rows: int) -> torch.Size:
        return torch.Size([num_rows] + [1] * (-1 - self.frame.dim))

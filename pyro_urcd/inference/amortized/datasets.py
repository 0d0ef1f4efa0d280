"""How observed sites and varying arguments are laid out for an encoder."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...execution.vmap import Values
from ...model.call import Call
from .encoders import Data, Encoder, OwnEncoder, SeriesEncoder, SetEncoder


class DataLayout(NamedTuple):
    """Turns observations and arguments into an encoder's `Data`.

    Attributes:
        kind: "flat", "set" or "series".
        shapes: The shape of each observed site.
        in_steps: Whether a series has one site for each step.
        covariates: The arguments that go with the rows, and may vary.
        extras: The other arguments that vary, and so are inputs of the network.
        max_rows: The largest set or longest series that training shows.
        min_rows: The smallest.
        sizes_vary: Whether the model runs at several sizes. If not, training cuts its data.
        missing: The largest share of entries that training hides; None if data have no gaps.
        is_own: Whether the user's module reads the data.
        quantiles: The most quantiles of each column that describe a set.
    """

    kind: str
    shapes: dict[str, tuple[int, ...]]
    in_steps: bool = False
    covariates: list[str] = []  # noqa: RUF012
    extras: list[str] = []  # noqa: RUF012
    max_rows: int = 0
    min_rows: int = 0
    sizes_vary: bool = False
    missing: float | None = None
    is_own: bool = False
    quantiles: int = 33

    @property
    def num_observed(self) -> int:
        """How many columns hold observations. Covariates come after them."""
        if self.kind == "flat":
            return 1
        sizes = [math.prod(shape[not self.in_steps :]) for shape in self.shapes.values()]
        return sizes[0] if self.in_steps else sum(sizes)

    def encoder(self, example: Data, module: nn.Module | None) -> Encoder:
        length, columns = example.rows.shape[1:]
        has_gaps, varies = self.missing is not None, self.min_rows < self.max_rows
        if module is not None:
            shape, *others = self.shapes.values()
            if self.kind != "flat":
                shape = (length, columns) if others or self.covariates else (length, *shape[1:])
            elif others:
                shape = (length,)
            return OwnEncoder(module, torch.Size(shape), columns, has_gaps, varies)
        if self.kind == "flat":
            return Encoder(has_gaps)
        if self.kind == "set":
            return SetEncoder(columns, length, has_gaps, self.quantiles)
        return SeriesEncoder(columns, length, has_gaps or varies)

    def data(self, call: Call, observations: Values) -> Data:
        """Stacked observations `(B, *shape)`, all made at one call's arguments."""
        values = [observations[name] for name in self.shapes if name in observations]
        size, dtypes = len(values[0]), (value.dtype for value in values)
        dtype = functools.reduce(torch.promote_types, dtypes, torch.get_default_dtype())
        if self.kind == "flat":
            rows = torch.cat([value.reshape(size, -1, 1).to(dtype) for value in values], 1)
        else:
            if self.in_steps:
                values = [torch.stack([value.reshape(size, -1).to(dtype) for value in values], 1)]
            values += [call.values[n].expand(size, *call.values[n].shape) for n in self.covariates]
            rows = torch.cat([v.reshape(size, v.shape[1], -1).to(dtype) for v in values], 2)
        extras = [torch.as_tensor(call.values[name]).to(rows).flatten() for name in self.extras]
        present = torch.ones(rows.shape[:2], dtype=torch.bool, device=rows.device)
        data = Data(rows, present, torch.cat([rows.new_zeros(0), *extras]).expand(size, -1))
        return data if self.kind == "flat" else self._padded(self._without_empty_rows(data))

    def _without_empty_rows(self, data: Data) -> Data:
        if self.kind != "set" or not data.rows.sum().isnan():
            return data
        present = data.present & ~data.rows[..., : self.num_observed].isnan().all(2)
        return data._replace(rows=data.rows.where(present.unsqueeze(-1), 0), present=present)

    def _padded(self, data: Data) -> Data:
        """Padded, or cut short, to one length."""
        rows, present, rest = data
        if not (padding := self.max_rows - rows.shape[1]):
            return data
        if padding < 0 and not present.all():
            order = (~present).byte().argsort(dim=1, stable=True)
            rows, present = rows.take_along_dim(order[..., None], 1), present.gather(1, order)
        pad = nn.functional.pad
        return Data(pad(rows, (0, 0, 0, padding)), pad(present, (0, padding)), rest)

    def is_valid(self, data: Data) -> Tensor:
        """Which simulations are usable: they did not overflow, and have no gaps unless allowed."""
        sizes = data.rows.flatten(1).abs()
        is_known = data.present.any(1)
        if self.missing is not None:
            is_known &= (data.present & ~data.rows[..., : self.num_observed].isnan().all(2)).any(1)
            sizes = sizes.nan_to_num(0, math.inf)
        return is_known & (sizes.amax(1) < torch.finfo(torch.float32).max ** 0.45)

    def varied(self, data: Data) -> Data:
        """Some data sets made smaller or given gaps, so that training shows all that may come."""
        if self.min_rows < self.max_rows and not self.sizes_vary:
            data = data._replace(present=data.present & self._kept_rows(data.present))
        return self._with_gaps(data) if self.missing else data

    def _kept_rows(self, present: Tensor) -> Tensor:
        """Of half of the sets, a random part; of a quarter of the series, the beginning."""
        draws = torch.rand(len(present), 1, device=present.device)
        if self.kind == "series":
            lengths = self.min_rows + 4 * draws * (self.max_rows - self.min_rows)
            return torch.arange(self.max_rows, device=present.device) < lengths.floor()
        order = torch.rand(present.shape, device=present.device) + ~present
        shares = self.max_rows ** (2 * draws - 1) - 0.5 * (draws < 0.5) / self.max_rows
        return order <= shares.maximum(order.amin(1, keepdim=True))

    def _with_gaps(self, data: Data) -> Data:
        """Half of the data sets lose single entries, whole rows, or a stretch of rows."""
        rows, (size, length, _) = data.rows.clone(), data.rows.shape
        observed = rows[..., : self.num_observed]
        share, pattern, start = torch.rand(3, size, 1, 1, device=rows.device)
        share = (2 * share - 1) * (self.missing or 0)
        noise = torch.rand_like(observed)
        stretch = (torch.arange(length).to(rows).unsqueeze(1) / length + start) % 1
        noise = torch.where(
            pattern < 0.5, noise, torch.where(pattern < 0.75, noise[..., :1], stretch)
        )
        is_hidden = noise < share
        is_left = data.present.unsqueeze(-1) & ~is_hidden & ~observed.isnan()
        observed.masked_fill_(is_hidden & is_left.flatten(1).any(1)[:, None, None], math.nan)
        return self._without_empty_rows(data._replace(rows=rows))

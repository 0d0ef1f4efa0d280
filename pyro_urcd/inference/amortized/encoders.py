"""Summaries of a data set: fixed statistics, and features that are learned with the posterior."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...data.scaling import Standardize

_WIDTH = 32


class Data(NamedTuple):
    """Data sets: `rows` `(B, n, c)`, which are `present` `(B, n)`, and `rest` `(B, r)`."""

    rows: Tensor
    present: Tensor
    rest: Tensor

    def take(self, index: Tensor | slice) -> "Data":
        return Data(*(part[index] for part in self))


class Encoder(nn.Module):
    """Flat data: the network sees every number.

    Attributes:
        num_learned: How many features `learned` gives.
    """

    num_learned = 0

    def calibrate(self, data: Data) -> None:
        """Take any scales from simulated data."""

    def statistics(self, data: Data) -> Tensor:
        """Fixed features `(B, k)`. They are standardised afterwards."""
        return torch.cat([data.rows.flatten(1), data.rest], 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        return data.rows.new_zeros(len(data.rows), 0, dtype=dtype)


class _RowEncoder(Encoder):
    """Shows its network each row twice: on the prior's scale, and on its own data set's."""

    def __init__(self, num_columns: int) -> None:
        super().__init__()
        self.standardize = Standardize(num_columns)

    def calibrate(self, data: Data) -> None:
        self.standardize.calibrate(data.rows[data.present])

    def _moments(self, data: Data) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Weights that average the rows; their mean and log-deviation; and them, standardised."""
        weights = (data.present / data.present.sum(1, keepdim=True)).unsqueeze(-1)
        mean = (weights * data.rows).sum(1, keepdim=True)
        centred = (data.rows - mean) * data.present.unsqueeze(-1)
        deviation = (weights * centred.square()).sum(1, keepdim=True).sqrt()
        unit = 1 / torch.where(self.standardize.factor > 0, self.standardize.factor, 1).to(mean)
        log_deviation = torch.where(deviation > 0, deviation, 1e-3 * unit).log()
        return weights, mean[:, 0], log_deviation[:, 0], centred / log_deviation.exp()

    def _views(self, data: Data, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        weights, _, _, own = self._moments(data)
        views = torch.cat([self.standardize(data.rows).clamp(-10, 10), own], -1)
        return views.to(dtype), weights.to(dtype)


class SetEncoder(_RowEncoder):
    """Exchangeable rows, in any number: moments, and the mean of a network over the rows."""

    num_learned = _WIDTH

    def __init__(self, num_columns: int) -> None:
        super().__init__(num_columns)
        self.network = nn.Sequential(
            nn.Linear(2 * num_columns, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
        )

    def statistics(self, data: Data) -> Tensor:
        weights, mean, log_deviation, own = self._moments(data)
        count, size = data.present.sum(1, keepdim=True), min(own.shape[-1], 16)
        upper = torch.triu_indices(size, size, 1, device=own.device)
        correlations = (
            ((own * weights).mT @ own)[:, upper[0], upper[1]].clamp(-0.9999, 0.9999).atanh()
        )
        return torch.cat(
            [mean, log_deviation, correlations, count.log(), count.rsqrt(), data.rest], 1
        )

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        views, weights = self._views(data, dtype)
        return (weights.mT @ self.network(views))[:, 0]


class SeriesEncoder(_RowEncoder):
    """Rows in time order: moments, autocorrelations, and the mean of a network over windows."""

    num_learned = _WIDTH

    def __init__(self, num_columns: int, length: int) -> None:
        super().__init__(num_columns)
        self.window = min(6, length)
        self.network = nn.Sequential(
            nn.Linear(2 * num_columns * self.window + 1, _WIDTH),
            nn.SiLU(),
            nn.Linear(_WIDTH, _WIDTH),
            nn.SiLU(),
        )

    def statistics(self, data: Data) -> Tensor:
        _, mean, log_deviation, own = self._moments(data)
        lags = [(own[:, lag:] * own[:, :-lag]).mean(1) for lag in range(1, min(9, own.shape[1]))]
        samples = data.rows[:, torch.linspace(0, own.shape[1] - 1, min(16, own.shape[1])).long()]
        return torch.cat([mean, log_deviation, *lags, samples.flatten(1), data.rest], 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        windows = self._views(data, dtype)[0].unfold(1, self.window, 1).flatten(2)
        time = torch.linspace(-1, 1, windows.shape[1]).to(windows).expand(len(windows), -1)
        return self.network(torch.cat([windows, time.unsqueeze(-1)], -1)).mean(1)


class OwnEncoder(_RowEncoder):
    """The user's module, on data in the observed site's shape, scaled as a whole."""

    def __init__(self, module: nn.Module, shape: torch.Size) -> None:
        super().__init__(1)
        self.module, self.shape = module, shape
        with torch.no_grad():
            features = module.eval()(torch.zeros(2, *shape))
        if features.dim() != 2 or len(features) != 2:
            raise ValueError(
                f"encoder must map (B, *{tuple(shape)}) to (B, features), but gave "
                f"{tuple(features.shape)}"
            )
        self.num_learned = features.shape[1]

    def statistics(self, data: Data) -> Tensor:
        return torch.cat([*self._moments(data)[1:3], data.rest], 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        return self.module(self.standardize(data.rows).to(dtype).reshape(-1, *self.shape))

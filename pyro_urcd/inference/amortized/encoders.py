"""Summaries of a data set: fixed statistics, and features that are learned with the posterior."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...data.scaling import Standardize
from ...transport.line import sort

_WIDTH = 32
_MAX_SORTED = 8  # columns of a set whose quantiles are taken
_MANY_ROWS = 64


class Data(NamedTuple):
    """Data sets: `rows` `(B, n, c)`, which are `present` `(B, n)`, and `rest` `(B, r)`.

    A gap in a row that is present is NaN.
    """

    rows: Tensor
    present: Tensor
    rest: Tensor

    def take(self, index: Tensor | slice) -> "Data":
        return Data(*(part[index] for part in self))

    @property
    def known(self) -> Tensor:
        """Which entries hold data."""
        return self.present.unsqueeze(-1) & ~self.rows.isnan()


class Encoder(nn.Module):
    """Flat data: the network sees every number.

    Attributes:
        has_gaps: Whether entries may be unknown, and so statistics NaN.
        num_learned: How many features `learned` gives.
    """

    num_learned = 0

    def __init__(self, has_gaps: bool) -> None:
        super().__init__()
        self.has_gaps = has_gaps

    def calibrate(self, data: Data) -> None:
        """Take any scales from simulated data."""

    def statistics(self, data: Data) -> Tensor:
        """Fixed features `(B, k)`. They are standardised afterwards."""
        return torch.cat([data.rows.flatten(1), data.rest], 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        return data.rows.new_zeros(len(data.rows), 0, dtype=dtype)


class _Moments(NamedTuple):
    """Each column's count, mean and log-deviation `(B, c)`; and the rows standardised by them."""

    counts: Tensor
    mean: Tensor
    log_deviation: Tensor
    own: Tensor


class _RowEncoder(Encoder):
    """Shows its network each row twice: on the prior's scale, and on its own data set's."""

    def __init__(self, num_columns: int, has_gaps: bool) -> None:
        super().__init__(has_gaps)
        self.standardize = Standardize(num_columns)
        self.num_views = (2 + has_gaps) * num_columns

    def calibrate(self, data: Data) -> None:
        self.standardize.calibrate(data.rows[data.present])

    def _known(self, data: Data) -> Tensor:
        return data.known if self.has_gaps else data.present.unsqueeze(-1)

    def _least_spread(self, like: Tensor) -> Tensor:
        return 1e-3 / torch.where(self.standardize.factor > 0, self.standardize.factor, 1).to(like)

    def _moments(self, data: Data) -> _Moments:
        known = self._known(data)
        count = known.sum(1, keepdim=True).to(data.rows.dtype)
        mean = data.rows.where(known, 0).sum(1, keepdim=True) / count
        centred = (data.rows - mean).where(known, 0)
        deviation = (centred.square().sum(1, keepdim=True) / count).sqrt()
        deviation = torch.where(deviation > 0, deviation, self._least_spread(mean))
        return _Moments(count[:, 0], mean[:, 0], deviation[:, 0].log(), centred / deviation)

    def _views(self, data: Data, dtype: torch.dtype) -> Tensor:
        views = [self.standardize(data.rows).clamp(-10, 10).to(dtype), self._moments(data).own]
        if self.has_gaps:
            views = [views[0].where(data.known, 0), views[1], ~data.known]
        return torch.cat([view.to(dtype) for view in views], -1)


def _row_network(num_inputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(num_inputs, _WIDTH), nn.SiLU(), nn.Linear(_WIDTH, _WIDTH), nn.SiLU()
    )


def _mean_over(features: Tensor, present: Tensor) -> Tensor:
    weights = (present / present.sum(1, keepdim=True)).to(features.dtype)
    return (weights.unsqueeze(1) @ features)[:, 0]


class SetEncoder(_RowEncoder):
    """Exchangeable rows, in any number: moments, quantiles, and the mean of a network over them.

    Many rows of one column get no network, since their quantiles say as much at far less cost.
    """

    def __init__(self, num_columns: int, length: int, has_gaps: bool, quantiles: int) -> None:
        super().__init__(num_columns, has_gaps)
        usual = min(max(int(1.4 * length**0.5), 9), length, quantiles)
        self.quantiles = usual | 1 if num_columns <= _MAX_SORTED and usual > 1 else 0
        if not self.quantiles or num_columns > 1 or length <= _MANY_ROWS:
            self.num_learned, self.network = _WIDTH, _row_network(self.num_views)

    def statistics(self, data: Data) -> Tensor:
        counts, mean, log_deviation, own = self._moments(data)
        count, size = data.present.sum(1, keepdim=True), min(own.shape[-1], 16)
        upper = torch.triu_indices(size, size, 1, device=own.device)
        correlations = (
            ((own.mT @ own)[:, upper[0], upper[1]] / count).clamp(-0.9999, 0.9999).atanh()
        )
        parts = [mean, log_deviation, correlations, count.log(), count.rsqrt(), data.rest]
        parts += [counts / count] * self.has_gaps
        return torch.cat(parts + (self._quantiles(data, counts) if self.quantiles else []), 1)

    def _quantiles(self, data: Data, counts: Tensor) -> list[Tensor]:
        """Some quantiles, the log-spacings of all, and log-distances from the median."""
        scores = torch.linspace(-1, 1, self.quantiles).to(counts) * min(self.quantiles / 6, 2.8)
        scores[0], scores[-1] = -torch.inf, torch.inf
        ordered = sort(data.rows.where(self._known(data), torch.nan).mT)  # NaN comes last
        places = torch.special.ndtr(scores) * (counts.unsqueeze(-1) - 1).clamp(min=0)
        places = places.expand(*ordered.shape[:2], -1)
        ends = (ordered.gather(2, own.long()) for own in (places.floor(), places.ceil()))
        values, middle = torch.lerp(*ends, places.frac()), self.quantiles // 2  # type: ignore[call-overload]
        outer = torch.cat([values[..., :middle:2], values.flip(2)[..., :middle:2]], 2)
        gaps = torch.cat([values.diff(), (outer - values[..., middle, None]).abs()], 2)
        central = values[..., middle // 2 : self.quantiles - middle // 2]
        # About one spacing of the rows is added, so that a tie from rounding changes little.
        gaps = gaps + (central[..., -1:] - central[..., :1]) / counts.unsqueeze(-1)
        gaps = gaps.where(gaps != 0, self._least_spread(values).unsqueeze(1) / self.quantiles)
        return [part.flatten(1) for part in (values[..., [0, -1]], central[..., ::2], gaps.log())]

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        if not self.num_learned:
            return super().learned(data, dtype)
        return _mean_over(self.network(self._views(data, dtype)), data.present)


class SeriesEncoder(_RowEncoder):
    """Rows in time order: moments, autocorrelations, and the mean of a network over windows."""

    num_learned = _WIDTH

    def __init__(self, num_columns: int, length: int, has_gaps: bool) -> None:
        super().__init__(num_columns, has_gaps)
        self.window = min(6, length)
        self.network = _row_network(self.num_views * self.window + 1)

    def statistics(self, data: Data) -> Tensor:
        count, mean, log_deviation, own = self._moments(data)
        known = self._known(data)
        lags = [
            (own[:, lag:] * own[:, :-lag]).sum(1) / (known[:, lag:] & known[:, :-lag]).sum(1)
            for lag in range(1, min(9, own.shape[1]))
        ]
        steps = torch.linspace(0, own.shape[1] - 1, min(16, own.shape[1])).long()
        samples = data.rows[:, steps].where(known[:, steps], torch.nan)
        parts = [mean, log_deviation, *lags, samples.flatten(1), data.rest]
        return torch.cat(parts + [count.clamp(min=1).log()] * self.has_gaps, 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        windows = self._views(data, dtype).unfold(1, self.window, 1).flatten(2)
        time = torch.linspace(-1, 1, windows.shape[1]).to(windows).expand(len(windows), -1)
        features = self.network(torch.cat([windows, time.unsqueeze(-1)], -1))
        return _mean_over(features, data.present[:, : windows.shape[1]])


def takes_mask(module: Any) -> bool:
    return "mask" in inspect.signature(module.forward).parameters


class OwnEncoder(_RowEncoder):
    """The user's module, on standardised data in the observed site's shape.

    If it takes a `mask`, that is True where there are data; elsewhere they are zero.
    """

    def __init__(
        self, module: nn.Module, shape: torch.Size, num_columns: int, has_gaps: bool, varies: bool
    ) -> None:
        super().__init__(num_columns, has_gaps)
        self.module, self.shape, self.counts = module, shape, has_gaps or varies
        with torch.no_grad():
            module.eval()
            features = self._apply_module(torch.zeros(2, *shape), torch.ones(2, *shape).bool())
        if features.dim() != 2 or len(features) != 2:
            raise ValueError(
                f"encoder must map (B, *{tuple(shape)}) to (B, features), but gave "
                f"{tuple(features.shape)}"
            )
        self.num_learned = features.shape[1]

    def _apply_module(self, values: Tensor, mask: Tensor) -> Tensor:
        return self.module(values, mask=mask) if takes_mask(self.module) else self.module(values)

    def statistics(self, data: Data) -> Tensor:
        count, mean, log_deviation, _ = self._moments(data)
        return torch.cat([mean, log_deviation, data.rest, *[count.log1p()] * self.counts], 1)

    def learned(self, data: Data, dtype: torch.dtype) -> Tensor:
        values = self.standardize(data.rows).to(dtype).where(data.known, 0)
        return self._apply_module(*(own.reshape(-1, *self.shape) for own in (values, data.known)))

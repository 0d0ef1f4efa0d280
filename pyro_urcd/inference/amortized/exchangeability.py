"""Whether observed rows are exchangeable: by a model's density, or by its simulations."""

import torch
from torch import Tensor

from ...model import BoundModel
from ...model.structure import select_rows
from ...transport.line import argsort

_MAX_NUMBERS = 2**21
_MAX_SCORE = 6.0  # chance exceeds it with a probability below 2 exp(−18), by Hoeffding's bound


def terms_are_exchangeable(model: BoundModel, size: int, covariates: list[str]) -> bool:
    """Whether the observed sites' first axis counts independent rows with one law."""
    structure = model.structure
    sites = {name: structure.sites[name] for name in structure.names("observed")}
    for site in sites.values():
        if site.row_axis or size in site.outside_sizes:
            return False
        parents = [structure.sites[name] for name in site.parents]
        if any(own.rows if site.rows else size in own.shape for own in parents):
            return False
        tables = [model.call.tensors.get(n) for n in site.arguments if n in site.rows]
        fixed = [
            t
            for t in tables
            if t is not None and not any(t is model.call.values[n] for n in covariates)
        ]
        if any((table != table[:1]).any() for table in fixed):
            return False
    # The terms must follow the rows when these are reordered, and stay when one is added.
    rows = {name for site in sites.values() for name in site.rows}
    can_grow = bool(rows) and structure.resizable
    order = (torch.arange(size + can_grow) + 1) % size
    latents = {name: own for name, own in model.latents.items() if not structure.sites[name].rows}
    scored = [*latents, *sites] if structure.has_density else list(sites)
    data = {name: model.example[name] for name in sites}
    moved = {name: value[order] for name, value in data.items()}
    with model.running():
        before = model.run(latents | data, scored=scored).terms
        after = model.run(
            latents | moved, select_rows(model.call, rows, order), scored=scored
        ).terms
    for name in scored:
        expected = before[name].log_prob[order] if name in sites else before[name].log_prob
        if not torch.allclose(after[name].log_prob, expected, 1e-5, 1e-6, equal_nan=True):
            return False
    return True


def look_exchangeable(rows: Tensor, latents: list[Tensor]) -> bool:
    """Whether runs `(B, n, c)` are like the same runs with their rows shuffled.

    Ranks within each run are compared: by position, with the run's latents, and with their
    neighbours. Under exchangeability each difference is as likely to have either sign.
    """
    count = max(_MAX_NUMBERS // rows[0].numel(), 50) if len(rows) else 0
    if min(count, len(rows)) < 2:
        return True
    rows = rows[:count, :, :16].mT
    flat = torch.cat([own[:count].reshape(len(rows), -1).double() for own in latents], 1)[:, :64]
    weights = torch.cat([torch.ones_like(flat[:, :1]), _ranks(flat.T).T], 1).float()
    ranks = _ranks(rows).float()
    order = argsort(torch.rand_like(ranks[:, :1]))
    differences = _patterns(ranks) - _patterns(ranks.take_along_dim(order, 2))
    scores = weights.T @ differences / (weights.square().T @ differences.square() + 1e-9).sqrt()
    return bool(scores.abs().max() < _MAX_SCORE)


def _ranks(values: Tensor) -> Tensor:
    """Mid-ranks along the last axis, between −1 and 1."""
    values = values.nan_to_num().contiguous()
    ordered = values.sort(-1).values
    twice = torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)
    return twice / values.shape[-1] - 1


def _patterns(ranks: Tensor) -> Tensor:
    """Features `(B, k)` of ranks `(B, c, n)` that depend on their order."""
    sizes = ranks.abs() - ranks.abs().mean(2, keepdim=True)
    time = torch.linspace(-1, 1, ranks.shape[2]).to(ranks)
    products = [own * own.roll(lag, 2) for own in (ranks, sizes) for lag in (1, 2)]
    means = torch.stack([own.mean(2) for own in (*products, ranks * time, sizes * time)], 2)
    return torch.cat([ranks, sizes, products[0], means, means.square()], 2).flatten(1)

"""Plots. Each draws on `ax`, or on a new figure, and returns its axes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import frames
from ..data.arrays import as_array, as_names, as_numbers, is_missing
from ..interop.extras import optional
from .report import Report


def _axes(ax: Any) -> Any:
    with optional("plots"):
        import matplotlib.pyplot as plt
    return plt.subplots(layout="constrained")[1] if ax is None else ax


def _along(law: Any, x: Any, column: int | str, ax: Any) -> tuple[Any, np.ndarray, Tensor, Any]:
    """The law at x, the plotted input in order, that order, and labelled axes."""
    inputs = x if isinstance(x, tuple) else (x,)
    names = [
        argument.name for argument in getattr(getattr(law, "signature", None), "arguments", ())
    ]
    if len(inputs) > 1:  # the column is one of several arguments
        index = names.index(column) if isinstance(column, str) else column
        values, name, column = inputs[index], names[index] if names else None, 0
    else:
        values, name = inputs[0], getattr(inputs[0], "name", None)
    if series := frames.series_of("x", values):
        titles = [own.name for own in series]
        values = series[titles.index(column) if column in titles else int(column)]
        name = values.name
    elif np.ndim(values) > 1:
        values = as_array("x", values)[:, int(column)]
    positions = as_array("x", values)
    if len(np.unique(positions)) < 2:
        raise ValueError("the plotted input does not vary; choose another with column=")
    known = np.flatnonzero(~is_missing(positions))
    order, ax = known[np.argsort(positions[known], kind="stable")], _axes(ax)
    ax.set_xlabel("x" if name is None else str(name), parse_math=False)
    return law(*inputs), positions[order], torch.from_numpy(order), ax


def _scalar(batch: Any, output: int) -> Any:
    return batch.marginal(output) if batch.event_shape else batch


@torch.no_grad()
def plot_bands(
    law: Any,
    x: Any,
    *,
    coverages: tuple[float, ...] = (0.5, 0.9),
    column: int | str = 0,
    output: int = 0,
    ax: Any = None,
) -> Any:
    """The median and central bands along one input.

    Args:
        law: A fitted law.
        x: The inputs, or a tuple of the law's arguments. They should differ only in `column`.
        coverages: The bands' probabilities.
        column: The column of x, or the argument in the tuple, on the horizontal axis.
        output: The coordinate of a vector outcome.
        ax: Axes to draw on.
    """
    batch, positions, order, ax = _along(law, x, column, ax)
    batch = _scalar(batch, output)
    for coverage in sorted(coverages, reverse=True):
        ends = batch.icdf(torch.tensor([[1 - coverage], [1 + coverage]]) / 2).cpu()[:, order]
        ax.fill_between(
            positions, *ends, color="C0", alpha=0.55 - 0.4 * coverage, lw=0, label=f"{coverage:.0%}"
        )
    ax.plot(positions, batch.icdf(0.5).cpu()[order], color="C0", label="median")
    ax.set_ylabel("y")
    ax.legend()
    return ax


@torch.no_grad()
def plot_density(
    law: Any, x: Any, *, column: int | str = 0, output: int = 0, ax: Any = None
) -> Any:
    """The conditional density as a heat map; the arguments are as in `plot_bands`.

    Each cell shows its probability over its height, so atoms and counts can be drawn too.
    """
    batch, positions, order, ax = _along(law, x, column, ax)
    batch = _scalar(batch, output)
    low, high = float(batch.icdf(0.002).min()), float(batch.icdf(0.998).max())
    edges = torch.linspace(
        low - 0.02 * (high - low), high + 0.02 * (high - low), 201, dtype=torch.float64
    )
    if batch.support.is_discrete and high - low < 200 and low % 1 == high % 1 == 0:
        edges = torch.arange(low - 0.5, high + 1, dtype=torch.float64)
    density = (
        batch.cdf(edges[:, None].to(batch.sample().device)).cpu().diff(dim=0)
        / edges.diff()[:, None]
    )
    mesh = ax.pcolormesh(
        positions, (edges[1:] + edges[:-1]) / 2, density[:, order], shading="nearest"
    )
    ax.figure.colorbar(mesh, ax=ax, label="density")
    ax.set_ylabel("y")
    return ax


@torch.no_grad()
def plot_weights(law: Any, x: Any, *, column: int | str = 0, ax: Any = None) -> Any:
    """The components' weights, or a classifier's probabilities, stacked along one input."""
    batch, positions, order, ax = _along(law, x, column, ax)
    probs = batch.probs.cpu()[order].T
    is_classifier = isinstance(getattr(law, "classes", None), list)
    if not is_classifier and not batch.event_shape:  # stacked from low outcomes to high
        components = getattr(getattr(batch, "base_dist", batch), "components", None)
        means = getattr(components, "loc", None)
        probs = (
            probs if means is None else probs[means.reshape(-1, len(probs)).mean(0).argsort().cpu()]
        )
    areas = ax.stackplot(positions, probs)
    if is_classifier:
        for text, label in zip(
            ax.legend(areas, ["."] * len(areas)).get_texts(), law.classes, strict=True
        ):
            text.set(text=str(label), parse_math=False)
    ax.set(ylabel="weight", ylim=(0, 1))
    return ax


def plot_calibration(report: Report, *, ax: Any = None) -> Any:
    """A check's observed against its nominal frequencies. A calibrated law follows the diagonal."""
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], "--", color="0.6")
    for name, curve in report.curves.items():
        ax.plot(*curve, ".-", label=name)
    ax.set(xlabel="nominal", ylabel="observed", aspect="equal")
    ax.legend()
    return ax


def plot_recovery(report: Report, names: Sequence[str] | None = None) -> Any:
    """Posterior medians and 90% intervals against the truth, as an array of axes.

    Args:
        report: From `check_guide` or `check_posteriors`.
        names: The coordinates to show; by default the first twelve.
    """
    with optional("plots"):
        import matplotlib.pyplot as plt
    names = as_names(names) or list(report.recovery)[:12]
    if not names or not set(names) <= report.recovery.keys():
        raise ValueError(f"the report has the coordinates {list(report.recovery)}, not {names}")
    rows, columns = -(-len(names) // 4), min(len(names), 4)
    figure = plt.figure(figsize=(3 * columns, 3 * rows), layout="constrained")
    for index, name in enumerate(names, 1):
        contraction, correlation, *parts = report.recovery[name]
        truth, low, median, high = (part[:300] for part in parts)
        ax = figure.add_subplot(rows, columns, index)
        ax.vlines(truth, low, high, color="C0", alpha=0.15)
        ax.plot(truth, median, ".", color="C0", ms=3)
        ax.axline((float(truth[0]),) * 2, slope=1, ls="--", color="0.4")
        title = f"{name}\ncontraction {contraction:.2f}, recovery {correlation:.2f}"
        ax.set_title(title, parse_math=False, fontsize="medium")
        ax.set(xlabel="truth", ylabel="posterior")
    return np.array(figure.axes)


def plot_history(trained: Any, *, ax: Any = None) -> Any:
    """The losses of a fitted law or an amortized guide, and the step whose weights were kept."""
    history, ax = trained.history, _axes(ax)
    if history is None:
        raise ValueError("trained has no history, because it was never trained")
    ax.plot(history.steps, history.train, label="training")
    ax.plot(history.steps, history.validation, label="validation")
    ax.axvline(history.best_step, ls=":", color="0.4", label="kept")
    ax.set(xlabel="step", ylabel="loss")
    ax.legend()
    return ax


def plot_pairs(posterior: Any, sites: list[str] | None = None) -> Any:
    """ArviZ's pair plot of a posterior, a simulation or a dict of draws, as an array of axes."""
    from ..interop.arviz_data import arviz, from_groups

    samples = getattr(posterior, "samples", posterior)
    draws = {name: as_numbers(name, samples[name])[:2000] for name in sites or samples}
    with optional("plots"):
        import matplotlib
    with matplotlib.rc_context({"text.parse_math": False}):
        data, az = from_groups({"posterior": draws}, {}), arviz()
        if az.__version__.startswith("0."):
            return az.plot_pair(data, marginals=True, scatter_kwargs={"alpha": 0.2})
        return az.plot_pair(data, backend="matplotlib").viz["plot"].values

"""The modes of a density, each with its scale and mass."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

LogDensity = Callable[[Tensor], Tensor]  # (K, D) to (K,)


class Gaussians(NamedTuple):
    """Log-masses `(K,)`, means `(K, D)`, and Cholesky factors `(K, D, D)` or scales `(K, D)`."""

    log_mass: Tensor
    loc: Tensor
    frame: Tensor

    def take(self, index: Tensor) -> "Gaussians":
        return Gaussians(*(part[index] for part in self))


def scale_by(frame: Tensor, vectors: Tensor) -> Tensor:
    """`frame @ vectors` for each Gaussian, on vectors `(..., K, D)`."""
    return torch.einsum("kij,...kj->...ki", frame, vectors) if frame.dim() == 3 else frame * vectors


def _value_and_gradient(log_density: LogDensity, points: Tensor) -> tuple[Tensor, Tensor]:
    with torch.enable_grad():
        flat = points.flatten(0, -2).detach().requires_grad_()
        value = log_density(flat)
        gradient = torch.autograd.grad(value.sum(), flat)[0] if value.requires_grad else 0 * flat
    usable = value.isfinite() & gradient.isfinite().all(-1)
    value = value.detach().masked_fill(~usable, -math.inf)
    gradient = gradient.where(usable[:, None], 0)
    return value.reshape(points.shape[:-1]), gradient.reshape(points.shape)


def lbfgs(log_density: LogDensity, points: Tensor, steps: int) -> tuple[Tensor, Tensor]:
    """L-BFGS from every point at once; each backtracks on its own. Returns points and values."""
    value, gradient = _value_and_gradient(log_density, points)
    length = torch.ones_like(points[:, :1])
    unit = 1 / gradient.norm(dim=1, keepdim=True).clamp(min=1)
    memory: list[tuple[Tensor, Tensor, Tensor]] = []
    for _ in range(steps):
        direction, weights = gradient, []
        for move, change, inverse in reversed(memory):
            weights.append(inverse * (move * direction).sum(1, keepdim=True))
            direction = direction - weights[-1] * change
        direction = direction * unit
        for (move, change, inverse), weight in zip(memory, reversed(weights), strict=True):
            direction = direction + move * (
                weight - inverse * (change * direction).sum(1, keepdim=True)
            )
        move = (length * direction).nan_to_num(0, 0, 0)
        if not ((move * gradient).sum(1).abs() > 1e-4).any():
            break
        new_value, new_gradient = _value_and_gradient(log_density, points + move)
        better = (new_value > value).unsqueeze(1)
        change = gradient - new_gradient
        curvature = (move * change).sum(1, keepdim=True)
        learned = better & (curvature > 1e-10)
        memory = [
            *memory[-11:],
            (move * learned, change.where(learned, 0), torch.where(learned, 1 / curvature, 0)),
        ]
        unit = torch.where(
            learned, curvature / change.square().sum(1, keepdim=True), unit * (1 + better)
        )
        points = torch.where(better, points + move, points)
        gradient = torch.where(better, new_gradient, gradient)
        value = torch.where(better[:, 0], new_value, value)
        length = torch.where(better, (4 * length).clamp(max=1), length / 4)
    return points, value


def _separate(log_density: LogDensity, points: Tensor, values: Tensor, count: int) -> Tensor:
    """Up to `count` of the points, highest first, with a dip in the density between any two."""
    order = values.argsort(descending=True)[: int(values.isfinite().sum())]
    chosen: list[Tensor] = []
    while len(order) and len(chosen) < count:
        chosen.append(order[0])
        halfway = log_density((points[order] + points[order[0]]) / 2)
        order = order[1:][(halfway < values[order] - 0.05)[1:]]
    return points[torch.stack(chosen)] if chosen else points[:0]


def fit_gaussians(
    log_density: LogDensity, loc: Tensor, frame: Tensor, steps: int, num_draws: int
) -> Gaussians:
    """Natural-gradient variational inference: one Gaussian from each start, on its own ELBO.

    Unlike a Laplace approximation, this finds where the mass is, in a funnel for instance. The
    draws are antithetic, and the gradient is the "sticking the landing" one (Roeder et al., 2017).
    """
    size, recent = loc.shape[1], []
    for step in range(steps):
        noise = torch.randn(num_draws // 2, *loc.shape, dtype=loc.dtype, device=loc.device)
        noise = torch.cat([noise, -noise])
        value, gradient = _value_and_gradient(log_density, loc + scale_by(frame, noise))
        scales = frame.diagonal(dim1=1, dim2=2) if frame.dim() == 3 else frame
        recent.append(value + 0.5 * noise.square().sum(-1) + scales.log().sum(1))
        # What the density's pull leaves of the Gaussian's own; a failed draw pulls inwards.
        pull = scale_by(frame.mT if frame.dim() == 3 else frame, gradient) + noise
        pull = torch.where(value.isfinite().unsqueeze(-1), pull, -noise).double()
        rate = 0.4 * min(1, 2 * (1 - step / steps))
        move = rate * pull.mean(0)
        loc = loc + scale_by(frame, (move / move.abs().amax(1, keepdim=True).clamp(min=1)).to(loc))
        growth = (rate * (pull * noise).mean(0) / 2).clamp(-0.3, 0.3).exp().to(loc)
        if frame.dim() == 3:
            moment = torch.einsum("ski,skj->kij", pull, noise.double()) / len(noise)
            shear = rate * min(1, num_draws / size) * (moment + moment.mT).tril(-1) / 2
            shear = shear / (2 * torch.linalg.matrix_norm(shear, keepdim=True) / size**0.5).clamp(
                min=1
            )
            frame = frame @ (shear.to(loc) + growth.diag_embed())
        else:
            frame = frame * growth
    elbo = torch.cat(recent[-steps // 5 :])
    return Gaussians(elbo.maximum(elbo.median(0).values - 100).mean(0), loc, frame)


def _distinct(fits: Gaussians, count: int) -> Gaussians:
    """Up to `count` fits, heaviest first, without repeats or negligible ones."""
    order = fits.log_mass.argsort(descending=True)
    chosen: list[Tensor] = []
    order = order[fits.log_mass[order] > fits.log_mass[order[0]] - 15 - fits.loc.shape[1] ** 0.5]
    while len(order) and len(chosen) < count:
        chosen.append(order[0])
        frame, offsets = fits.frame[order[0]], fits.loc[order] - fits.loc[order[0]]
        z = (
            torch.linalg.solve_triangular(frame, offsets.T, upper=False).T
            if frame.dim() == 2
            else offsets / frame
        )
        order = order[z.abs().amax(1) > 1.5]
    return fits.take(torch.stack(chosen))


def is_saturated(found: Gaussians) -> bool:
    """Whether every Gaussian sits on a mode of its own with real mass, so that more may exist."""
    count = len(found.loc)
    return len(_distinct(found, count).loc) == count and bool(found.log_mass.min() > -8)


def fit_modes(
    log_density: LogDensity, starts: Tensor, count: int, full: bool, effort: float, num_draws: int
) -> Gaussians | None:
    """`count` Gaussians spread over the modes found from `starts`; None if all are impossible.

    The first start is also tried as it is, since a density may have no mode at all.
    """
    peaks = _separate(log_density, *lbfgs(log_density, starts, int(150 * effort)), 2 * count)
    if not len(peaks):
        return None
    loc = torch.cat([peaks, starts[:1]])
    # Narrow starts stay in their own mode, and widen within a few steps.
    scales = torch.cat([1e-4 * peaks.abs().clamp(min=1), torch.full_like(starts[:1], 0.1)])
    fits = fit_gaussians(
        log_density, loc, scales.diag_embed() if full else scales, int(200 * effort), num_draws
    )
    fits = fits.take(fits.log_mass.isfinite() & fits.frame.flatten(1).isfinite().all(1))
    if not len(fits.loc):
        return None
    modes = _distinct(fits, count)
    copies = torch.ones_like(modes.log_mass)
    for _ in range(count - len(copies)):
        copies[(modes.log_mass / 2 - copies.log()).argmax()] += 1
    index = torch.repeat_interleave(copies.long())
    log_mass, loc, frame = modes.take(index)
    nudge = torch.randn_like(loc) * (copies[index, None] > 1) * 0.3 / loc.shape[1] ** 0.5
    return Gaussians(
        (log_mass - copies[index].log()).log_softmax(0), loc + scale_by(frame, nudge), frame
    )

"""Log-densities of Gaussian mixtures. `logits` are unnormalised throughout."""

import math
from typing import Any

import torch
from torch import Tensor

from ..internals import under_transform
from .tensors import broadcast_shapes

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_PLAIN_TYPES = {Tensor, torch.nn.Parameter}
LOG2_E = 1 / math.log(2)  # torch's exp2 is three times as fast as its exp
_NEGLIGIBLE = -60.0  # arithmetic is slow where its result is denormal


def _exponentiate(terms: Tensor) -> tuple[Tensor, Tensor]:
    """Overwrite `terms` with `exp(terms - max)`; return their sum and the log-sum-exp."""
    top = terms.amax(-1, keepdim=True)
    terms.sub_(top.clamp(min=torch.finfo(terms.dtype).min))
    total = terms.clamp_(min=_NEGLIGIBLE).mul_(LOG2_E).exp2_().sum(-1, keepdim=True)
    return total, top.add_(total.log()).squeeze(-1)


def _plain(value: Tensor, logits: Tensor, loc: Tensor, scale: Tensor, event_dim: int) -> Tensor:
    scores = 0.5 * ((value.unsqueeze(-1 - event_dim) - loc) / scale) ** 2 + scale.log()
    scores = (scores + LOG_SQRT_2PI).sum(-1) if event_dim else scores + LOG_SQRT_2PI
    return (logits.log_softmax(-1) - scores).logsumexp(-1)


def _plain_gradients(ctx: Any, inputs: tuple[Tensor, ...], gradient: Tensor) -> tuple[Any, ...]:
    """Gradients that can be differentiated again."""
    inputs = tuple(tensor.view_as(tensor) for tensor in inputs)  # one may be passed twice
    wanted = [
        tensor for tensor, needed in zip(inputs, ctx.needs_input_grad, strict=False) if needed
    ]
    value, logits, loc, scale = inputs
    result = _plain(value, logits, loc, scale, ctx.event_dim)
    found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=True))
    return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)


class _Direct(torch.autograd.Function):
    """The direct formula, with few temporaries and a hand-written backward pass."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, logits: Tensor, loc: Tensor, scale: Tensor, event_dim: int
    ) -> Tensor:
        z = (value.unsqueeze(-1 - event_dim) - loc).div_(scale)
        log_weights, scores = logits.log_softmax(-1), scale.log()
        if scores.shape == z.shape:
            scores.addcmul_(z, z, value=0.5)
        else:
            scores = scores.addcmul(z, z, value=0.5)
        terms = log_weights - (scores @ scores.new_ones(z.shape[-1]) if event_dim else scores)
        total, result = _exponentiate(terms)
        ctx.event_dim = event_dim
        ctx.save_for_backward(value, logits, loc, scale, z, log_weights, terms, total)
        return result.sub_(LOG_SQRT_2PI * (z.shape[-1] if event_dim else 1))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *inputs, z, log_weights, terms, total = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _plain_gradients(ctx, tuple(inputs), gradient)
        scale, gradient = inputs[3], gradient.unsqueeze(-1)
        shares = terms * (gradient / total)
        to_logits = torch.addcmul(shares, log_weights.mul(LOG2_E).exp2_(), gradient, value=-1)
        if ctx.event_dim:
            # Stacking, unlike broadcasting along a short last axis, runs at memory speed.
            size = z.shape[-1]
            shares = (
                torch.stack([shares] * size, -1)
                if size <= 8
                else shares.unsqueeze(-1).repeat_interleave(size, -1)
            )
        ratio = shares.div_(scale)
        to_loc = ratio * z
        to_value = -to_loc.sum(-1 - ctx.event_dim) if ctx.needs_input_grad[0] else None
        return to_value, to_logits, to_loc, ratio.neg_().addcmul_(to_loc, z), None


class _Shared(torch.autograd.Function):
    """Components `(N, D)` shared by values `(B, D)`: the quadratic form is one matrix product."""

    @staticmethod
    def forward(
        ctx: Any, value: Tensor, logits: Tensor, loc: Tensor, scale: Tensor, dtype: torch.dtype
    ) -> Tensor:
        centre = loc.mean(0).to(dtype)
        x, mu, precision = value - centre, loc - centre, scale.to(dtype) ** -2
        powers = torch.cat([x * x, x, x.new_ones(len(x), 1)], 1)
        constant = -(0.5 * mu * mu * precision + scale.log() + LOG_SQRT_2PI).sum(1, keepdim=True)
        coefficients = torch.cat([-0.5 * precision, mu * precision, constant], 1)
        terms = logits.log_softmax(-1)
        if dtype == terms.dtype:
            terms.addmm_(powers, coefficients.T)
        else:
            terms.add_((powers @ coefficients.T).to(terms.dtype))
        total, result = _exponentiate(terms)
        ctx.event_dim = 1
        ctx.save_for_backward(value, logits, loc, scale, powers, mu, precision, terms, total)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        *inputs, powers, mu, precision, terms, total = ctx.saved_tensors
        if torch.is_grad_enabled():
            return _plain_gradients(ctx, tuple(inputs), gradient)
        size, gradient = mu.shape[1], gradient.unsqueeze(-1)
        factor, to_logits = gradient / total, None
        if ctx.needs_input_grad[1]:
            to_logits = inputs[1].softmax(-1).mul_(-gradient).addcmul_(terms, factor)
        terms = terms.to(powers.dtype)
        second, first, mass = (terms.T @ (powers * factor)).split([size, size, 1], 1)
        to_loc = (first - mu * mass) * precision
        to_scale = ((second - mu * (2 * first - mu * mass)) * precision - mass) / inputs[3]
        to_value = None
        if ctx.needs_input_grad[0]:
            to_value = factor * (
                terms @ (mu * precision) - powers[:, size:-1] * (terms @ precision)
            )
        return to_value, to_logits, to_loc, to_scale, None


def _product_dtype(loc: Tensor, scale: Tensor) -> torch.dtype | None:
    """A dtype in which the matrix product cancels harmlessly, if there is one."""
    spread = float(((loc - loc.mean(0)) / scale).detach().square().sum(1).max())
    if spread < 300:
        return loc.dtype
    return torch.float64 if spread < (1e4 if loc.dtype == torch.float64 else 1e10) else None


def diagonal_log_prob(
    value: Tensor, logits: Tensor, loc: Tensor, scale: Tensor, event_dim: int
) -> Tensor:
    """Log-density for scalar or diagonal components; `loc` has its full event shape."""
    # Pyro tracks dependencies with a tensor subclass, which custom functions would cut off.
    if under_transform() or not {type(value), type(logits), type(loc), type(scale)} <= _PLAIN_TYPES:
        return _plain(value, logits, loc, scale, event_dim)
    if scale.shape != loc.shape:
        loc, scale = torch.broadcast_tensors(loc, scale)
    if (
        event_dim
        and value.numel() * loc.numel() > 2**15 * loc.shape[-1]
        and loc.shape[:-2].numel() == 1
    ):
        shared = loc.reshape(loc.shape[-2:]), scale.reshape(loc.shape[-2:])
        if dtype := _product_dtype(*shared):
            batch = broadcast_shapes(value.shape[:-1], logits.shape[:-1])
            rows = value.expand(*batch, -1).reshape(-1, loc.shape[-1])
            flat = logits.expand(*batch, -1).reshape(len(rows), -1)
            result = _Shared.apply(rows, flat, *shared, dtype).reshape(batch)
            if not result.detach().sum().isnan():  # a value's square overflowed otherwise
                return result
    return _Direct.apply(value, logits, loc, scale, event_dim)


def whiten(offsets: Tensor, whitening: Tensor) -> Tensor:
    """`whitening @ offsets` for matrices (..., N, D, D) and vectors (..., N, D)."""
    if offsets.shape[-1] <= 8 and offsets.numel() * offsets.shape[-1] <= 4 * whitening.numel():
        return (whitening * offsets.unsqueeze(-2)).sum(-1)  # beats a batch of tiny products
    return torch.einsum("...ij,...j->...i", whitening, offsets)


def invert_lower(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def full_log_prob(
    value: Tensor, logits: Tensor, loc: Tensor, matrix: Tensor, is_inverse: bool
) -> Tensor:
    """Log-density for full covariances, given their Cholesky factors or those factors' inverses."""
    offsets, diagonal = value.unsqueeze(-2) - loc, matrix.diagonal(dim1=-2, dim2=-1)
    if is_inverse:
        z = whiten(offsets, matrix)
    elif offsets.numel() <= 2 * diagonal.numel():  # too few share a matrix to repay its inverse
        z = torch.linalg.solve_triangular(matrix, offsets.unsqueeze(-1), upper=False).squeeze(-1)
    else:
        z = whiten(offsets, invert_lower(matrix))
    constant = (1 if is_inverse else -1) * diagonal.log().sum(-1) - LOG_SQRT_2PI * z.shape[-1]
    terms = logits.log_softmax(-1) + constant - 0.5 * (z * z).sum(-1)
    top = terms.detach().amax(-1, keepdim=True)
    shifted = terms - top.clamp(min=torch.finfo(terms.dtype).min)
    return shifted.clamp(min=_NEGLIGIBLE).exp().sum(-1).log() + top.squeeze(-1)

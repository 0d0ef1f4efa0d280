"""Weights for several log-likelihoods, by how well they match held-out runs to their parameters.

This is the contrastive score of Durkan et al., "On Contrastive Learning for Likelihood-free
Inference" (2020). It judges only what bears on the posterior, whatever proposal the runs came from.
"""

import torch
from torch import Tensor

_RIDGE = 2.0  # as many runs' worth of pull towards equal weights


def match_losses(scores: Tensor) -> Tensor:
    """Each run's loss, from log-likelihoods `(..., J, J)` of a group's data at its parameters."""
    return -scores.log_softmax(-1).diagonal(dim1=-2, dim2=-1).flatten()


def stacking_weights(scores: Tensor) -> Tensor:
    """Non-negative weights for the candidates in `scores` `(C, groups, J, J)`.

    They sum to about one if the candidates are calibrated, and to less if these are overconfident.
    """
    scores = scores.double().nan_to_num(-1e6, -1e6, -1e6)
    scores = (scores - scores.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)).clamp(-1e3, 50)
    pairs = scores.flatten(1, 2).permute(1, 2, 0)
    equal = scores.new_full((len(scores),), 1 / len(scores))
    weights = equal / 2

    def loss(own: Tensor) -> Tensor:
        return (pairs @ own).logsumexp(1).sum() + _RIDGE / 2 * (own - equal).square().sum()

    for _ in range(20):  # projected Newton steps
        shares = (pairs @ weights).softmax(1).unsqueeze(-1)
        means = (shares * pairs).sum(1, keepdim=True)
        gradient = means.sum((0, 1)) + _RIDGE * (weights - equal)
        centred = ((pairs - means) * shares.sqrt()).flatten(0, 1)
        is_free = ((weights > 0) | (gradient < 0)).double()
        hessian = (
            centred.T @ centred * is_free.outer(is_free) + _RIDGE * torch.ones_like(equal).diag()
        )
        step = torch.linalg.solve(hessian, gradient * is_free)
        trials = ((weights - step / 4**power).clamp(min=0) for power in range(5))
        before, weights = weights, min([weights, *trials], key=loss)
        if (weights - before).abs().max() < 1e-3:
            break
    return weights

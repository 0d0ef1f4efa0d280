"""Weights for several log-likelihoods, by how well they match held-out runs to their parameters.

This is the contrastive score of Durkan et al., "On Contrastive Learning for Likelihood-free
Inference" (2020). It judges only what bears on the posterior, whatever proposal the runs came from.
"""

import numpy as np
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
    from scipy.optimize import minimize

    scores = scores.double().nan_to_num(-1e6, -1e6, -1e6)
    scores = (scores - scores.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)).clamp(-1e3, 50)
    pairs, count = scores.flatten(1, 2).permute(1, 2, 0).cpu(), len(scores)

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        weights = torch.from_numpy(point)
        logits, pull = pairs @ weights, weights - 1 / count
        gradient = torch.einsum("ij,ijc->c", logits.softmax(1), pairs) + _RIDGE * pull
        return float(logits.logsumexp(1).sum() + _RIDGE / 2 * pull.square().sum()), gradient.numpy()

    start = np.full(count, 0.5 / count)
    found = minimize(loss, start, jac=True, method="L-BFGS-B", bounds=[(0, None)] * count)
    return torch.from_numpy(found.x).to(scores.device)

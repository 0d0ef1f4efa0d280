"""The classifier two-sample test."""

from typing import Any

import torch
from torch import Tensor, nn

from ..data.arrays import as_numbers, require_finite
from ..nn.network import Linear
from ..seeding import seeded
from ..training.loop import Schedule, train

_FOLDS = 5


def c2st(reference: Any, draws: Any, *, seed: int | None = 0) -> float:
    """The accuracy with which a classifier tells two samples apart: 0.5 if it cannot, up to 1.

    Both are standardised by `reference`. The classifier has two ReLU layers of ten units for each
    dimension, at least 20, and is scored by five-fold cross-validation.

    Args:
        reference: Draws `(n,)` or `(n, D)`.
        draws: Other draws. The larger sample is thinned at random to the size of the smaller.
        seed: Seeds the folds and the classifier.
    """
    first, second = (
        as_numbers(n, v).detach().double() for n, v in (("reference", reference), ("draws", draws))
    )
    require_finite(first, "reference")
    require_finite(second, "draws")
    first, second = first.reshape(len(first), -1), second.reshape(len(second), -1)
    size = min(len(first), len(second)) // _FOLDS * _FOLDS
    if size < 50 or first.shape[1] != second.shape[1]:
        raise ValueError("reference and draws must each hold at least 50 draws, of one dimension")
    with seeded(seed):
        spread = first.std(0)
        samples = [
            (
                (s[torch.randperm(len(s))[:size]] - first.mean(0))
                / torch.where(spread > 0, spread, 1)
            )
            for s in (first, second)
        ]
        return paired_accuracy(torch.stack(samples, 1), width=max(10 * first.shape[1], 20))


def paired_accuracy(pairs: Tensor, width: int) -> float:
    """`pairs` is `(n, 2, D)`. The folds' classifiers train side by side."""
    size, _, dim = pairs.shape
    pairs, test = pairs.to(torch.get_default_dtype()), size // _FOLDS
    layers = [
        Linear(_FOLDS, dim, width),
        nn.ReLU(),
        Linear(_FOLDS, width, width),
        nn.ReLU(),
        Linear(_FOLDS, width, 1, gain=0.1),
    ]
    classifier = nn.Sequential(*layers).to(pairs.device)
    nn.init.uniform_(classifier.get_parameter("0.bias"), -1, 1)
    folds = torch.stack([torch.arange(size).roll(-fold * test) for fold in range(_FOLDS)])
    held_out, checked, training = folds.split([test, test // 2, size - test - test // 2], 1)

    def margins(rows: Tensor) -> Tensor:
        logits = classifier(pairs[rows].flatten(1, 2)).reshape(*rows.shape, 2)
        return logits * logits.new_tensor([-1.0, 1.0])

    def loss(rows: Tensor) -> Tensor:
        return nn.functional.softplus(-margins(rows)).mean()

    batches = (training[:, torch.randint(training.shape[1], (128,))] for _ in range(2000))
    train(
        classifier,
        batches,
        loss,
        lambda: loss(checked),
        Schedule(2000, 5e-3, check_every=25, patience=16),
        False,
    )
    with torch.no_grad():
        margin = margins(held_out)
        return float(((margin > 0) + 0.5 * (margin == 0)).mean())

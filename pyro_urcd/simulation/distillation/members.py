"""The exact law of an ensemble of plain predictors: its members are the components (eq. 18)."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...data.inputs import Signature
from ...distributions import GaussianMixture
from ...model.call import Call
from ...model.ensemble import Ensemble
from ...nn import ConditionalMixture, Family, MovingGaussians
from .predictive import PredictiveLaw
from .task import Task
from .uncertainty import Uncertainty


def _parameters(ensemble: Ensemble, call: Call) -> tuple[Tensor, Tensor] | None:
    """The members' means and scales `(rows, M, *event)`, if all give points or normals."""
    pairs = []
    for output in call(ensemble.predictions):
        output = output.base_dist if isinstance(output, torch.distributions.Independent) else output
        if isinstance(output, torch.distributions.Normal):
            pairs.append((output.loc, output.scale))
        elif isinstance(output, Tensor) and output.is_floating_point():
            pairs.append((output, torch.zeros_like(output)))
        else:
            return None
    loc, scale = (torch.stack(part, 1) for part in zip(*pairs, strict=True))
    return (loc, scale) if loc.dim() == 2 else (loc.flatten(2), scale.flatten(2))


def has_exact_law(task: Task) -> bool:
    """Whether the model is an ensemble whose members have no randomness of their own."""
    model = task.predictor.model.function
    if not isinstance(model, Ensemble) or task.given or task.axes[task.targets[0]]:
        return False
    first, second = (_parameters(model, task.call) for _ in range(2))
    return first is not None and second is not None and all(map(torch.equal, first, second))


class EnsembleLaw(PredictiveLaw):
    """Equal weights on the predictions of a copy of each member.

    A point prediction becomes a Gaussian of a thousandth of the members' usual spread, so
    that the law has a density.
    """

    def __init__(
        self, signature: Signature, family: Family, ensemble: Ensemble, call: Call
    ) -> None:
        super().__init__(signature, family, network=ensemble)
        self.call = call
        self.width: Tensor = nn.Buffer(torch.ones(family.event_shape))

    @classmethod
    def from_task(cls, task: Task) -> "EnsembleLaw":
        ensemble: Any = task.predictor.model.function
        loc = cls._checked(_parameters(ensemble, task.call))[0]
        values = [task.call.values[name] for name in task.inputs]
        signature = Signature([task.argument(n, task.call.values[n], {}) for n in task.inputs])
        one_row = {name: task.call.values[name][:1].clone() for name in task.inputs}
        originals = {n: v[:1] if n in one_row else v for n, v in task.call.originals.items()}
        call = dataclasses.replace(task.call.with_values(one_row), originals=originals)
        family = MovingGaussians(loc.shape[1], loc.shape[2:], diagonal=True)
        law = cls(signature, family, copy.deepcopy(ensemble), call).to(loc.device)
        law.width = (1e-3 * loc.std(1).mean(0)).clamp(min=torch.finfo(loc.dtype).tiny ** 0.5)
        law.standardize.calibrate(law.raw_features(values)[0])
        # It is exact everywhere, so it keeps no domain, whose ends would be values of the rows.
        ConditionalMixture.remember(law.requires_grad_(False), values)
        return law

    @staticmethod
    def _checked(parameters: tuple[Tensor, Tensor] | None) -> tuple[Tensor, Tensor]:
        if parameters is None or not all(part.isfinite().all() for part in parameters):
            raise ValueError("a member of the ensemble gave NaN or inf")
        return parameters

    def _predict(self, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, torch.Size]:
        kwargs.pop("extrapolate", None)  # the law is exact everywhere
        values = self.signature.bind(args, kwargs)
        numbers = self.signature.read(values)[0]
        columns = numbers.reshape(-1, numbers.shape[-1]).split(
            [a.size for a in self.signature.arguments], 1
        )
        rows = {
            argument.name: part.reshape(-1, *argument.shape).to(self.call.values[argument.name])
            for argument, part in zip(self.signature.arguments, columns, strict=True)
        }
        with torch.set_grad_enabled(numbers.requires_grad):
            loc, scale = self._checked(_parameters(self.network, self.call.with_values(rows)))  # type: ignore[arg-type]
        shape = numbers.shape[:-1] + loc.shape[1:]
        return loc.reshape(shape), scale.reshape(shape), numbers.shape[:-1]

    def _mixture(self, loc: Tensor, scale: Tensor, batch: torch.Size) -> GaussianMixture:
        logits = loc.new_zeros(loc.shape[len(batch)])
        return GaussianMixture(
            logits, loc, torch.where(scale > 0, scale, self.width), len(self.components.event_shape)
        )

    def forward(self, *args: Any, **kwargs: Any) -> GaussianMixture:
        return self._for_users(self._mixture(*self._predict(args, kwargs)))

    @property
    def mean_law(self) -> Callable[..., GaussianMixture]:  # type: ignore[override]
        def law(*args: Any, **kwargs: Any) -> GaussianMixture:
            loc, scale, batch = self._predict(args, kwargs)
            return self._mixture(loc, 0 * scale, batch)

        return law

    def uncertainty(self, *args: Any, **kwargs: Any) -> Uncertainty:
        loc, scale, batch = self._predict(args, kwargs)
        aleatoric, epistemic = scale.square().mean(len(batch)), loc.var(len(batch), correction=0)
        return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)

"""Ensembles of predictors, as Pyro models."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .handler import as_output


class Ensemble(nn.Module):
    """A model that picks one member at random, and returns its prediction or a draw from it.

    A member is a callable or has `predict`; it returns an array or a distribution.
    """

    def __init__(self, members: Sequence[Any]) -> None:
        super().__init__()
        if not members or not all(callable(m) or hasattr(m, "predict") for m in members):
            raise TypeError(
                "model must be a non-empty list of callables, or of objects with predict"
            )
        self.members = list(members)
        self._torch_members = nn.ModuleList(m for m in members if isinstance(m, nn.Module))

    def predictions(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Each member's output."""
        return [_predict(member, args, kwargs) for member in self.members]

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        outputs = self.predictions(*args, **kwargs)
        index = pyro.sample("member", dist.Categorical(logits=torch.zeros(len(outputs))))
        if isinstance(outputs[0], Distribution):
            return pyro.sample("y", _Picked(outputs, index))
        return _pick(outputs, index)


def _predict(member: Any, args: Any, kwargs: Any) -> Any:
    if not callable(member):
        args = [value.numpy() if isinstance(value, Tensor) else value for value in args]
    output = member(*args, **kwargs) if callable(member) else member.predict(*args, **kwargs)
    result = output if isinstance(output, Distribution) else as_output(output)
    if result is None:
        raise TypeError(
            f"a member must return an array or a distribution, not {type(output).__name__}"
        )
    return result


def _pick(options: list[Tensor], index: Tensor) -> Tensor:
    return torch.stack(options).index_select(0, index.reshape(1).to(options[0].device))[0]


class _Picked(dist.TorchDistribution):
    """One of several distributions, chosen by an index that may differ across vectorised draws."""

    arg_constraints: dict[str, Any] = {}  # noqa: RUF012

    def __init__(self, laws: list[Distribution], index: Tensor) -> None:
        self.laws, self.index = laws, index
        super().__init__(laws[0].batch_shape, laws[0].event_shape, validate_args=False)

    support = property(lambda self: self.laws[0].support)
    mean = property(lambda self: _pick([law.mean for law in self.laws], self.index))
    variance = property(lambda self: _pick([law.variance for law in self.laws], self.index))
    probs = property(lambda self: _pick([law.probs for law in self.laws], self.index))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return _pick([law.sample(torch.Size(sample_shape)) for law in self.laws], self.index)


def as_model(model: Any, has_arguments: bool, num_members: int | None) -> Callable[..., Any]:
    """A list becomes an ensemble, and so does a factory: a function without arguments that
    trains one predictor. It is called `num_members` times in all, not once for each input."""
    if isinstance(model, list | tuple | nn.ModuleList):
        return Ensemble(list(model))
    takes_nothing = inspect.isfunction(model) and not inspect.signature(model).parameters
    if num_members is None and not (takes_nothing and has_arguments):
        return model
    if num_members is not None and num_members < 2:
        raise ValueError(f"num_members must be at least 2, got {num_members}")
    members = [model()]
    if not callable(members[0]) and not hasattr(members[0], "predict"):
        raise TypeError(
            "model takes no arguments, and does not return a predictor as a factory would"
        )
    return Ensemble(members + [model() for _ in range((num_members or 10) - 1)])

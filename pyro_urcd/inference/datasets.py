"""How a problem's observed sites and varying arguments are laid out for an encoder."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..simulation.call import Call, parameters_of
from ..simulation.dataflow import tensors_in
from ..simulation.runner import Values
from .encoders import Data, Encoder, OwnEncoder, SeriesEncoder, SetEncoder
from .problem import Problem

KINDS = ("flat", "set", "series")


def _equal(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.shape == second.shape and torch.allclose(
            first.double(), second.double().to(first.device), 1e-6, 0, True
        )
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return (
            first is not None
            and second is not None
            and _equal(torch.as_tensor(first), torch.as_tensor(second))
        )
    if isinstance(first, dict | list | tuple) and type(first) is type(second):
        keys = first.keys() if isinstance(first, dict) else range(len(first))
        return len(first) == len(second) and all(
            (not isinstance(first, dict) or k in second) and _equal(first[k], second[k])
            for k in keys
        )
    return first is second or bool(first == second)


class DataLayout:
    """Chooses an encoder, and turns observations and arguments into its `Data`.

    Args:
        others: More calls, drawn by the user's function. Arguments that differ become inputs.

    Attributes:
        kind: "flat", "set", "series", or "own" for the user's module.
        max_rows: The largest set that training shows.
    """

    def __init__(
        self, problem: Problem, others: Sequence[Call], encoder: str | nn.Module | None
    ) -> None:
        self.problem, call, sites = problem, problem.call, problem.sites
        self.shapes = {name: sites[name].value.shape for name in problem.observed}
        self.data_arguments = {name for name in call.values if self._holds_data(name)}
        self.varying = [
            n
            for n, v in call.values.items()
            if n not in self.data_arguments and not all(_equal(v, o.values[n]) for o in others)
        ]
        leading = {shape[:1] for shape in self.shapes.values()}
        self.num_rows = next(iter(leading))[0] if len(leading) == 1 and () not in leading else 0
        self.covariates = [
            n for n in self.varying if n in call.tensors and len(call.tensors[n]) == self.num_rows
        ]
        if partial := [
            n
            for n in self.data_arguments & call.tensors.keys()
            if others
            and n not in problem.observed
            and not problem.program.observed_elements(call.values[n]).all()
        ]:
            raise ValueError(
                f"{partial} mix covariates with observations; pass them as separate arguments"
            )
        self.counts = [n for n, v in call.values.items() if type(v) is int and v == self.num_rows]
        is_set = self._rows_are_exchangeable()
        stems = {re.sub(r"\d+", "", name) for name in self.shapes}
        self.in_steps = (
            len(self.shapes) > 1 and len(stems) == 1 and len(set(self.shapes.values())) == 1
        )
        if encoder is None:
            encoder = (
                "set" if is_set else "series" if self.in_steps and len(self.shapes) > 16 else "flat"
            )
        if not isinstance(encoder, nn.Module) and encoder not in KINDS:
            raise ValueError(f"encoder must be a module or one of {KINDS}, got {encoder!r}")
        if encoder == "set" and not is_set:
            raise ValueError(
                "encoder='set' needs observed rows that are independent given the latents, and "
                "alike but for covariates that a function draws"
            )
        if encoder == "series" and not (self.in_steps or self.num_rows):
            raise ValueError(
                "encoder='series' needs one site for each step, or sites with time as their "
                "first axis"
            )
        self.kind = encoder if isinstance(encoder, str) else "own"
        self.own = encoder if isinstance(encoder, nn.Module) else None
        self.covariates = self.covariates if self.kind == "set" else []
        sized = self.covariates + sorted(self.data_arguments & call.tensors.keys())
        sizes = [len(o.values[n]) for o in others for n in sized[:1]] + [
            o.values[n] for o in others for n in self.counts
        ]
        self.max_rows, self.sizes_vary = max([self.num_rows, *sizes]), len(set(sizes)) > 1
        if self.sizes_vary and self.kind != "set":
            raise ValueError(
                "only sets of independent rows may vary in size, but the drawn arguments do"
            )

    def _holds_data(self, name: str) -> bool:
        problem, values = self.problem, self.problem.call.values
        if name in problem.observed or any(
            problem.program.observed_elements(t).any() for t in tensors_in(values[name])
        ):
            return True
        # The model may have made a tensor of a number or a list, which shows only in its value.
        numbers = [n for n, v in values.items() if isinstance(v, float | list | np.number)]
        traced = {id(tensor) for tensor in tensors_in(values)}
        sites = [
            problem.sites[n]
            for n in problem.observed
            if not any(id(s.root) in traced for s in problem.sites[n].data)
        ]
        return any(
            [n for n in numbers if _equal(values[n], site.observation)] == [name] for site in sites
        )

    def _rows_are_exchangeable(self) -> bool:
        """Whether the observed sites' first axis counts independent rows with one law."""
        problem, size = self.problem, self.num_rows
        covariates = {id(problem.call.values[name]) for name in self.covariates}
        for site in (problem.sites[name] for name in problem.observed):
            if not size or not site.has_density or site.value.dim() <= len(site.fn.event_shape):
                return False
            for source in site.reads:
                root = source.root
                if size not in root.shape or id(root) in covariates or (size == 1 and site.plates):
                    continue
                # A plate's own indices and a constant tell no rows apart; anything else may.
                is_index = source.indirect and torch.equal(root, torch.arange(size).to(root))
                if source.site or not (is_index or (root == root.flatten()[0]).all()):
                    return False
            scores = site.fn.log_prob(site.value[:1].expand(site.value.shape))
            if not covariates and not (scores == scores[:1]).all():
                return False
        return True

    def encoder(self, example: Data) -> Encoder:
        if self.own is not None:
            shapes = list(self.shapes.values())
            return OwnEncoder(self.own, shapes[0] if len(shapes) == 1 else example.rows.shape[1:2])
        if self.kind == "flat":
            return Encoder()
        length, columns = example.rows.shape[1:]
        return SetEncoder(columns) if self.kind == "set" else SeriesEncoder(columns, length)

    def data(self, call: Call, observations: Values) -> Data:
        """Stacked observations `(B, *shape)`, all made at one call's arguments."""
        values = [observations[name] for name in self.shapes]
        size, dtype = len(values[0]), torch.get_default_dtype()
        dtype = functools.reduce(torch.promote_types, (value.dtype for value in values), dtype)
        values += [
            call.values[name].expand(size, *call.values[name].shape) for name in self.covariates
        ]
        if self.kind == "series" and self.in_steps:
            rows = torch.stack([value.reshape(size, -1) for value in values], 1).to(dtype)
        elif self.kind in ("set", "series"):
            rows = torch.cat(
                [value.reshape(size, value.shape[1], -1).to(dtype) for value in values], 2
            )
        else:
            rows = torch.cat([value.reshape(size, -1, 1).to(dtype) for value in values], 1)
        scalars = [
            n for n in self.varying if n not in self.covariates + self.counts * (self.kind == "set")
        ]
        rest = torch.cat(
            [
                rows.new_zeros(0),
                *(torch.as_tensor(call.values[n]).to(rows).flatten() for n in scalars),
            ]
        )
        present = torch.ones(rows.shape[:2], dtype=torch.bool, device=rows.device)
        if self.kind == "set":  # padded, or cut short, to one length
            extra = self.max_rows - rows.shape[1]
            rows, present = (
                nn.functional.pad(rows, (0, 0, 0, extra)),
                nn.functional.pad(present, (0, extra)),
            )
        return Data(rows, present, rest.expand(size, -1))

    def with_smaller_sets(self, data: Data) -> Data:
        """Keep only the first rows of half of the sets, so that training shows every size."""
        if self.kind != "set" or self.sizes_vary:
            return data
        draws = torch.rand(len(data.rows), 1, device=data.rows.device)
        sizes = ((self.max_rows + 1) ** (2 * draws)).floor()
        return data._replace(
            present=data.present & (torch.arange(self.max_rows, device=draws.device) < sizes)
        )

    def _same_but_for_data(self, old: Any, new: Any) -> bool:
        if isinstance(old, dict) and isinstance(new, dict):
            compare = {True: self._same_but_for_data, False: _equal}
            return old.keys() == new.keys() and all(
                compare[isinstance(v, Tensor | dict)](v, new[k]) for k, v in old.items()
            )
        if not isinstance(old, Tensor):
            return isinstance(old, float | list | np.number) or _equal(old, new)
        fixed = ~self.problem.program.observed_elements(old)
        return not fixed.any() or (
            getattr(new, "shape", None) == old.shape and _equal(old[fixed], new[fixed])
        )

    def check(self, call: Call, observations: Values) -> None:
        """Refuse arguments that the network was not trained for."""
        trained, is_set = self.problem.call, self.kind == "set"
        for name, value in observations.items():
            if (
                value.shape[is_set:] != self.shapes[name][is_set:]
                or value.dim() != len(self.shapes[name])
                or not value.numel()
            ):
                raise ValueError(
                    f"{name} has shape {tuple(value.shape)}, but the guide was trained on "
                    f"{tuple(self.shapes[name])}"
                )
        defaults = parameters_of(self.problem.model)
        for name in trained.values.keys() | call.values.keys():
            default = defaults[name].default if name in defaults else None
            old, new = trained.values.get(name, default), call.values.get(name, default)
            if name in self.data_arguments:
                if name in self.shapes or self._same_but_for_data(old, new):
                    continue
            elif name in self.varying or (is_set and name in self.counts):
                skip = name in self.covariates
                if (
                    new is not None
                    and torch.as_tensor(new).shape[skip:] == torch.as_tensor(old).shape[skip:]
                ):
                    continue
            elif _equal(old, new):
                continue
            raise ValueError(
                f"{name} differs from what the guide was trained on. To cover other values, pass "
                "amortize a function that draws the model's arguments"
            )

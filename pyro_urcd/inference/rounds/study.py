"""One data set, and the simulator that is to explain it."""

import dataclasses
from collections.abc import Mapping

from torch import Tensor, nn

from ...data.scaling import Standardize
from ...execution.vmap import Values
from ...model import BoundModel
from ...model.call import Call, Model
from ..amortized.datasets import DataLayout
from ..amortized.encoders import Data
from ..amortized.layouts import Encoding, choose_layout, settle
from ..amortized.queries import read_query
from ..amortized.unusual import UsualData
from ..simulators.prior import Prior
from ..simulators.problem import choose_targets, joint_for, parameters_in, refuse_unsupported
from ..simulators.running import Simulator

_LEAST_RUNS = 100


class Study:
    """The model, its prior and the observed data. Setting it up runs the model a few times.

    Attributes:
        layouts: The ways in which the data may be read; the first is for a learned likelihood.
        is_declared: Whether the model or the user says that the data are a set.
    """

    def __init__(
        self,
        model: Model,
        call: Call,
        roles: Mapping[str, str],
        sites: list[str],
        encoder: Encoding,
        vectorize: bool,
        total: int,
    ) -> None:
        if total < _LEAST_RUNS:
            raise ValueError(f"num_simulations must be at least {_LEAST_RUNS}, got {total}")
        bound = dataclasses.replace(BoundModel.inspect(model, call, roles), vectorize=vectorize)
        structure, latents = bound.structure, parameters_in(bound.structure)
        chosen, self.derived = choose_targets(bound, sites)
        # A deterministic site that cannot be computed cheaply is left to `amortize`.
        if outputs := [name for name in chosen if name not in latents]:
            raise ValueError(
                f"sites names {outputs}, which only the simulator gives; amortize can learn those"
            )
        learned = [name for name in latents if name in {*chosen, *structure.ancestors(chosen)}]
        refuse_unsupported(bound, learned)
        self.simulator = Simulator(bound, learned, allows_others=bool(sites))
        runner = self.simulator.runner
        bound = bound.with_obstacle(runner.obstacle)
        self.model = dataclasses.replace(bound, allowance=None if runner.is_cheap else total)
        self.joint = joint_for(self.model, learned, {})
        self.prior, self.encoder = Prior(self.joint), encoder
        if self.prior.obstacle or not self.prior.is_scored:
            raise ValueError(self.prior.obstacle or f"the prior of {learned} has no density")
        layout = choose_layout(self.model, learned, [], encoder, None)
        self.layouts = [layout._replace(min_rows=layout.max_rows)]
        self.is_declared = layout.kind == "set"
        given = [call.originals.get(name, value) for name, value in call.values.items()]
        args, kwargs = given[: call.num_positional], list(zip(call.values, given, strict=True))
        self.query = read_query(
            self.model, layout._replace(missing=0.0), args, dict(kwargs[len(args) :]), None
        )

    @property
    def has_shared_noise(self) -> bool:
        """Whether a latent that is not inferred ties the rows together."""
        structure = self.model.structure
        others = structure.ancestors(self.query.data) & set(structure.names("latent"))
        return any(not structure.sites[n].plates for n in others - self.joint.space.sites.keys())

    def settle(self, values: Values) -> None:
        """Choose the layouts, in the light of the first runs."""
        targets = list(self.joint.space.sites)
        layouts = settle(self.model, self.layouts[0], self.encoder, values, targets)
        self.layouts = []
        for layout in layouts:
            has_gaps = bool(self.observed(layout).rows.isnan().any())
            missing = 0.0 if has_gaps else None
            self.layouts.append(layout._replace(min_rows=layout.max_rows, missing=missing))

    def observed(self, layout: DataLayout) -> Data:
        data = {name: value[None] for name, value in self.query.data.items()}
        return layout.data(self.model.call, data)

    def simulated(self, layout: DataLayout, values: Values) -> tuple[Data, Tensor]:
        """Runs with the observed data's gaps, and which of them are valid elsewhere."""
        observed, data = self.observed(layout), layout.data(self.model.call, values)
        data = data._replace(present=data.present & observed.present)
        known = data._replace(rows=data.rows.where(observed.known, 0))
        is_valid = layout._replace(missing=None).is_valid(known)
        rows = data.rows.where(observed.known, observed.rows.to(data.rows))
        return data._replace(rows=rows), is_valid

    def is_unusual(self, data: Data) -> bool:
        """Whether the observed data are unlike these runs."""
        layout = self.layouts[0]._replace(is_own=False)
        encoder, observed = layout.encoder(data, None).to(data.rows.device), self.observed(layout)
        encoder.calibrate(data)
        known, own = encoder.statistics(data), encoder.statistics(observed).to(data.rows)
        scale, usual = Standardize(known.shape[1]), UsualData(layout)
        scale.calibrate(known)
        usual.remember(scale(known), data)
        return bool(usual(scale(own), observed) | scale.has_moved(own).any())

    @property
    def module(self) -> nn.Module | None:
        return self.encoder if isinstance(self.encoder, nn.Module) else None

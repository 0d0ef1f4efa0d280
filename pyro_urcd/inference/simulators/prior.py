"""The prior of a model's parameters, drawn and scored without running its simulator."""

import torch
from torch import Tensor

from ...execution.runner import Runner
from ...execution.vmap import Values
from ...model import BoundModel, LogJoint
from ...model.call import are_equal
from ...model.dataflow import tensors_in
from ...model.handler import base_of


class Prior:
    """A law of the joint's vectors.

    Attributes:
        obstacle: Why it cannot be drawn from, or None.
        is_scored: Whether it has a density, for which the vector must hold all that it depends on.
    """

    def __init__(self, joint: LogJoint) -> None:
        self.joint, self.model, self.names = joint, joint.model, list(joint.space.sites)
        structure, self.obstacle = self.model.structure, None
        sites, random = joint.space.sites.values(), set(structure.names("latent", "observed"))
        parents = structure.ancestors(self.names) & random
        are_latent = all(site.role == "latent" for site in sites)
        self.runner: Runner | None = None
        if parents or not are_latent:
            with self.model.running():
                runner = Runner(self._run, {}, [self.model.function], "nan", self.model.vectorize)
            if runner.is_cheap:
                self.runner = runner
            elif are_latent and _laws_are_fixed(self.model, self.names, parents):
                parents = set()
            else:
                self.obstacle = (
                    f"the prior of {self.names} must run under torch.vmap, before the simulator "
                    "does; sample all parameters first, from torch operations"
                )
        self.is_scored = all(site.has_density for site in sites) and parents <= set(self.names)

    def _run(self, given: Values) -> Values:
        """Draws; or, for given values, each site's log-density."""
        names = self.names
        run = self.model.run(given, recorded=names, scored=list(given), last=names[-1])
        return {n: term.weighted().sum() for n, term in run.terms.items()} if given else run.values

    def draw(self, count: int) -> Values:
        with self.model.running():
            if self.runner is not None:
                return self.runner(self._run, {}, count)
            return {name: self.model.laws[name].sample((count,)) for name in self.names}

    def score(self, values: Values) -> Tensor:
        """The log-density of stacked sites."""
        laws = self.model.laws
        with self.model.running():
            if self.runner is not None:
                terms = self.runner(self._run, values)
            else:
                terms = {name: laws[name].log_prob(value) for name, value in values.items()}
        sums = [term.reshape(len(term), -1).sum(1).double() for term in terms.values()]
        return torch.stack(sums).sum(0).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def natural(self, points: Tensor) -> Tensor:
        """The points with uniform latents on their own scale, which a simulator's is nearer to."""
        space = self.joint.space
        parts = space.split(points)
        for name, law in ((name, self.model.laws[name]) for name in parts if space.is_static):
            if isinstance(base_of(law), torch.distributions.Uniform):
                parts[name] = space.codings[name].decode(parts[name])[0]
        return space.join(parts)

    def sample(self, count: int) -> Tensor:
        return self.joint.encode(self.draw(count)).double()

    def log_prob(self, points: Tensor) -> Tensor:
        values, log_jacobian = self.joint.decode(points)
        return self.score(values) + log_jacobian


def _laws_are_fixed(model: BoundModel, names: list[str], parents: set[str]) -> bool:
    """A site after a NumPy simulator only seems to depend on all that went into that."""
    if any(model.laws[name].support.is_discrete for name in parents):
        return False
    with model.running():
        laws = model.run({}, recorded=(), last=names[-1]).laws
    return all(
        are_equal(list(tensors_in(laws[name])), list(tensors_in(model.laws[name])))
        for name in names
    )

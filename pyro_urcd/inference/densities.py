"""A density for posterior draws: a Gaussian mixture on their unconstrained coordinates."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import pyro
import torch
from torch import Tensor

from ..data.arrays import as_numbers
from ..execution.isolation import unchecked
from ..execution.vmap import Values
from ..model import BoundModel, LatentSpace, LogJoint
from ..model.codings import CIRCLE
from ..sampling.em import fit_draws
from ..sampling.gaussians import Mixture
from ..seeding import seeded
from .auto_mixture import AutoMixture


class FittedMixture:
    """The mixture for the continuous latents among `samples`. It is fitted when first needed."""

    def __init__(self, model: BoundModel, samples: Values, modes: Tensor | None) -> None:
        latents = [name for name in model.structure.names("latent") if name in samples]
        names = [name for name in latents if not model.laws[name].support.is_discrete]
        if not names:
            raise ValueError("the posterior has no continuous latent, so it has no density")
        self.joint = LogJoint(model, LatentSpace(model, names)).in_float64()
        self.samples, self.modes = {name: samples[name].double() for name in names}, modes

    @cached_property
    def mixture(self) -> Mixture:
        if (count := len(next(iter(self.samples.values())))) < 100:
            raise ValueError(f"a density needs num_samples of at least 100, got {count}")
        with seeded(0), torch.no_grad():
            points = self.joint.encode(self.samples)
            usable = points.isfinite().all(1)  # a draw may have been rounded onto a bound
            return fit_draws(points[usable], None if self.modes is None else self.modes[usable])

    def log_prob(self, latents: Values) -> Tensor:
        mixture = self.mixture
        return density_of(self.joint, lambda z: mixture.log_joint(z).logsumexp(1), latents)

    def as_guide(self) -> AutoMixture:
        model, own = self.joint.model, self.joint.space.sites
        hidden = set(model.structure.names("latent", "observed")) - own.keys()
        blocked = pyro.poutine.block(model.function, hide_fn=lambda msg: msg["name"] in hidden)
        guide = AutoMixture(blocked, len(self.mixture.parts))
        guide.fitted = self.mixture
        guide.take_own_name()
        with seeded(0), unchecked(model.function):
            model.call(guide)
        return guide


def density_of(joint: LogJoint, log_density: Callable[[Tensor], Tensor], latents: Values) -> Tensor:
    """A density of the joint's vectors, as one of stacked latents in their supports."""
    with seeded(0):
        vectors = joint.encode(latents)
    decoded, log_jacobian = joint.decode(vectors)
    result = log_density(vectors) - log_jacobian
    for name, site in joint.space.sites.items():
        # A value outside its support comes back as another. Angles do too, and are no error.
        is_same = torch.isclose(decoded[name].double(), latents[name], rtol=1e-4, atol=1e-4)
        is_inside = is_same.reshape(len(result), -1).all(1) | (site.support == CIRCLE)
        result = result.where(is_inside, -torch.inf)
    return result


def read_values(space: LatentSpace, values: Mapping[str, Any]) -> tuple[Values, torch.Size]:
    """The space's latents with one leading dimension, and the batch shape that they had."""
    if not isinstance(values, Mapping):
        raise TypeError(f"values must be a dict with the sites {list(space.sites)}")
    if missing := [name for name in space.sites if name not in values]:
        raise ValueError(f"values lacks the latents {missing}")
    tensors, batches = {}, {}
    for name, site in space.sites.items():
        given, device = values[name], space.example[name].device
        tensor = given if isinstance(given, Tensor) else as_numbers(f"values[{name!r}]", given)
        rank = tensor.dim() - len(site.shape)
        if rank < 0 or tensor.shape[rank:] != site.shape:
            raise ValueError(
                f"values[{name!r}] has shape {tuple(tensor.shape)}, which must end in {site.shape}"
            )
        tensors[name], batches[name] = tensor.to(device, torch.float64), tensor.shape[:rank]
    if len(shapes := set(batches.values()) - {()}) > 1:
        raise ValueError(f"values must have one batch shape, got {sorted(map(tuple, shapes))}")
    batch = shapes.pop() if shapes else torch.Size()
    return {
        name: tensors[name].expand(batch + site.shape).reshape(-1, *site.shape)
        for name, site in space.sites.items()
    }, batch

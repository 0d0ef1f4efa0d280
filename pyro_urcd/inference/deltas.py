"""How a guide that draws one vector states the model's own sites."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack

import pyro
import pyro.distributions as dist
from torch import Tensor
from torch.distributions import register_kl

from ..model.structure import Site


class _Stated(dist.Delta):
    """A `Delta` without Pyro's closed-form KL divergence, which would drop its `log_density`."""


@register_kl(_Stated, dist.Distribution)
def _no_closed_form(p: _Stated, q: dist.Distribution) -> Tensor:
    raise NotImplementedError  # TraceMeanField_ELBO then uses the two log-densities


def declare(
    name: str,
    site: Site,
    value: Tensor,
    log_density: Tensor,
    plates: Mapping[str, AbstractContextManager[object]],
) -> Tensor:
    """Sample a site from a `Delta` at this value, within its plates."""
    with ExitStack() as stack:
        for plate in site.plates:
            stack.enter_context(plates[plate])
        return pyro.sample(name, _Stated(value, log_density, site.event_dim, validate_args=False))

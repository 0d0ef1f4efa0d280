"""How a guide that draws one vector states the model's own sites."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack

import pyro
import pyro.distributions as dist
from torch import Tensor

from ..model.structure import Site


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
        return pyro.sample(
            name, dist.Delta(value, log_density, site.event_dim, validate_args=False)
        )

"""`AutoMixture`: an autoguide that is a mixture of Gaussians."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.infer.autoguide import AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor, nn

from ..distributions import GaussianMixture, SoftmaxMixture
from ..seeding import seeded
from ..simulation.call import Call, parameter_names
from ..simulation.runner import Values
from ..simulation.sites import Inspector, blocked, is_improper, origin_of
from .by_component import Scored, score_components, weight_gain
from .density import Scoring
from .encoded import EncodedSite
from .modes import Gaussians
from .packing import Packing
from .parameters import EncodedMixture, GlobalMixture
from .target import Target, unblocked

_MAX_FULL, _DEFAULT_RANK = 100, 10
_SCORE_EVERY = 4  # steps between evaluations of each global component's ELBO


def _median_or_origin(site: Any) -> Tensor:
    return origin_of(site["fn"]) if is_improper(site["fn"]) else init_to_median(site)


class AutoMixture(AutoGuide):
    """A mixture of Gaussians over all continuous latents, in unconstrained space.

    On its first call it searches the posterior for modes, and starts its components on them.
    While it trains, it scores every component on the model, which gives the weights their
    gradient under any ELBO, however far apart the modes are.

    Args:
        model: A Pyro model with a fixed set of sites.
        num_components: The number of Gaussians, and so the most modes that it can hold.
        rank: 0 for diagonal covariances, r for diagonal plus rank r, and the number of latent
            coordinates or more for full ones. By default full up to 100 coordinates, else 10.
        encoders: For latents with one value for each row of a plate: a module that maps those
            rows to features `(rows, k)`. It receives, in order, each tensor argument of the
            model that has one entry for each row, cut to the current subsample.
        init_loc_fn: Gives one of the points from which the search starts.
        create_plates: As for Pyro's autoguides; needed if the model passes `subsample=`.
    """

    mixture: Any
    prototype_trace: Any
    _searches = True  # a guide that is being loaded needs no starting point

    def __init__(
        self,
        model: Callable[..., Any],
        num_components: int = 8,
        *,
        rank: int | None = None,
        encoders: Mapping[str, nn.Module] | None = None,
        init_loc_fn: Callable[..., Any] = _median_or_origin,
        create_plates: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(num_components, int) or num_components < 1:
            raise ValueError(f"num_components must be a positive integer, got {num_components!r}")
        if rank is not None and (not isinstance(rank, int) or rank < 0):
            raise ValueError(f"rank must be a non-negative integer or None, got {rank!r}")
        super().__init__(InitMessenger(init_loc_fn)(model), create_plates=create_plates)
        self.num_components, self.rank = num_components, rank
        self._given: Any = (model, dict(encoders or {}))  # in a tuple, so not as submodules
        self._target: Target | None = None
        self._steps, self._elbos = 0, torch.zeros(())

    def __getstate__(self) -> dict[str, Any]:
        """As with Pyro's autoguides, a pickle leaves the model behind."""
        state: dict[str, Any] = {
            "_model": None,
            "master": None,
            "_given": (None, {}),
            "_target": None,
        }
        return self.__dict__ | state

    @property
    def whole_model(self) -> Callable[..., Any]:
        """The model, with any sites that were blocked from this guide."""
        return unblocked(self._given[0])

    def bind(self, args: Any, kwargs: Any) -> Call:
        return Call(dict(zip(self._names, args, strict=False)) | kwargs, len(args))

    def _setup_prototype(self, *args: Any, **kwargs: Any) -> None:
        model, encoders = self._given
        super()._setup_prototype(*args, **kwargs)
        self._names = parameter_names(model, 64)
        call, sites = self.bind(args, kwargs), dict(self.prototype_trace.iter_stochastic_nodes())
        sites = {name: site for name, site in sites.items() if not site["infer"].get("enumerate")}
        if unknown := [name for name in encoders if name not in sites]:
            raise ValueError(f"encoders names {unknown}, but the model's latents are {list(sites)}")
        if not sites:
            raise ValueError("model has no continuous latent site for AutoMixture to learn")
        self._refuse_moving_supports(call, sites)
        self._encoded = {name: EncodedSite(name, sites.pop(name), call) for name in encoders}
        for name, site in sites.items():
            if any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"]):
                raise ValueError(
                    f"{name!r} is in a subsampled plate; give it an encoder, or another guide in "
                    "an AutoGuideList"
                )
        self.encoders = nn.ModuleList(
            EncodedMixture(
                encoders[name],
                [rows[:2] for rows in site.rows(call)],
                site.prior,
                self.num_components,
                self.rank == 0,
            )
            for name, site in self._encoded.items()
        )
        owner = self if self.master is None else self.master()
        if self._encoded and owner.create_plates is None:
            owner.create_plates = self._row_plates
        self._packing = Packing(sites)
        self._start(call, sites)

    def _refuse_moving_supports(self, call: Call, sites: Mapping[str, Any]) -> None:
        with blocked(), torch.no_grad():
            known = {name: site["value"] for name, site in sites.items()}
            found = Inspector(known, keep_data=True).run(self.whole_model, call).sites
        if moving := [name for name in sites if any(source.site for source in found[name].bounds)]:
            raise ValueError(
                f"the supports of {moving} depend on other latents, which an autoguide cannot "
                "follow; sample a share of the range, and scale it"
            )

    def _row_plates(self, *args: Any, **kwargs: Any) -> list[Any]:
        sites = {site.frame.name: site for site in self._encoded.values()}
        return [site.plate(self.bind(args, kwargs)) for site in sites.values()]

    def _start(self, call: Call, sites: Mapping[str, Any]) -> None:
        """Set up the model's density, and start the global components on its modes."""
        packing, count, self.mixture = self._packing, self.num_components, None
        rank = (
            self.rank
            if self.rank is not None
            else packing.size
            if packing.size <= _MAX_FULL
            else _DEFAULT_RANK
        )
        known = {name: site["value"].detach() for name, site in sites.items()}
        self._initial = known
        fixed = self._other_latents(call)
        target = Target(self._given[0], call, fixed | known)
        self._target = target if target.is_known else None
        if not sites:
            return
        initial, full = (
            packing.pack({name: value[None] for name, value in known.items()}),
            rank >= packing.size,
        )
        start = (
            target.find_modes(call, packing, initial, fixed, count, full)
            if target.is_known and self._searches
            else None
        )
        is_settled = start is not None and not fixed and not target.has_parameters
        if start is None:
            loc = initial + torch.randn(count, packing.size).to(initial)
            scale = torch.full_like(loc, 0.1)
            start = Gaussians(loc.new_zeros(count), loc, scale.diag_embed() if full else scale)
        elif not is_settled:  # the masses will change, so no component is written off yet
            start = start._replace(log_mass=start.log_mass.clamp(min=-3))
        del self.mixture
        layout = [(name, tuple(shape)) for name, shape in packing.shapes.items()], count, rank
        self.mixture = GlobalMixture(
            start, rank, is_settled, f"{zlib.crc32(repr(layout).encode()):08x}"
        )

    def _other_latents(self, call: Call) -> Values:
        """One draw of the whole guide and its subsamples, if this mixture is not all of it."""
        if self.master is None and not self._encoded:
            return {}
        owner = self if self.master is None else self.master()
        plates = getattr(owner, "plates", {})
        indices = {name: plate.indices for name, plate in plates.items()}
        with (
            poutine.block(),
            torch.no_grad(),
            poutine.trace() as tracer,
            Scoring(indices, score=False),
        ):
            call(owner)
        owner.plates = plates
        return {n: s["value"] for n, s in tracer.trace.nodes.items() if s["type"] == "sample"}

    def get_posterior(self) -> SoftmaxMixture:
        """The mixture over the unconstrained global latents, laid end to end."""
        return self._global()[0]

    def _global(self) -> tuple[SoftmaxMixture, SoftmaxMixture]:
        if getattr(self, "mixture", None) is None:
            raise ValueError("the guide has no global mixture; has it been called yet?")
        return self.mixture()

    def forward(self, *args: Any, **kwargs: Any) -> Values:
        """Draw every latent, as Pyro's autoguides do."""
        if self.prototype_trace is None:
            try:
                self._setup_prototype(*args, **kwargs)
            except BaseException:
                self.prototype_trace = None  # so that the next call starts again
                raise
        if torch.jit.is_tracing():
            raise NotImplementedError(
                "AutoMixture evaluates the model at each step, which a Jit ELBO cannot trace"
            )
        if self.master is None:
            self._create_plates(*args, **kwargs)
        call, plates = (
            self.bind(args, kwargs),
            (self if self.master is None else self.master()).plates,
        )
        result: Values = {}
        if self._packing.size and self.mixture is None:  # the search is asking for the others
            result |= self._initial
        elif self._packing.size:
            law = self._global_site(call)
            vectors = pyro.sample(f"_{self._pyro_name}_latent", law, infer={"is_auxiliary": True})
            result |= self._declare(*self._packing.unpack(vectors, overlap=True), plates)
        for (name, site), encoder in zip(self._encoded.items(), self.encoders, strict=True):
            plate = plates[site.frame.name]
            rows = site.rows(call, plate.indices)
            law = self._local_site(call, site, *encoder(rows, site.batch_shape(len(rows[0]))))
            with plate:
                vectors = pyro.sample(f"_{name}_unconstrained", law, infer={"is_auxiliary": True})
            result |= self._declare(*site.packing.unpack(vectors), plates)
        self._steps += torch.is_grad_enabled()
        return result

    def _declare(self, values: Values, log_jacobians: Values, plates: Mapping[str, Any]) -> Values:
        """State the model's sites as functions of the auxiliary ones."""
        for name, value in values.items():
            site = self.prototype_trace.nodes[name]
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    stack.enter_context(plates[frame.name])
                values[name] = pyro.sample(
                    name,
                    dist.Delta(
                        value, -log_jacobians[name], site["fn"].event_dim, validate_args=False
                    ),
                )
        return values

    def _global_site(self, call: Call) -> Any:
        mixture, frozen = self._global()
        if not torch.is_grad_enabled():
            return frozen
        if self._target is None:
            return _pathwise(mixture)
        is_settled, practice = self.mixture.relative, 0.0
        if self._steps % _SCORE_EVERY == 0 and self.num_components > 1:
            log_density = self._log_density(call, self._packing)
            self._elbos, practice = score_components(mixture, frozen, log_density, not is_settled)
        # A component without weight is seldom drawn, so none is written off before it can learn.
        max_gap = 1e4 if is_settled else self._steps / 100
        return Scored(
            mixture, frozen, weight_gain(mixture, self._elbos, max_gap) + _SCORE_EVERY * practice
        )

    def _local_site(
        self, call: Call, site: EncodedSite, mixture: SoftmaxMixture, frozen: SoftmaxMixture
    ) -> Any:
        can_score = self._target is not None and self._target.plate_nesting is None
        if not torch.is_grad_enabled() or not can_score or self.num_components == 1:
            return mixture
        log_density = self._log_density(call, site.packing, site.frame.name)
        elbos, practice = score_components(mixture, frozen, log_density, True)
        return Scored(mixture, frozen, weight_gain(mixture, elbos, self._steps / 100) + practice)

    def _log_density(
        self, call: Call, packing: Packing, plate: str | None = None
    ) -> Callable[[Tensor], Tensor]:
        assert self._target is not None
        return functools.partial(
            self._target.log_density, call, packing, fixed=self._other_latents(call), plate=plate
        )

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> Values:
        """Each latent at the median of its unconstrained coordinates. Encoders need arguments."""
        result: Values = {}
        for packing, law in self._laws(args, kwargs):
            result |= packing.unpack(_coordinates(law).icdf(torch.tensor(0.5)))[0]
        return result

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """Each coordinate's quantiles: exact, or from 10,000 draws on supports like the simplex."""
        result: Values = {}
        for packing, law in self._laws(args, kwargs):
            levels = torch.as_tensor(quantiles).to(law.logits)
            shaped = levels.reshape(-1, *(1 for _ in law.shape()))
            lower, upper = (
                packing.unpack(_coordinates(law).icdf(q))[0] for q in (shaped, 1 - shaped)
            )
            for name, transform in packing.transforms.items():
                try:
                    result[name] = torch.where(
                        torch.as_tensor(transform.sign > 0), lower[name], upper[name]
                    )
                except NotImplementedError:  # it mixes coordinates
                    with seeded(0):
                        result[name] = packing.unpack(law.sample((10_000,)))[0][name].quantile(
                            levels, 0
                        )
        return result

    def _laws(self, args: Any, kwargs: Any) -> list[tuple[Packing, SoftmaxMixture]]:
        if self.prototype_trace is None:
            raise ValueError("the guide has not been trained or called yet")
        laws = [(self._packing, self.get_posterior())] if self._packing.size else []
        for site, encoder in zip(self._encoded.values(), self.encoders, strict=True):
            rows = site.rows(self.bind(args, kwargs))
            laws.append((site.packing, encoder(rows, site.batch_shape(len(rows[0])))[0]))
        return laws


def _coordinates(law: SoftmaxMixture) -> GaussianMixture:
    """The marginals of all coordinates, as a batch of scalar mixtures."""
    components = law.components
    return GaussianMixture(
        law.logits.unsqueeze(-2), components.mean.mT, components.stddev.mT, validate_args=False
    )


def _pathwise(mixture: Any) -> GaussianMixture:
    """The mixture with `rsample`, whose gradient needs no knowledge of the model."""
    if isinstance(mixture, GaussianMixture):
        return mixture
    return GaussianMixture(
        mixture.logits, mixture.components.loc, scale_tril=mixture.components.scale_tril
    )

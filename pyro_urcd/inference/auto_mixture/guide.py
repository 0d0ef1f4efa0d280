"""`AutoMixture`: an autoguide that is a mixture of Gaussians."""

import functools
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.block_messenger import BlockMessenger
from torch import Tensor, nn

from ... import internals
from ...distributions import GaussianMixture, SoftmaxMixture
from ...execution.vmap import Values
from ...model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ...model.call import Call, Model, parameter_names
from ...model.handler import Handler, is_improper
from ...model.tracing import origin_of
from ...sampling.modes import Gaussians
from ...seeding import seeded
from ..deltas import declare
from .by_component import Scored, score_components, weight_gain
from .local_latents import EncodedSite
from .parameters import EncodedMixture, GlobalMixture
from .start import refuse_unsupported, search
from .summaries import NUM_DRAWS, drawn_quantiles, medians, quantiles_of

_MAX_FULL, _DEFAULT_RANK = 100, 10
_SCORE_EVERY = 4  # steps between evaluations of each global component's ELBO


def _median_or_origin(site: internals.Message) -> Tensor:
    return origin_of(site["fn"]) if is_improper(site["fn"]) else init_to_median(site)


class Recorded(NamedTuple):
    """What a file says of a guide's model, and the arguments of each encoder if it has them."""

    structure: ModelStructure
    encoder_arguments: Mapping[str, list[str]]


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
    recorded: Recorded | None = None  # a guide that is being loaded finds nothing out again

    def __init__(
        self,
        model: Model,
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
        self.bound: BoundModel | None = None
        self._joints: dict[LatentSpace, LogJoint] = {}
        self.num_steps, self._elbos = 0, torch.zeros(())

    def __getstate__(self) -> dict[str, Any]:
        """As with Pyro's autoguides, a pickle leaves the model behind."""
        cleared = dict.fromkeys(["_model", "master", "bound"])
        return self.__dict__ | cleared | {"_given": (None, {}), "_joints": {}}

    @property
    def structure(self) -> ModelStructure:
        """What `describe` says of the model, at the arguments of the first call."""
        if self.bound is None:
            raise ValueError("the guide has not been trained or called yet")
        return self.bound.structure

    def bind(self, args: Any, kwargs: Any) -> Call:
        return Call(dict(zip(self._names, args, strict=False)) | kwargs, len(args))

    @property
    def _owner(self) -> Any:
        return self if self.master is None else self.master()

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
        # Sites that are blocked from this guide still bear on the posterior.
        model = internals.unwrapped(model, BlockMessenger)
        known = {name: site["value"].detach() for name, site in sites.items()}
        if self.recorded is None:
            bound = BoundModel.inspect(model, call, known=known, subsampled=True)
        else:
            bound = BoundModel.restore(model, call, self.recorded.structure, known)
        arguments = self.recorded.encoder_arguments if self.recorded else {}
        self.encoded = {n: EncodedSite(bound, sites[n], arguments.get(n)) for n in encoders}
        self._space = LatentSpace(bound, [name for name in sites if name not in encoders])
        refuse_unsupported(bound.structure, sites, encoders)
        self.encoders = nn.ModuleList()
        for name, site in self.encoded.items():
            rows = [tensor[:2] for tensor in site.rows(call)]
            is_diagonal = self.rank == 0
            own = EncodedMixture(encoders[name], rows, site.prior, self.num_components, is_diagonal)
            self.encoders.append(own)
        if self.encoded and self._owner.create_plates is None:
            self._owner.create_plates = self.row_plates
        self._initial = {name: known[name] for name in self._space.sites}
        self.bound = bound
        self._start(bound, known)

    def row_plates(self, *args: Any, **kwargs: Any) -> list[Any]:
        sites = {site.frame.name: site for site in self.encoded.values()}
        return [site.plate(self.bind(args, kwargs)) for site in sites.values()]

    def _start(self, model: BoundModel, known: Values) -> None:
        """Set up the model's density, and start the global components on its modes."""
        space, count, self.mixture = self._space, self.num_components, None
        others = self._other_latents(model.call)
        summed = [name for name in model.structure.names("latent") if name not in others | known]
        if all(model.structure.sites[name].is_enumerable for name in summed):
            spaces = [space, *(site.space for site in self.encoded.values())]
            self._joints = {own: LogJoint(model, own, summed) for own in spaces}
        if not space.size:
            return
        rank = space.size if space.size <= _MAX_FULL else _DEFAULT_RANK
        rank = rank if self.rank is None else self.rank
        initial, full = space.encode({n: v[None] for n, v in known.items()}), rank >= space.size
        start = None
        if self._joints and self.recorded is None:
            joint = self._joints[space].at(model.call, others, subsampled=bool(others))
            start = search(joint, initial, count, full)
            self.bound = model.with_obstacle(joint.runner.obstacle)
        is_settled = start is not None and not others and not model.structure.parameters
        if start is None:
            loc = initial + torch.randn(count, space.size).to(initial)
            scale = torch.full_like(loc, 0.1)
            start = Gaussians(loc.new_zeros(count), loc, scale.diag_embed() if full else scale)
        elif not is_settled:  # the masses will change, so no component is written off yet
            start = start._replace(log_mass=start.log_mass.clamp(min=-3))
        del self.mixture
        layout = [(name, tuple(shape)) for name, shape in space.shapes.items()], count, rank
        tag = f"{zlib.crc32(repr(layout).encode()):08x}"
        self.mixture = GlobalMixture(start, rank, is_settled, tag)

    def _other_latents(self, call: Call) -> Values:
        """One draw of the whole guide and its subsamples, if this mixture is not all of it."""
        if self.master is None and not self.encoded:
            return {}
        plates = getattr(self._owner, "plates", {})
        indices = {name: plate.indices for name, plate in plates.items()}
        with internals.no_handlers(), torch.no_grad():
            values = Handler(indices).run(self._owner, call).values
        indices = {name: plate.indices for name, plate in self._owner.plates.items()}
        self._owner.plates = plates
        return values | indices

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
        call, plates = self.bind(args, kwargs), self._owner.plates
        result: Values = {}
        if self._space.size and self.mixture is None:  # the search is asking for the others
            result |= self._initial
        elif self._space.size:
            law = self._global_site(call)
            vectors = pyro.sample(f"_{self._pyro_name}_latent", law, infer={"is_auxiliary": True})
            result |= _declare(self._space, vectors, plates, overlap=True)
        for (name, site), encoder in zip(self.encoded.items(), self.encoders, strict=True):
            plate = plates[site.frame.name]
            rows = site.rows(call, plate.indices)
            law = self._local_site(call, site, *encoder(rows, site.batch_shape(len(rows[0]))))
            with plate:
                vectors = pyro.sample(f"_{name}_unconstrained", law, infer={"is_auxiliary": True})
            result |= _declare(site.space, vectors, plates, overlap=False)
        self.num_steps += torch.is_grad_enabled()
        return result

    def _global_site(self, call: Call) -> Any:
        mixture, frozen = self._global()
        if not torch.is_grad_enabled():
            return frozen
        if not self._joints:
            return _pathwise(mixture)
        is_settled, surrogate = self.mixture.relative, 0.0
        if self.num_steps % _SCORE_EVERY == 0 and self.num_components > 1:
            log_density = self._joint(call, self._space)
            self._elbos, surrogate = score_components(mixture, frozen, log_density, not is_settled)
        # A component without weight is seldom drawn, so none is written off before it can learn.
        max_gap = 1e4 if is_settled else self.num_steps / 100
        return Scored(
            mixture, frozen, weight_gain(mixture, self._elbos, max_gap) + _SCORE_EVERY * surrogate
        )

    def _local_site(
        self, call: Call, site: EncodedSite, mixture: SoftmaxMixture, frozen: SoftmaxMixture
    ) -> Any:
        can_score = self._joints and not self._joints[site.space].summed
        if not torch.is_grad_enabled() or not can_score or self.num_components == 1:
            return mixture
        log_density = functools.partial(self._joint(call, site.space), plate=site.frame.name)
        elbos, surrogate = score_components(mixture, frozen, log_density, True)
        return Scored(
            mixture, frozen, weight_gain(mixture, elbos, self.num_steps / 100) + surrogate
        )

    def _joint(self, call: Call, space: LatentSpace) -> LogJoint:
        return self._joints[space].at(call, self._other_latents(call), subsampled=True)

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> Values:
        """Each latent at the median of its unconstrained coordinates. Encoders need arguments."""
        laws = self._laws(args, kwargs)
        found = {name: own for part in laws for name, own in medians(*part).items()}
        derived = self._reparameterized([0.5], laws, args, kwargs)
        return found | {name: value[0] for name, value in derived.items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """Each coordinate's quantiles: exact, or from 10,000 draws on supports like the simplex.

        Those of an angle are counted around the circle, from the point opposite its mean.
        """
        laws = self._laws(args, kwargs)
        found = {name: own for part in laws for name, own in quantiles_of(*part, quantiles).items()}
        return found | self._reparameterized(quantiles, laws, args, kwargs)

    def _laws(self, args: Any, kwargs: Any) -> list[tuple[LatentSpace, SoftmaxMixture]]:
        if self.prototype_trace is None:
            raise ValueError("the guide has not been trained or called yet")
        laws = [(self._space, self.get_posterior())] if self._space.size else []
        for site, encoder in zip(self.encoded.values(), self.encoders, strict=True):
            rows = site.rows(self.bind(args, kwargs))
            laws.append((site.space, encoder(rows, site.batch_shape(len(rows[0])))[0]))
        return laws

    def _reparameterized(
        self, levels: Sequence[float], laws: Any, args: Any, kwargs: Any
    ) -> Values:
        """The quantiles of the sites that the model computes from this guide's auxiliary ones."""
        if self.bound is None:
            return {}
        structure, own = self.structure, {name for space, _ in laws for name in space.sites}
        random = set(structure.names("latent"))
        names = [n for n in structure.reparameterized() if structure.ancestors([n]) & random <= own]
        call = self.bind(args, kwargs) if args or kwargs else self.bound.call
        latents: Values = {}
        with seeded(0):
            for space, law in laws if names else ():
                latents |= space.decode(law.sample((NUM_DRAWS,)))[0]
            draws = (
                LogJoint(self.bound, LatentSpace(self.bound, []))
                .at(call, {})
                .derive(latents, names)
            )
        return {name: drawn_quantiles(value, levels, False) for name, value in draws.items()}


def _declare(
    space: LatentSpace, vectors: Tensor, plates: Mapping[str, Any], overlap: bool
) -> Values:
    values, log_jacobians = space.decode(vectors, overlap)
    return {n: declare(n, space.sites[n], v, -log_jacobians[n], plates) for n, v in values.items()}


def _pathwise(mixture: Any) -> GaussianMixture:
    """The mixture with `rsample`, whose gradient needs no knowledge of the model."""
    if isinstance(mixture, GaussianMixture):
        return mixture
    return GaussianMixture(
        mixture.logits, mixture.components.loc, scale_tril=mixture.components.scale_tril
    )

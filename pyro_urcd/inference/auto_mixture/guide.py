"""`AutoMixture`: an autoguide that is a mixture of Gaussians."""

import copy
import functools
import uuid
import weakref
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoContinuous, AutoGuide
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.block_messenger import BlockMessenger
from torch import Tensor, nn

from ... import internals
from ...distributions import GaussianMixture, SoftmaxMixture
from ...execution.vmap import Values
from ...model import BoundModel, LatentSpace, LogJoint, ModelStructure
from ...model.call import Call, Model, parameter_names
from ...model.handler import Handler, is_improper
from ...model.tracing import Tracer, origin_of
from ...sampling.gaussians import LOW_RANK, MAX_FULL, Mixture
from ...seeding import seeded
from ..deltas import declare
from . import stores
from .by_component import Scored, score_components, weight_gain
from .drift import ArgumentDigest
from .local_latents import EncodedSite
from .parameters import EncodedMixture, GlobalMixture
from .rosenblatt import Rosenblatt
from .start import refuse_unsupported, scattered, search, spread_over
from .summaries import NUM_DRAWS, drawn_quantiles, medians, quantiles_of

_SCORE_EVERY = 4  # steps between evaluations of each global component's ELBO


def _median_or_origin(site: internals.Message) -> Tensor:
    return origin_of(site["fn"]) if is_improper(site["fn"]) else init_to_median(site)


class Recorded(NamedTuple):
    """What a file says of a guide's model, and the arguments of each encoder if it has them."""

    structure: ModelStructure
    encoder_arguments: Mapping[str, list[str]]


class AutoMixture(AutoContinuous):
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
    fitted: Mixture | None = None  # a start that needs no search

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
        AutoGuide.__init__(self, InitMessenger(init_loc_fn)(model), create_plates=create_plates)
        self.num_components, self.rank = num_components, rank
        self._given: Any = (model, dict(encoders or {}))  # in a tuple, so not as submodules
        self.bound: BoundModel | None = None
        self._joints: dict[LatentSpace, LogJoint] = {}
        self.num_steps, self._elbos = 0, torch.zeros(())
        self._digest = ArgumentDigest()

    def take_own_name(self) -> None:
        """Keep apart from other guides, whose entries in the store would replace its own."""
        internals.rename(self, f"AutoMixture_{uuid.uuid4().hex[:8]}")

    def __deepcopy__(self, memo: dict[int, Any]) -> "AutoMixture":
        """A copy has the same model, and parameters of its own, in the store too."""
        shared = "_model", "bound", "_joints", "prototype_trace", "encoded", "_space"
        memo.update({id(own): own for name in shared if (own := vars(self).get(name)) is not None})
        memo[id(self._given[0])] = self._given[0]
        twin = memo[id(self)] = type(self).__new__(type(self))
        twin.__dict__.update(copy.deepcopy(vars(self), memo))
        if self.master is None:
            twin.take_own_name()
        elif id(self.master()) in memo:
            twin.master = weakref.ref(memo[id(self.master())])
        return twin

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
        internals.trace_prototype(self, args, kwargs)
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
        names = [name for name in sites if name not in encoders]
        stored = None if encoders else self._stored_space(bound, names)
        self._space = stored or LatentSpace(bound, names)
        names, self.latent_dim = list(self._space.sites), self._space.size
        bounds_from = {own for name in names for own in bound.structure.sites[name].bounds_from}
        self._has_moving_bounds = bool(bounds_from & set(names))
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

    def _stored_space(self, model: BoundModel, latents: list[str]) -> LatentSpace | None:
        """The space of the mixture that the store holds for this guide, if it holds one."""
        for names in stores.covered_sites(self._pyro_name, model.structure, latents):
            space = LatentSpace(model, names)
            if stores.holds(self._pyro_name, self._tag(space), names):
                return space
        return None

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
        rank, tag, modes = self._rank(space), self._tag(space), self.fitted
        is_known = modes or self.recorded or stores.holds(self._pyro_name, tag, space.sites)
        if self._joints and not is_known:
            joint = self._joints[space].at(model.call, others, bool(others)).in_float64()
            modes = search(joint, known, count, self._tempering())
            self.bound = model.with_obstacle(joint.runner.obstacle)
        is_settled = modes is not None and not others and not model.structure.parameters
        initial = space.join({name: own[None] for name, own in space.example.items()})[0]
        start = spread_over(modes or scattered(initial, count), count, rank, initial)
        if not is_settled and self.fitted is None:  # the masses will change, so none is written off
            start = start._replace(log_mass=start.log_mass.clamp(min=-3))
        del self.mixture
        self.mixture = GlobalMixture(start, is_settled, tag)
        self.mixture.train_on(self._digest(model.call, self._tempering()))
        self._has_subsamples = bool(self._joints) and _subsamples(model)

    def _rank(self, space: LatentSpace) -> int:
        usual = space.size if space.size <= MAX_FULL else LOW_RANK
        return usual if self.rank is None else self.rank

    def _tag(self, space: LatentSpace) -> str:
        shapes = [(name, tuple(shape)) for name, shape in space.shapes.items()]
        layout = shapes, self.num_components, self._rank(space)
        return f"{zlib.crc32(repr(layout).encode()):08x}"

    def _tempering(self) -> float:
        """The power of the density that the ELBO aims at, if the guide is scaled like its model."""
        is_scaled = any(self.structure.sites[name].is_scaled for name in self._space.sites)
        return 1 / float(torch.as_tensor(internals.outer_scale()).mean()) if is_scaled else 1.0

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

    def get_posterior(self, *args: Any, **kwargs: Any) -> SoftmaxMixture:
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
            if self.bound is not None:
                record = stores.record_name(self._pyro_name, self.mixture.tag, self._space.sites)
                self.mixture.state = stores.shared(record, self.mixture.state)
            law = self._global_site(call)
            vectors = pyro.sample(f"_{self._pyro_name}_latent", law, infer={"is_auxiliary": True})
            result |= _declare(self._space, *self._decode(vectors, call, overlap=True), plates)
        for name, site, encoder in self._encoders():
            stores.register(f"{self._pyro_name}.encoders.{name}", encoder, encoder.family)
            plate = plates[site.frame.name]
            rows = site.rows(call, plate.indices)
            law = self._local_site(call, site, *encoder(rows, site.batch_shape(len(rows[0]))))
            with plate:
                vectors = pyro.sample(f"_{name}_unconstrained", law, infer={"is_auxiliary": True})
            result |= _declare(site.space, *site.space.decode(vectors), plates)
        self.num_steps += torch.is_grad_enabled()
        return result

    def _encoders(self) -> Iterator[tuple[str, EncodedSite, EncodedMixture]]:
        encoders = internals.submodule(self, "encoders")  # Pyro's access would ignore the store
        for index, (name, site) in enumerate(self.encoded.items()):
            yield name, site, encoders[index]

    def _decode(self, vectors: Tensor, call: Call, overlap: bool = False) -> tuple[Values, Values]:
        """`LatentSpace.decode`, through the model if latents set the bounds of others."""
        space = self._space
        if not self._has_moving_bounds:
            return space.decode(vectors, overlap)
        if self.bound is None:
            raise ValueError("the guide lost its model when it was pickled; use urcd.save")
        joint = self._joints.get(space) or LogJoint(self.bound, space)
        values, log_jacobians = joint.at(call, {}).decode_sites(vectors.reshape(-1, space.size))
        for name, free in space.split(vectors, overlap).items():
            batch = free.shape[: free.dim() - len(space.shapes[name])]
            values[name] = values[name].reshape(batch + space.sites[name].shape)
            log_jacobians[name] = log_jacobians[name].reshape(batch + space.sites[name].batch_shape)
        return values, log_jacobians

    def _global_site(self, call: Call) -> Any:
        if torch.is_grad_enabled() and self._joints and self.mixture.relative:
            self.mixture.train_on(self._digest(call, self._tempering()))
        mixture, frozen = self._global()
        if not torch.is_grad_enabled():
            return frozen
        if not self._joints:
            return _pathwise(mixture)
        is_settled, surrogate = self.mixture.relative, 0.0
        if is_settled and self._has_subsamples:
            # The search found the masses on all the data. A subsample's noise would swamp them.
            return Scored(mixture, frozen, torch.zeros(()))
        if self.num_steps % _SCORE_EVERY == 0 and self.num_components > 1:
            joint, power = self._joint(call, self._space), self._tempering()
            self._elbos, surrogate = score_components(
                mixture, frozen, lambda points: power * joint(points), not is_settled
            )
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

    def get_base_dist(self) -> Any:
        """Standard normal noise, which `get_transform` maps to `get_posterior`."""
        zeros = torch.zeros_like(self.get_posterior().components.mean[0])
        return dist.Normal(zeros, 1.0).to_event(1)

    def get_transform(self, *args: Any, **kwargs: Any) -> Rosenblatt:
        """The mixture as a bijection, as `NeuTraReparam` needs it."""
        if self.encoded:
            raise NotImplementedError("a guide with encoders depends on the model's arguments")
        return Rosenblatt(_pathwise(self.get_posterior()))

    def _unpack_latent(self, latent: Tensor) -> Iterator[tuple[internals.Message, Tensor]]:
        for name, free in self._space.split(latent, overlap=True).items():
            yield self.prototype_trace.nodes[name], free

    @torch.no_grad()
    def median(self, *args: Any, **kwargs: Any) -> Values:
        """Each latent at the median of its unconstrained coordinates. Encoders need arguments."""
        laws = self._laws(args, kwargs)
        found = {name: own for part in laws for name, own in medians(*part).items()}
        derived = self._drawn([0.5], laws, args, kwargs)
        return found | {name: value[0] for name, value in derived.items()}

    @torch.no_grad()
    def quantiles(self, quantiles: Sequence[float], *args: Any, **kwargs: Any) -> Values:
        """Each coordinate's quantiles: exact, or from 10,000 draws on supports like the simplex.

        Those of an angle are counted around the circle, from the point opposite its mean.
        """
        laws = self._laws(args, kwargs)
        found = {name: own for part in laws for name, own in quantiles_of(*part, quantiles).items()}
        return found | self._drawn(quantiles, laws, args, kwargs)

    def _laws(self, args: Any, kwargs: Any) -> list[tuple[LatentSpace, SoftmaxMixture]]:
        if self.prototype_trace is None:
            raise ValueError("the guide has not been trained or called yet")
        laws = [(self._space, self.get_posterior())] if self._space.size else []
        for _, site, encoder in self._encoders():
            rows = site.rows(self.bind(args, kwargs))
            laws.append((site.space, encoder(rows, site.batch_shape(len(rows[0])))[0]))
        return laws

    def _drawn(self, levels: Sequence[float], laws: Any, args: Any, kwargs: Any) -> Values:
        """Quantiles that need the model: where bounds move, and of reparameterised sites."""
        if self.bound is None:
            return {}
        structure, own = self.structure, {name for space, _ in laws for name in space.sites}
        random = set(structure.names("latent"))
        names = [n for n in structure.reparameterized() if structure.ancestors([n]) & random <= own]
        moving = [n for n, site in self._space.sites.items() if own & set(site.bounds_from)]
        call = self.bind(args, kwargs) if args or kwargs else self.bound.call
        latents: Values = {}
        with seeded(0):
            for space, law in laws if names or moving else ():
                vectors = law.sample((NUM_DRAWS,))
                is_global = space is self._space
                latents |= (self._decode(vectors, call) if is_global else space.decode(vectors))[0]
            joint = LogJoint(self.bound, LatentSpace(self.bound, [])).at(call, {})
            draws = joint.derive(latents, names) | {name: latents[name] for name in moving}
        return {name: drawn_quantiles(value, levels, False) for name, value in draws.items()}


def _declare(
    space: LatentSpace, values: Values, log_jacobians: Values, plates: Mapping[str, Any]
) -> Values:
    return {n: declare(n, space.sites[n], v, -log_jacobians[n], plates) for n, v in values.items()}


def _subsamples(model: BoundModel) -> bool:
    """Whether the model draws subsamples of its data."""
    with model.running():
        return bool(Tracer(model.latents, None).run(model.function, model.call).subsamples)


def _pathwise(mixture: Any) -> GaussianMixture:
    """The mixture with `rsample`, whose gradient needs no knowledge of the model."""
    if isinstance(mixture, GaussianMixture):
        return mixture
    return GaussianMixture(
        mixture.logits, mixture.components.loc, scale_tril=mixture.components.scale_tril
    )

"""Results as ArviZ data, for ArviZ 0.23 and 1.x alike."""

import contextlib
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..inference import AutoMixture, Posterior
from ..inference.density import Scoring
from ..nn import ConditionalMixture
from ..nn.regions import outcomes_for
from ..seeding import draw_seed, seeded
from ..simulation import Simulation, simulate
from ..simulation.call import Call
from ..simulation.pitfalls import refuse_wrong_laws
from ..simulation.program import Program
from ..simulation.runner import Job, Runner, Values
from ..simulation.sites import RETURN, Site, isolated


def arviz() -> Any:
    with warnings.catch_warnings():  # 0.23 announces its successor when it is imported
        warnings.simplefilter("ignore", FutureWarning)
        import arviz
    return arviz


def from_groups(groups: Mapping[str, Values], dims: Mapping[str, list[str]]) -> Any:
    """Draws as one chain. The two versions read each other's form of this call wrongly."""
    arrays = {
        group: {
            n: (v if group == "observed_data" else v[None]).detach().cpu().numpy()
            for n, v in values.items()
        }
        for group, values in groups.items()
        if values
    }
    az, named = arviz(), {name: own for name, own in dims.items() if own}
    return (
        az.from_dict(**arrays, dims=named)
        if az.__version__.startswith("0.")
        else az.from_dict(arrays, dims=named)
    )


def to_arviz(
    result: Any,
    *args: Any,
    y: Any = None,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
) -> Any:
    """An `InferenceData` (ArviZ 0.23) or a `DataTree` (1.x), with plates as named dimensions.

    | `result` | Further arguments | Groups |
    | --- | --- | --- |
    | An amortized `Posterior` | | Posterior, prior, both predictives, log-likelihood, data |
    | An `AutoMixture` | The model's | The same |
    | A `Simulation` | | The same under a posterior; else the prior groups and the data |
    | A law | The law's, and perhaps `y=` | Posterior predictive; with `y`, the data |

    A group that does not apply, such as the prior of a model with factors, is left out. So are
    masked or scaled observations, and latents that the posterior lacks with all that needs them.

    Args:
        num_samples: The number of draws from a guide, from a law, and from the prior.
    """
    with seeded(draw_seed() if seed is None else seed), torch.no_grad():
        if isinstance(result, ConditionalMixture):
            return _from_law(result, args, y, num_samples)
        data: Values = {}
        if isinstance(result, AutoMixture):
            model_kwargs = {**(model_kwargs or {}), **({} if y is None else {"y": y})}
            result = simulate(
                result.whole_model,
                *args,
                guide=result,
                num_samples=num_samples,
                model_kwargs=model_kwargs,
            )
        if isinstance(result, Simulation):
            (model, call), draws, is_prior = result.source, dict(result), not result.replayed
        elif isinstance(result, Posterior):
            (model, call), draws, is_prior, data = result.source, result.samples, False, result.data
        else:
            raise TypeError(
                "result must be a Posterior, an AutoMixture, a Simulation or a law, got "
                f"{type(result).__name__}"
            )
        with isolated(call, model):
            replayed = getattr(result, "replayed", None)
            return _from_model(model, call, draws, data, is_prior, num_samples, replayed)


def _from_law(law: ConditionalMixture, args: Any, y: Any, size: int) -> Any:
    batch = law(*args)
    groups = {"posterior_predictive": {"y": batch.sample((size,))}}
    if y is not None:
        groups["observed_data"] = {"y": outcomes_for(batch, law.read_outcomes(y))}
    return from_groups(groups, {"y": ["row"] * len(batch.batch_shape[:1])})


def _dims(name: str, site: Site) -> list[str]:
    rank = len(getattr(site.fn, "batch_shape", ()))
    plates = {rank + dim: plate for plate, dim in site.plates.items()}
    return [plates.get(axis, f"{name}_dim_{axis}") for axis in range(site.value.dim())]


def _from_model(
    model: Callable[..., Any],
    call: Call,
    draws: Values,
    data: Values,
    is_prior: bool,
    size: int,
    replayed: Any,
) -> Any:
    shown = {name: value for name, value in draws.items() if not name.startswith(RETURN)} or draws
    program = Program(
        model, call, None, None if is_prior else shown, keep=(), data=data, replay_all=True
    )
    sites, outcomes = program.sites, [*data, *program.observed_sites]
    last = max((index for index, name in enumerate(sites) if name in outcomes), default=0)
    if replayed and any(
        s.kind == "latent" and n not in replayed for n, s in list(sites.items())[:last]
    ):
        shown = {name: shown[name] for name in replayed}
        warnings.warn(
            "the posterior lacks some latents, so there is no posterior_predictive or "
            "log_likelihood; sum discrete latents out in the model, as SoftmaxMixture does",
            stacklevel=3,
        )
    for name in (name for name in program.observed_sites if not sites[name].is_reweighted):
        data.setdefault(
            name, torch.as_tensor(sites[name].observation).expand(sites[name].value.shape)
        )

    def parts(values: Values) -> tuple[Values, Values]:
        named = {n: v for n, v in values.items() if n in sites and (n in shown or n in outcomes)}
        return {n: v for n, v in named.items() if n not in outcomes}, {
            n: v for n, v in named.items() if n in outcomes
        }

    groups = {"observed_data": dict(data)}
    groups["prior" if is_prior else "posterior"], predictive = parts(shown)
    groups["prior_predictive" if is_prior else "posterior_predictive"] = predictive
    latents = {
        name: shown[name]
        for name, site in sites.items()
        if site.kind == "latent" and name in shown and name not in outcomes
    }
    is_whole = all(
        n in shown or n in outcomes for n, site in sites.items() if site.kind == "latent"
    )
    if not is_prior and is_whole and latents:

        def apply(run: Callable[[Values], Values]) -> Values:
            return Runner(run, {n: v[0] for n, v in latents.items()}, [model]).apply(run, latents)

        def log_likelihood(stored: Values) -> Values:
            with Scoring(stored | data) as scoring:
                call(model)
            return {
                msg["name"]: term
                for msg, term in scoring.terms
                if msg["name"] in data and sites[msg["name"]].has_density
            }

        if not predictive:
            groups["posterior_predictive"] = apply(
                lambda stored: parts(program.run(stored).values)[1]
            )
        if any(sites[name].has_density for name in data):
            groups["log_likelihood"] = apply(log_likelihood)
    if not is_prior:
        with contextlib.suppress(ValueError):  # a factor or a flat prior cannot be drawn from
            prior = refuse_wrong_laws(Program(model, call, data=data))

            def run(_: Values) -> Values:
                return prior.run({}).values

            groups["prior"], groups["prior_predictive"] = parts(
                prior.runner(run).map([Job(run, call, (draw_seed(),), size)])[0]
            )
    dims = {name: _dims(name, site) for name, site in sites.items()}
    result = from_groups(
        {group: values for group, values in groups.items() if group != "log_likelihood"}, dims
    )
    if groups.get("log_likelihood"):  # it has no event dimensions, so their names do not apply
        scores = groups["log_likelihood"]
        own = from_groups(
            {"log_likelihood": scores}, {n: dims[n][: v.dim() - 1] for n, v in scores.items()}
        )
        result["log_likelihood"] = own["log_likelihood"]
    return result

"""`AutoMixture` against Pyro's autoguides. Every guide gets the same seconds, start-up included.

All train on `Trace_ELBO` with 8 vectorised particles, and Adam whose rate falls from 0.01 to zero.
"""

import argparse
import functools
import math
import time
from pathlib import Path

import posteriordb
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO, autoguide
from timing import race, row, table

import pyro_urcd as urcd


def flow(model, **options):
    def build(size):
        layers = [dist.transforms.spline_autoregressive(size, bound=6.0) for _ in range(2)]
        return dist.transforms.ComposeTransformModule(
            [*layers, dist.transforms.affine_autoregressive(size, stable=False)]
        )

    return autoguide.AutoNormalizingFlow(model, build)


GUIDES = {
    "AutoMixture": urcd.AutoMixture,
    "AutoNormal": autoguide.AutoNormal,
    "AutoMultivariateNormal": autoguide.AutoMultivariateNormal,
    "Flow": flow,
}


def elbo(particles):
    return Trace_ELBO(particles, vectorize_particles=True, max_plate_nesting=1)


def train(kind, model, args, seconds):
    pyro.clear_param_store()
    start, guide, optimizer = time.perf_counter(), kind(model), pyro.optim.ClippedAdam({"lr": 0.01})
    svi = SVI(model, guide, optimizer, elbo(8))
    while (left := 1 - (time.perf_counter() - start) / seconds) > 0:
        for own in optimizer.optim_objs.values():
            own.param_groups[0]["lr"] = 0.01 * left
        svi.step(*args)
    return guide


def each_guide(model, args, measure, options):
    """`measure(guide)` for each; NaN where a guide refuses the model or diverges."""
    for name in options.guides:
        try:
            yield measure(train(GUIDES[name], model, args, options.seconds))
        except (ValueError, NotImplementedError, AssertionError):
            yield math.nan


def draws(model, guide, *args, size=100_000):
    with torch.no_grad(), pyro.plate("draws", size, dim=-2):
        return pyro.poutine.trace(guide).get_trace(*args)


def two_modes(size):
    """A standard normal prior; the posterior has modes 40 of its deviations apart."""
    ends = torch.randn(2, size)
    scale = (ends[0] - ends[1]).norm() / 40
    posterior = dist.MixtureSameFamily(
        dist.Categorical(torch.tensor([0.2, 0.8])), dist.Normal(ends, scale).to_event(1)
    )

    def model():
        prior = dist.Normal(0.0, 1.0).expand([size]).to_event(1)
        z = pyro.sample("z", prior)
        pyro.factor("likelihood", posterior.log_prob(z) - prior.log_prob(z))

    def succeeded(guide):
        z = draws(model, guide).nodes["z"]["value"]
        shares = ((z - ends).norm(dim=-1) < 7 * scale).float().mean(0)
        return bool(((shares - torch.tensor([0.2, 0.8])).abs() < 0.03).all())

    return model, succeeded


def tilted(size, prior_scale, log_density):
    """A model with evidence one, whose posterior has this density."""

    def model():
        prior = dist.Normal(0.0, prior_scale).expand([size]).to_event(1)
        z = pyro.sample("z", prior)
        pyro.factor("likelihood", log_density(z) - prior.log_prob(z))

    return model, 0.0


def ring():
    angles = torch.arange(8) * math.pi / 4
    modes = dist.Normal(3 * torch.stack([angles.cos(), angles.sin()], 1), 0.2).to_event(1)
    return tilted(2, 3.0, dist.MixtureSameFamily(dist.Categorical(torch.ones(8)), modes).log_prob)


def banana():
    return tilted(
        2,
        3.0,
        lambda z: (
            dist.Normal(0.0, 1.0).log_prob(z[..., 0])
            + dist.Normal(z[..., 0] ** 2, 0.5).log_prob(z[..., 1])
        ),
    )


def funnel():
    return tilted(
        10,
        3.0,
        lambda z: (
            dist.Normal(0.0, 3.0).log_prob(z[..., 0])
            + dist.Normal(0.0, (z[..., :1] / 2).exp()).log_prob(z[..., 1:]).sum(-1)
        ),
    )


def sign_symmetric():
    """y = a·b·x + a²: the signs of a and b flip together. The evidence is by quadrature."""
    x = torch.linspace(-2, 2, 30)
    y = 1.5 * x + 1 + 0.5 * torch.randn(30, generator=torch.Generator().manual_seed(0))

    def likelihood(z):
        return dist.Normal(z[..., :1] * z[..., 1:] * x + z[..., :1] ** 2, 0.5).log_prob(y).sum(-1)

    prior, axis = dist.Normal(0.0, 1.0).expand([2]).to_event(1), torch.linspace(-4, 4, 801)
    grid = torch.cartesian_prod(axis, axis)
    evidence = (likelihood(grid) + prior.log_prob(grid)).logsumexp(0).item() + 2 * math.log(0.01)
    return lambda: pyro.factor("likelihood", likelihood(pyro.sample("z", prior))), evidence


def modes(options):
    table("Both modes, weights within 0.03 (9 of 10)", *options.guides)
    for size in (1, 5):
        results = []
        for seed in range(options.seeds):
            pyro.set_rng_seed(seed)
            model, succeeded = two_modes(size)
            results.append(list(each_guide(model, (), succeeded, options)))
        row(
            f"{size}-D",
            *(f"{column.count(True)} of {options.seeds}" for column in zip(*results, strict=True)),
        )


def divergences(options):
    table("KL to the posterior", *options.guides)
    for build in (ring, sign_symmetric, banana, funnel):
        pyro.set_rng_seed(0)
        model, evidence = build()
        row(
            build.__name__,
            *each_guide(
                model, (), lambda g, m=model, e=evidence: elbo(200_000).loss(m, g) + e, options
            ),
        )


def references(options):
    table("Worst mean (0.1), worst deviation (0.1)", *options.guides)
    for name in posteriordb.SMALL:
        pyro.set_rng_seed(0)
        model, args, reference = posteriordb.load(options.data, name)

        def measure(guide, model=model, args=args, reference=reference):
            latents = {
                n: s["value"]
                for n, s in draws(model, guide, *args).nodes.items()
                if s["type"] == "sample"
            }
            if "e" in latents:
                latents["theta"] = latents["mu"] + latents["tau"] * latents["e"]
            return "{:.3f}, {:.3f}".format(*posteriordb.errors(latents, reference))

        row(name, *each_guide(model, args, measure, options))


def steps(options):
    table(
        "Step, ms",
        "AutoMultivariateNormal, 8 particles",
        "AutoMixture",
        "Ratio (1.5)",
        "With 8 particles",
        "Ratio",
    )
    for name in ("eight_schools", "kidiq", "arK"):
        pyro.clear_param_store()
        model, args, _ = posteriordb.load(options.data, name)
        calls = []
        for index, (kind, loss) in enumerate(
            [
                (autoguide.AutoMultivariateNormal, elbo(8)),
                (urcd.AutoMixture, Trace_ELBO()),
                (urcd.AutoMixture, elbo(8)),
            ]
        ):
            guide = kind(model)
            guide._pyro_name += str(index)
            svi = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), loss)
            calls.append(
                functools.partial(lambda svi, args: [svi.step(*args) for _ in range(20)], svi, args)
            )
        peer, one, eight = (50 * seconds for seconds in race(*calls))
        row(name, peer, one, one / peer, eight, eight / peer)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (modes, divergences, references, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds posteriordb/")
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--guides", nargs="+", default=list(GUIDES), choices=GUIDES)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--seeds", type=int, default=10)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for name in options.parts:
        parts[name](options)

"""Laws and mixtures inside models."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO, TraceEnum_ELBO, config_enumerate
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule

import pyro_urcd as urcd


def run_svi(model, guide, *args, steps=300, rate=0.01):
    svi = SVI(model, guide, pyro.optim.Adam({"lr": rate}), Trace_ELBO())
    return [svi.step(*args) for _ in range(steps)]


@pytest.mark.parametrize("as_attribute", [False, True])
def test_a_fresh_law_trains_under_svi(as_attribute):
    law = urcd.ConditionalMixture(1, urcd.MovingGaussians(2), width=16, depth=2)

    class Model(PyroModule):
        def forward(self, x, y):
            with pyro.plate("rows", len(x)):
                pyro.sample("y", (self.law if as_attribute else pyro.module("law", law))(x), obs=y)

    model, x = Model(), torch.rand(400) + 0.5
    model.law = law
    y = x * (2 * torch.randint(2, (400,)) - 1) + 0.1 * torch.randn(400)
    assert run_svi(model, lambda x, y: None, x, y)[-1] / 400 < -0.1  # the truth has -0.19


def test_a_fitted_law_is_frozen_and_its_inputs_can_be_inferred():
    theta = 2 * torch.randn(3000)
    law = urcd.fit(theta, 2 * theta + torch.randn(3000), steps=100, seed=0)
    before, y = [p.clone() for p in law.parameters()], 2 + torch.randn(20)

    def model():
        theta = pyro.sample("theta", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", 20):
            pyro.sample("y", law(theta), obs=y)

    mcmc = MCMC(NUTS(model), 200, 60, disable_progbar=True)
    mcmc.run()
    guide = AutoNormal(model)
    run_svi(model, guide, rate=0.02)
    draws, exact = mcmc.get_samples()["theta"], 2 * y.sum().item() / 81
    assert [draws.mean().item(), guide.median()["theta"].item()] == pytest.approx(
        [exact] * 2, abs=0.06
    )
    assert draws.std().item() == pytest.approx(1 / 9, rel=0.25)
    assert all(map(torch.equal, before, law.parameters()))


ATOMS = urcd.EmpiricalMixture(torch.zeros(2), [[1.0, 2.0], [2.0, 5.0, 5.0]])


def test_atoms_are_an_enumerable_site():
    @config_enumerate
    def model():
        with pyro.plate("rows", 2):
            pyro.sample(
                "y", dist.Normal(pyro.sample("z", ATOMS), 1.0), obs=torch.tensor([1.5, 4.0])
            )

    densities = (
        dist.Normal(torch.tensor([1.0, 2.0, 5.0]), 1.0).log_prob(torch.tensor([[1.5], [4.0]])).exp()
    )
    by_hand = (densities @ torch.tensor([1 / 4, 1 / 4 + 1 / 6, 1 / 3])).log().sum().item()
    assert TraceEnum_ELBO(max_plate_nesting=1).loss(model, lambda: None) == pytest.approx(-by_hand)


@pytest.mark.parametrize("guide", [AutoNormal, urcd.AutoMixture])
def test_atoms_where_a_density_is_needed_name_the_remedy(guide):
    with pytest.raises((ValueError, NotImplementedError), match="bandwidth"):
        guide(lambda: pyro.sample("z", ATOMS))()

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import pyro_urcd as urcd
from pyro_urcd import diagnostics

FAULTS = [(0.0, 1.0, None), (0.0, 0.7, "too narrow"), (0.0, 1.4, "too wide"), (0.4, 1.0, "shifted")]


def assert_finds(report, fault):
    assert report.passed if fault is None else fault in report.problems[0], report
    assert ("No problem" if fault is None else fault) in str(report)


@pytest.mark.parametrize(("shift", "scale", "fault"), FAULTS)
@pytest.mark.parametrize("form", ["normal", "mixture", "vector", "counts", "draws"])
def test_faults_of_a_law(shift, scale, fault, form):
    def law(x, shift=shift, scale=scale):
        if form == "counts":
            return urcd.EmpiricalMixture(
                dist.Normal(4 * (x[:, None] + shift), 4 * scale).log_prob(torch.arange(-40.0, 40)),
                torch.arange(-40.0, 40)[:, None],
            )
        if form == "vector":
            return urcd.GaussianMixture(
                torch.zeros(1), (x + shift)[:, None, None].expand(-1, 1, 2), scale, 1
            )
        return (
            urcd.GaussianMixture(torch.zeros(1), (x + shift)[:, None], scale)
            if form == "mixture"
            else dist.Normal(x + shift, scale)
        )

    x = torch.randn(600 if form == "draws" else 6000)  # chance is then below the least effect
    draws = law(x, 0.0, 1.0).sample((20,)).movedim(0, 1)
    assert_finds(
        diagnostics.check_law(law, x, draws=draws)
        if form == "draws"
        else diagnostics.check_law(law, x, draws[:, 0]),
        fault,
    )


def test_scores_against_closed_forms():
    x = torch.zeros(5000)
    scores = diagnostics.check_law(lambda x: dist.Normal(x, 2.0), x, 2 * torch.randn(5000)).scores
    for name, exact in {
        "NLL": 2.112,
        "CRPS": 2 / np.pi**0.5,
        "90% coverage": 0.9,
        "mean PIT (0.5)": 0.5,
    }.items():
        value, low, high = scores[name]
        assert low < value < high
        assert abs(value - exact) < high - low < 0.07
    vectors = diagnostics.check_law(
        lambda x: dist.Normal(torch.zeros(len(x), 2), 1.0).to_event(1), x, torch.randn(5000, 2)
    )
    assert vectors.scores["energy score"].value == pytest.approx(np.pi**0.5 / 2, rel=0.03)


def test_false_alarms_are_rare():
    reports = [
        diagnostics.check_law(lambda x: dist.Normal(x, 1.0), torch.zeros(n), torch.randn(n))
        for n in [10, 100] * 50
    ]
    assert sum(not report.passed for report in reports) <= 4


@pytest.mark.parametrize(("shift", "scale", "fault"), FAULTS)
def test_faults_of_a_classifier(shift, scale, fault):
    x = 2 * torch.randn(3000)
    report = diagnostics.check_law(
        lambda x: dist.Bernoulli(logits=x / scale**2 + shift), x, torch.bernoulli(x.sigmoid())
    )
    assert_finds(report, fault)
    assert "Brier score" in report.scores


@pytest.mark.parametrize(("shift", "scale", "fault"), [*FAULTS, (None, None, "ignore its data")])
def test_faults_of_posteriors(shift, scale, fault):
    truth = torch.randn(600, 2)
    data, noise = truth + torch.randn(600, 2), torch.randn(100, 600, 2)
    draws = noise if shift is None else data / 2 + (shift + scale * noise) / 2**0.5
    assert_finds(diagnostics.check_posteriors(truth, draws, data), fault)


def test_a_guide_passes_until_it_is_blind():
    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 0.5), obs=y)

    guide = urcd.amortize(model, torch.tensor(0.0), steps=100, seed=0)
    assert_finds(report := diagnostics.check_guide(guide, 500), None)
    assert report.recovery["z"][:2] == pytest.approx([0.8, 0.8**0.5], abs=0.06)
    assert "contraction 0." in diagnostics.plot_recovery(report)[0].get_title()
    assert_finds(diagnostics.check_guide(guide, 50, correct=True), None)
    guide.estimator.law.standardize.factor.zero_()
    guide.estimator.law.components.unit.mul_(5**0.5)
    report = diagnostics.check_guide(guide, 500)
    assert "classifier" in " ".join(report.problems)
    assert report.recovery["z"][:2] == pytest.approx([0, 0], abs=0.25)


def test_plots_return_axes_and_keep_names_as_text():
    frame = pd.DataFrame({"$a_{$": np.random.rand(200)})
    law = urcd.fit(frame, np.random.rand(200), steps=5)
    labels = urcd.fit(frame, ["$x^{$", "_y"] * 100, steps=5)
    axes = [
        plot(law, frame)
        for plot in (diagnostics.plot_bands, diagnostics.plot_density, diagnostics.plot_weights)
    ]
    assert {ax.get_xlabel() for ax in axes} == {"$a_{$"}
    axes += [diagnostics.plot_weights(labels, frame), diagnostics.plot_history(law)]
    assert [text.get_text() for text in axes[3].get_legend().get_texts()] == labels.classes
    axes.append(
        diagnostics.plot_calibration(diagnostics.check_law(labels, frame, ["$x^{$", "_y"] * 100))
    )
    for ax in axes:
        ax.figure.canvas.draw()
        assert ax.has_data()
    matplotlib.pyplot.close("all")


def test_wrong_dependence_and_ignored_late_columns():
    def law(x, sign=1.0):
        return dist.MultivariateNormal(
            torch.zeros(len(x), 2), torch.tensor([[1, 0.8 * sign], [0.8 * sign, 1]])
        )

    x = torch.zeros(400)
    assert_finds(diagnostics.check_law(law, x, law(x, -1.0).sample()), "dependence")
    data = torch.randn(600, 100)
    assert_finds(
        diagnostics.check_posteriors(data[:, -1:], torch.randn(50, 600, 1), data), "ignore its data"
    )

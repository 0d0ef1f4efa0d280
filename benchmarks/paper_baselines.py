"""The paper's baselines. Each takes inputs and draws, and returns a predictor and its size.

A predictor gives a distribution, or draws: one, for a point prediction. Each baseline is tuned or
stopped on held-out rows, and sees standardised data.
"""

import copy

import numpy as np
import torch
import zuko
from sklearn import (
    ensemble,
    gaussian_process,
    kernel_ridge,
    linear_model,
    model_selection,
    multioutput,
)
from torch import nn

import pyro_urcd as urcd


def standardized(train):
    """`train` gets draws `(n, S, D)`. Its predictor gives points, or a mixture's parameters."""

    def method(x, draws):
        centre, unit = x.mean(0), x.std(0)
        y = draws.reshape(*draws.shape[:2], -1)
        y_centre, y_unit = y.mean((0, 1)), y.std()
        predict, size = train((x - centre) / unit, (y - y_centre) / y_unit)

        def in_units(x):
            result = predict((x - centre) / unit)
            if not isinstance(result, tuple):
                points = torch.as_tensor(result, dtype=torch.float32).reshape(len(x), -1)
                return (y_centre + y_unit * points).reshape(1, len(x), *draws.shape[2:])
            law = urcd.GaussianMixture(
                result[0], y_centre + y_unit * result[1], scale_tril=y_unit * result[2]
            )
            return law if draws.dim() == 3 else law.marginal(0)

        return in_units, size

    return method


def each_output(estimator, x, y):
    return multioutput.MultiOutputRegressor(estimator).fit(
        x.double().numpy(), y.mean(1).double().numpy()
    )


def elastic_net(x, y):
    model = each_output(
        linear_model.ElasticNetCV(l1_ratio=0.5, eps=1e-5, alphas=20, cv=3, tol=1e-3), x, y
    )
    return lambda x: model.predict(x.numpy()), y.shape[2] * (x.shape[1] + 1)


def ridge(x, y):
    grid = {"alpha": [1e-6, 1e-4, 1e-2], "gamma": np.array([1e-3, 0.03, 0.3, 2]) / x.shape[1]}
    search = model_selection.GridSearchCV(
        kernel_ridge.KernelRidge(kernel="rbf"),
        grid,
        cv=model_selection.ShuffleSplit(1, test_size=0.2),
    )
    search.fit(x.double().numpy(), y.mean(1).double().numpy())
    return lambda x: search.predict(x.numpy()), len(x) * y.shape[2]


def trees(x, y):
    model = each_output(
        ensemble.HistGradientBoostingRegressor(
            max_iter=300, max_bins=63, max_leaf_nodes=8, early_stopping=True
        ),
        x,
        y,
    )
    return lambda x: model.predict(x.numpy()), sum(15 * own.n_iter_ for own in model.estimators_)


def gaussian(x, y):
    """A process on the means; its covariance is its own plus that of the residual draws."""
    kernels, reach = gaussian_process.kernels, x.shape[1] ** 0.5
    kernel = kernels.ConstantKernel() * kernels.RBF(2 * reach, (0.1, 1e4)) + kernels.WhiteKernel(
        1e-3, (1e-7, 1)
    )
    inputs, means = x.double().numpy(), y.mean(1).double().numpy()
    tuned = gaussian_process.GaussianProcessRegressor(kernel).fit(inputs[:400], means[:400]).kernel_
    model = gaussian_process.GaussianProcessRegressor(tuned, optimizer=None).fit(inputs, means)
    noise = (y - y.mean(1, keepdim=True)).flatten(0, 1).T.cov().reshape(y.shape[2], -1)

    def predict(x):
        mean, deviation = (
            torch.tensor(p, dtype=torch.float32).reshape(len(x), 1, -1)
            for p in model.predict(x.numpy(), return_std=True)
        )
        return torch.zeros(1), mean, torch.linalg.cholesky(noise + deviation.square().diag_embed())

    return predict, len(x) * y.shape[2]


def descend(module, loss, x, y, steps=1500):
    """AdamW with a cosine schedule, keeping the weights that did best on a tenth of the rows."""
    optimizer = torch.optim.AdamW(module.parameters(), 3e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    held, rest = torch.randperm(len(x)).tensor_split([len(x) // 10])
    best = np.inf, None
    for step in range(1, steps + 1):
        rows = rest[torch.randint(len(rest), (128,))]
        optimizer.zero_grad()
        loss(x[rows], y[rows[:, None], torch.randint(y.shape[1], (32,))], rows).backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 and (score := loss(x[held], y[held, :200], held).item()) < best[0]:
            best = score, copy.deepcopy(module.state_dict())
    module.load_state_dict(best[1])
    return sum(p.numel() for p in module.parameters())


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, outputs)
    )


def network(x, y):
    net, means = mlp(x.shape[1], y.shape[2]), y.mean(1)
    return net, descend(net, lambda x, _, rows: (net(x) - means[rows]).square().mean(), x, y)


def deep_gaussian(x, y):
    """Regresses each input's sample mean and Cholesky factor, as the paper does."""
    size, centred = y.shape[2], y - y.mean(1, keepdim=True)
    factors = torch.linalg.cholesky(centred.mT @ centred / y.shape[1] + 1e-8 * torch.eye(size))
    net, targets = mlp(x.shape[1], size + size**2), torch.cat([y.mean(1), factors.flatten(1)], 1)

    def predict(x):
        mean, factor = net(x).unsqueeze(1).split([size, size**2], -1)
        factor = factor.unflatten(-1, (size, size))
        return (
            torch.zeros(1),
            mean,
            factor.tril(-1) + factor.diagonal(dim1=-2, dim2=-1).clamp(min=1e-4).diag_embed(),
        )

    return predict, descend(net, lambda x, _, rows: (net(x) - targets[rows]).square().mean(), x, y)


def density_network(x, y):
    mixture = zuko.mixtures.GMM(
        y.shape[2], x.shape[1], components=8, hidden_features=(128, 128), activation=nn.SiLU
    )

    def predict(x):
        law = mixture(x)
        return law.logits, law.base.loc, law.base.scale_tril

    return predict, descend(
        mixture, lambda x, y, _: -mixture(x).log_prob(y.movedim(1, 0)).mean(), x, y
    )


BASELINES = {
    "Elastic net": elastic_net,
    "Kernel ridge": ridge,
    "Boosted trees": trees,
    "DNN": network,
    "Gaussian process": gaussian,
    "Deep Gaussian network": deep_gaussian,
    "MDN": density_network,
}
BASELINES = {name: standardized(train) for name, train in BASELINES.items()}

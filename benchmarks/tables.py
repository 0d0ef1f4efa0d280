"""`fit` against NGBoost, a quantile forest and LightGBM on five UCI sets, and on a million rows.

Every method's CRPS is computed in the same way, from 19 quantiles.
"""

import argparse
import resource
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import torch
from timing import row, seconds, table

import pyro_urcd as urcd

BEST_NLL = {"yacht": 0.16, "concrete": 2.83, "energy": 0.53, "kin8nm": -1.24, "power": 2.60}
LEVELS = np.arange(1, 20) / 20


# Each method trains, and returns a function from test rows to quantiles and log-densities.
def ours(x, y):
    law = urcd.fit(x, y, seed=0)
    return lambda x, y: (law(x).icdf(LEVELS[:, None]).T.numpy(), law(x).log_prob(y).numpy())


def holdout(x, y):
    kept = np.random.default_rng(0).random(len(x)) < 0.85
    return x[kept], y[kept], x[~kept], y[~kept]


def ngboost(x, y):
    """Its paper's settings: up to 2000 trees at rate 0.01, with their number validated."""
    from ngboost import NGBRegressor

    model = NGBRegressor(n_estimators=2000, verbose=False, random_state=0).fit(
        *holdout(x, y), early_stopping_rounds=50
    )

    def predict(x, y):
        law = model.pred_dist(x, max_iter=model.best_val_loss_itr)
        return law.ppf(LEVELS[:, None]).T, law.logpdf(y)

    return predict


def forest(x, y):
    from quantile_forest import RandomForestQuantileRegressor

    model = RandomForestQuantileRegressor(200, max_features=0.5, random_state=0).fit(x, y)
    return lambda x, y: (model.predict(x, list(LEVELS)), np.nan)


def lightgbm(x, y):
    import lightgbm

    x, y, *validation = holdout(x, y)
    models = []
    for level in LEVELS:
        settings = {
            "objective": "quantile",
            "alpha": level,
            "min_data_in_leaf": 10,
            "verbose": -1,
            "num_threads": 1,
        }
        stopping = lightgbm.early_stopping(20, verbose=False)
        models.append(
            lightgbm.train(
                settings,
                lightgbm.Dataset(x, y),
                500,
                [lightgbm.Dataset(*validation)],
                callbacks=[stopping],
            )
        )
    return lambda x, y: (np.sort(np.stack([m.predict(x) for m in models], 1)), np.nan)


METHODS = {method.__name__: method for method in (ours, ngboost, forest, lightgbm)}


def uci(options):
    table("Set", "Method", "Splits", "NLL", "Best NLL found", "CRPS", "90% coverage", "Seconds")
    for name in options.sets:
        data = pd.read_csv(options.data / "uci" / f"{name}.csv").to_numpy()
        lines = (
            (options.data / "uci" / f"{name}_test_rows.txt")
            .read_text()
            .splitlines()[: options.splits]
        )
        for method in options.methods:
            results = []
            for line in lines:
                test = np.isin(np.arange(len(data)), np.array(line.replace(",", " ").split(), int))
                (x, y), (x_new, y_new) = (
                    (part[:, :-1], part[:, -1]) for part in (data[~test], data[test])
                )
                predict, time = seconds(lambda method=method, x=x, y=y: METHODS[method](x, y))
                quantiles, scores = predict(x_new, y_new)
                gaps = y_new[:, None] - quantiles
                covered = (gaps[:, 0] >= 0) & (gaps[:, -1] <= 0)
                results.append(
                    [
                        -np.mean(scores),
                        2 * (gaps * (LEVELS - (gaps < 0))).mean(),
                        covered.mean(),
                        time,
                    ]
                )
            nll, *rest = np.mean(results, 0).tolist()
            row(name, method, len(lines), nll, BEST_NLL[name], *rest)


def million():
    def truth(x):
        mean = (
            (2 * x[:, 0]).sin() * x[:, 1]
            + x[:, 2].abs()
            + (x[:, 3:10].sum(1) / 3).tanh()
            + x[:, 10] * x[:, 11] / 2
        )
        return dist.Normal(mean, 0.1 + 0.4 * (x[:, 12] + x[:, 0]).sigmoid())

    torch.manual_seed(0)
    x, new = torch.randn(1_000_000, 20), torch.randn(100_000, 20)
    y, y_new = truth(x).sample(), truth(new).sample()
    law, time = seconds(lambda: urcd.fit(x, y, seed=0))
    table("A million rows: NLL over the truth's (0.05)", "Seconds (180)", "Peak GB (2)")
    row(
        (truth(new).log_prob(y_new) - law(new).log_prob(y_new)).mean().item(),
        time,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data",
        type=Path,
        nargs="?",
        help="the folder that holds uci/; without it, the million rows",
    )
    parser.add_argument("--sets", nargs="+", default=list(BEST_NLL), choices=BEST_NLL)
    parser.add_argument("--methods", nargs="+", default=list(METHODS), choices=METHODS)
    parser.add_argument("--splits", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    uci(options) if options.data else million()

"""`BayesianRegressor` beside other probabilistic regressors, on random splits or under shift.

Each method is imported only if it is asked for, so `bde`, which pins an older BlackJAX, can run in
an environment of its own. The peers get standardized inputs and targets.
"""

import argparse
import time

import numpy as np
from scipy import special, stats
from uci_splits import shifts, splits


def probjax(x, y, x_new):
    from probjax.sklearn import BayesianRegressor

    t = BayesianRegressor(random_state=0).fit(x, y).predict_distribution(x_new).components
    return stats.t(*(np.asarray(a, float) for a in (t.df, t.loc, t.scale)))


def standardized(method):
    """A method that gives means and standard deviations, shaped ``(rows, components)``."""

    def run(x, y, x_new):
        center, scale = x.mean(0), np.where(np.ptp(x, axis=0) > 0, x.std(0), 1)
        mean, stddev = method((x - center) / scale, stats.zscore(y), (x_new - center) / scale)
        return stats.norm(y.mean() + y.std() * mean, y.std() * stddev)

    return run


@standardized
def gaussian_process(x, y, x_new):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    kernel = kernels.ConstantKernel() * kernels.RBF(2.0) + kernels.WhiteKernel(0.1)
    mean, stddev = GaussianProcessRegressor(kernel).fit(x, y).predict(x_new, return_std=True)
    return mean[:, None], stddev[:, None]


@standardized
def gradient_boosting(x, y, x_new):
    """With normal errors, as large as those of cross-validation."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.model_selection import KFold, cross_val_predict

    model, folds = HistGradientBoostingRegressor(), KFold(5, shuffle=True, random_state=0)
    errors = y - cross_val_predict(model, x, y, cv=folds)
    return model.fit(x, y).predict(x_new)[:, None], np.sqrt(np.mean(errors**2))


@standardized
def ngboost(x, y, x_new):
    """With its own early stopping, on a tenth of the rows."""
    from ngboost import NGBRegressor

    model = NGBRegressor(verbose=False, random_state=0, early_stopping_rounds=20).fit(x, y)
    normal = model.pred_dist(x_new, max_iter=model.best_val_loss_itr)
    return normal.loc[:, None], normal.scale[:, None]


@standardized
def bde(x, y, x_new):
    """With the network, the chains and the steps of the example in its README."""
    from bde import BdeRegressor

    options = {"epochs": 200, "patience": 10, "warmup_steps": 5000, "n_samples": 2000}
    model = BdeRegressor(hidden_layers=[16, 16], n_members=8, n_thinning=2, **options).fit(x, y)
    draws = np.asarray(model.predict(x_new, raw=True), float).reshape(-1, len(x_new), 2)
    return draws[..., 0].T, np.logaddexp(0, draws[..., 1].T) + 1e-6


METHODS = {
    "probjax": probjax,
    "gp": gaussian_process,
    "boosting": gradient_boosting,
    "ngboost": ngboost,
    "bde": bde,
}


def scores(method, seen, held_out):
    """The log-likelihood, the coverage of 90% intervals, the RMSE and the processor's seconds."""
    start = time.process_time()
    parts, y = method(seen[:, :-1], seen[:, -1], held_out[:, :-1]), held_out[:, -1:]
    seconds, each = time.process_time() - start, parts.logpdf(y)
    log_likelihood = np.mean(special.logsumexp(each, 1) - np.log(each.shape[1]))
    coverage = np.mean(np.abs(parts.cdf(y).mean(1) - 0.5) <= 0.45)
    errors = parts.mean().mean(1) - y[:, 0]
    return log_likelihood, coverage, np.sqrt(np.mean(errors**2)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a text file of numbers, with the target last")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS)[:4])
    parser.add_argument("--splits", type=int, default=20, help="how many random ones")
    parser.add_argument("--shift", action="store_true", help="hold out a range of each input")
    args = parser.parse_args()
    table = np.loadtxt(args.table, ndmin=2)
    for name in args.methods:
        rows = []
        for parts in shifts(table) if args.shift else splits(table, args.splits):
            rows.append(scores(METHODS[name], *parts))
            print(f"  {len(rows)}:", *(f"{score:.2f}" for score in rows[-1]), flush=True)
        summary = "{}: log-likelihood {:.2f}, 90% coverage {:.3f}, RMSE {:.3g}, {:.1f} s a split"
        print(summary.format(name, *np.mean(rows, 0)), flush=True)


if __name__ == "__main__":
    main()

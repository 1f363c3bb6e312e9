"""Test log-likelihood of `BayesianRegressor` on a table, over the literature's 20 splits.

The target is the last column. The last line printed is JSON, with scores in the target's units.
"""

import argparse
import json
import sys
import time

import numpy as np
from uci_splits import splits

import probjax as pj
from probjax.sklearn import BayesianRegressor


def scores(seen, held_out, steps):
    model = BayesianRegressor(random_state=0, num_steps=steps).fit(seen[:, :-1], seen[:, -1])
    x, y = held_out[:, :-1], held_out[:, -1]
    distribution = model.predict_distribution(x)
    log_density = np.asarray(distribution.log_prob(y), float)
    known = {row.tobytes() for row in seen[:, :-1]}
    is_new = [row.tobytes() not in known for row in x]
    return {
        "log_likelihood": log_density.mean(),
        "log_likelihood_new_rows": log_density[is_new].mean() if any(is_new) else np.nan,
        "rmse": np.sqrt(np.mean((model.predict(x) - y) ** 2)),
        "coverage_95": float(pj.metrics.interval_coverage(distribution, y, level=0.95)),
    }


def summary(by_split):
    """Means and standard errors over the splits. JSON has no NaN, so that becomes None."""
    figures = {}
    for name in by_split[0]:
        values = np.array([split[name] for split in by_split])
        figures[name] = values.mean()
        figures[f"{name}_se"] = values.std(ddof=1) / np.sqrt(len(values))
    return {name: float(f"{x:.7g}") if np.isfinite(x) else None for name, x in figures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", help="a text file of numbers separated by white space")
    parser.add_argument("--splits", type=int, default=20, help="use only the first few")
    parser.add_argument("--steps", type=int, help="of each chain; by default the estimator's")
    parser.add_argument(
        "--validation",
        action="store_true",
        help="score 12%% of the training rows, not the test rows",
    )
    args, start, by_split = parser.parse_args(), time.perf_counter(), []
    if args.splits < 2:
        parser.error(f"--splits must be at least 2, got {args.splits}")
    try:
        table = np.loadtxt(args.table, ndmin=2)
        print(f"{len(table)} rows of {table.shape[1] - 1} inputs, {args.splits} splits", flush=True)
        for i, (seen, held_out) in enumerate(splits(table, args.splits, args.validation), 1):
            by_split.append(scores(seen, held_out, args.steps))
            print(f"split {i}: log-likelihood {by_split[-1]['log_likelihood']:.2f}", flush=True)
    except (OSError, ValueError) as error:
        sys.exit(f"{args.table}: {error}")
    print(json.dumps(summary(by_split) | {"seconds": round(time.perf_counter() - start)}))


if __name__ == "__main__":
    main()

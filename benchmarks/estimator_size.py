"""Time and peak memory of `BayesianRegressor` on Friedman's first problem, whose noise is 1."""

import argparse
import resource
import time

from sklearn.datasets import make_friedman1

from probjax.sklearn import BayesianRegressor


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, help="to fit; 1,000 more are scored")
    rows = parser.parse_args().rows
    x, y = make_friedman1(rows + 1000, 10, noise=1, random_state=0)
    start = time.perf_counter()
    model = BayesianRegressor(random_state=0).fit(x[:rows], y[:rows])
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    error = (model.predict(x[rows:]) - y[rows:]).std()
    print(f"fit in {seconds:.0f} s and {peak // 1024} MB; standard deviation of errors {error:.2f}")


if __name__ == "__main__":
    main()

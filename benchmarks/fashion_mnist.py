"""Test accuracy and NLL of a Bayesian 784-256-256-10 network after 10 epochs at kl_weight=1.

Target: accuracy of at least 85.5% and NLL of at most 0.42, in about 2 minutes or less.
"""

import argparse
import time

import jax
from common import hardware, print_table
from network import bayesian_mlp, fit

import probjax as pj

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--root", help="a folder with the data set's files")
parser.add_argument("--seeds", type=int, default=1)
parser.add_argument("--init-scale", type=float, nargs="*", default=[1e-3])
parser.add_argument("--estimator", default="weights")
args = parser.parse_args()

train, (x_test, y_test) = pj.data.fashion_mnist(args.root)
rows = []
for init_scale in args.init_scale:
    for seed in range(args.seeds):
        start = time.perf_counter()
        model = bayesian_mlp(seed, init_scale=init_scale, estimator=args.estimator)
        result = fit(model, train, epochs=10, seed=seed)
        p = pj.predict(result.model, x_test, pj.likelihoods.categorical, key=jax.random.key(seed))
        rows.append(
            [
                init_scale,
                seed,
                f"{pj.metrics.accuracy(p.distribution, y_test):.1%}",
                f"{pj.metrics.nll(p.distribution, y_test):.3f}",
                f"{pj.metrics.calibration_error(p.distribution, y_test):.3f}",
                f"{p.epistemic.mean():.3f}",
                f"{result.history['weight_kl'][-1]:.1f}",
                f"{time.perf_counter() - start:.0f} s",
            ]
        )
print(hardware())
header = ["Accuracy", "NLL", "Calibration error", "Epistemic", "KL per row", "Time, all in"]
print_table(["init_scale", "Seed", *header], rows)

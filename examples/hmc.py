"""Samples a Bayesian neural network's posterior by Markov chain Monte Carlo: NUTS and MCLMC.

Compares their posterior predictives with those of mean-field variational inference and the
linearized Laplace approximation.
"""

import argparse
import functools

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

NOISE = 0.15


def likelihood(mean):
    return pj.Normal(mean, NOISE)


def curve_with_a_gap(rng, count):
    x = rng.uniform(1, 3, (count, 1)) * rng.choice([-1, 1], (count, 1))
    return x, np.sin(1.5 * x) + NOISE * rng.normal(size=x.shape)


def train(model, data, key, steps):
    optimizer = optax.adam(optax.cosine_decay_schedule(0.03, steps))
    objective = pj.elbo(likelihood, kl_weight=pj.kl_warmup(steps // 3))
    options = {"key": key, "optimizer": optimizer, "epochs": steps, "progress": False}
    return pj.fit(model, objective, data, **options).model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000, help="scales the work of every method")
    parser.add_argument("--output", default="hmc.png", help="where to save the picture")
    args = parser.parse_args()

    rng, rngs, key = np.random.default_rng(0), nnx.Rngs(0), jax.random.key(0)
    data, (x_test, y_test) = curve_with_a_gap(rng, 64), curve_with_a_gap(rng, 200)
    plain = nnx.Sequential(nnx.Linear(1, 16, rngs=rngs), nnx.tanh, nnx.Linear(16, 1, rngs=rngs))

    variational = train(pj.nn.bayesianize(plain, init_scale=0.01), data, key, 3 * args.steps)
    trained = train(plain, data, key, 3 * args.steps)
    laplace = pj.laplace_posterior(trained, data, likelihood)

    sample = functools.partial(pj.mcmc_posterior, plain, data, likelihood, key=key, num_chains=4)
    models = {
        "NUTS": sample(method="nuts", num_steps=args.steps // 2),
        "MCLMC": sample(num_steps=12 * args.steps),
        "variational": variational,
        "Laplace": laplace,
    }
    grid = np.linspace(-5, 5, 200)[:, None]
    figure, axes = plt.subplots(1, 4, figsize=(13, 3.3), sharey=True, layout="constrained")
    print("             NLL  95% coverage  epistemic sd: on the data, in the gap, beyond")
    for ax, (name, model) in zip(axes, models.items(), strict=True):
        test, curve = (
            pj.predict(model, x, likelihood, key=key, num_samples=args.steps)
            for x in (x_test, grid)
        )
        nll = pj.metrics.nll(test.distribution, y_test)
        coverage = pj.metrics.interval_coverage(test.distribution, y_test)
        spreads = test.epistemic, curve.epistemic[abs(grid) < 0.5], curve.epistemic[abs(grid) > 4]
        print(
            f"{name:11} {nll:6.3f} {coverage:8.3f}", *(f"{v.mean() ** 0.5:13.3f}" for v in spreads)
        )
        pj.plot.predictive(grid, curve, ax=ax).set(title=name, xlabel="x", ylim=(-3, 3))
        ax.plot(*data, "k.", markersize=3)
    figure.savefig(args.output, dpi=90)


if __name__ == "__main__":
    main()

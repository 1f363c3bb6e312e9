"""Fits a normalizing flow (a neural spline flow) to two moons, and plots its density."""

import argparse

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

NOISE = 0.15


def arcs(t):
    """For ``t`` in [-1, 1], a point on the lower moon if it is negative, else on the upper one."""
    angle = np.pi * np.abs(t)
    upper = np.stack([1.5 * np.cos(angle) - 0.75, 1.5 * np.sin(angle) - 0.4], 1)
    return np.sign(t)[:, None] * upper


def moons(rng, count):
    return rng.normal(arcs(rng.uniform(-1, 1, count)), NOISE).astype(np.float32)


def true_density(count=400):
    centres = arcs((np.arange(count) + 0.5) / count * 2 - 1)
    blobs = pj.Independent(pj.Normal(centres, NOISE), 1)
    return pj.MixtureSameFamily(pj.Categorical(logits=np.zeros(count)), blobs)


def save_picture(path, d, x):
    across, up = np.linspace(-3, 3, 240), np.linspace(-2, 2, 160)
    density = d.prob(np.stack(np.meshgrid(across, up), -1))
    _, axes = plt.subplots(1, 3, figsize=(10, 2.6), sharex=True, sharey=True, layout="constrained")
    axes[0].plot(*x.T, ".", markersize=1.5)
    axes[1].imshow(density, extent=(-3, 3, -2, 2), origin="lower", cmap="Blues")
    axes[2].plot(*d.sample(jax.random.key(2), len(x)).T, ".", markersize=1.5)
    for ax, title in zip(axes, ["Held-out data", "Density of the flow", "Draws"], strict=True):
        ax.set(title=title, xlim=(-3, 3), ylim=(-2, 2), aspect="equal")
    plt.savefig(path, dpi=90)
    plt.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--output", default="flow.png", help="where to save the picture")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    x, x_test = moons(rng, 100 * 200), moons(rng, 3000)
    result = pj.fit(
        pj.nn.CouplingFlow(2, transform="spline", num_layers=4, rngs=nnx.Rngs(0)),
        pj.maximum_likelihood(),
        x,
        key=jax.random.key(1),
        optimizer=optax.adam(optax.cosine_decay_schedule(3e-3, 100 * args.epochs)),
        epochs=args.epochs,
        batch_size=200,
    )
    d = result.model.distribution()

    print(f"held-out log-likelihood  {d.log_prob(x_test).mean():.3f}")
    print(f"of the true density      {true_density().log_prob(x_test).mean():.3f}")
    save_picture(args.output, d, x_test)
    print(f"saved {args.output}")


if __name__ == "__main__":
    main()

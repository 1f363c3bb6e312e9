"""Learns a latent state-space model of noisy oscillations, and plots its forecast bands.

The transition is a Bayesian linear map plus process noise, and observations add more noise. A GRU
reads the sequence backwards as the inference network (Krishnan, Shalit and Sontag 2017).
"""

import argparse

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

SEEN, AHEAD, LATENT, HIDDEN = 40, 30, 2, 16


def oscillations(rng, count, steps):
    """The real part of a point that turns, shrinks and is kicked, with noise on top."""
    z, path = rng.normal(size=(count, 2)) @ [1, 1j], []
    for _ in range(steps):
        z = 0.99 * np.exp(0.4j) * z + 0.1 * rng.normal(size=(count, 2)) @ [1, 1j]
        path.append(rng.normal(z.real, 0.2))
    return np.stack(path, 1)[..., None].astype(np.float32)


class StateSpace(nnx.Module):
    """Its sequences are time-major: (time, batch, 1)."""

    def __init__(self, rngs):
        still = {"kernel_init": nnx.initializers.zeros, "rngs": rngs}  # So that no state blows up.
        self.drift = pj.nn.bayesianize(nnx.Linear(LATENT, LATENT, use_bias=False, **still))
        self.emit = nnx.Linear(LATENT, 1, rngs=rngs)
        self.log_kick, self.log_noise = nnx.Param(jnp.array(-1.0)), nnx.Param(jnp.array(-1.0))
        self.reader = nnx.GRUCell(1, HIDDEN, rngs=rngs)
        self.start = nnx.Linear(HIDDEN, 2 * LATENT, rngs=rngs)
        self.correct = nnx.Linear(HIDDEN + LATENT, 2 * LATENT, **still)

    def transition(self, z, key):
        change, losses = self.drift(z, key=key)
        return pj.Normal(z + 0.3 * change, jnp.exp(self.log_kick[...])), losses

    def observation(self, z):
        return pj.Normal(self.emit(z), jnp.exp(self.log_noise[...]))

    def posterior_step(self, z, future, *, key):
        weights_key, key = jax.random.split(key)
        p, losses = self.transition(z, weights_key)
        shift, narrowing = jnp.split(self.correct(jnp.concatenate([future, z], -1)), 2, -1)
        q = pj.Normal(p.loc + p.scale * shift, p.scale * nnx.sigmoid(narrowing))
        return q.sample(key), losses | {"kl": pj.kl_divergence(q, p).sum(-1)}

    def prior_step(self, z, _, *, key):
        weights_key, key = jax.random.split(key)
        return self.transition(z, weights_key)[0].sample(key)

    def infer(self, y, key, padding=None):
        """A draw of all the states given ``y``, the last of them, and their KLs."""
        blank = jnp.zeros((y.shape[1], HIDDEN))
        futures, whole = pj.nn.recurrent(self.reader, None, blank, y, padding=padding, reverse=True)
        start_key, key = jax.random.split(key)
        loc, log_scale = jnp.split(self.start(whole), 2, -1)
        q = pj.Normal(loc, jnp.exp(log_scale))
        (states, last), losses = pj.nn.recurrent(
            self.posterior_step, None, q.sample(start_key), futures, key=key, padding=padding
        )
        start_kl = pj.kl_divergence(q, pj.Normal()).sum(-1)
        return states, last, losses | {"start_kl": start_kl}

    def forecast(self, y, key):
        """One draw of the observations that follow ``y``."""
        keys = jax.random.split(key, 3)
        last = self.infer(y, keys[0])[1]
        (states, _), _ = pj.nn.recurrent(
            self.prior_step, None, last, None, key=keys[1], length=AHEAD
        )
        return self.observation(states).sample(keys[2])


def negative_elbo(model, batch, *, key, context):
    y, padding = (part.swapaxes(0, 1) for part in batch)
    states, _, losses = model.infer(y, key, padding)
    nll = jnp.where(padding, 0, -model.observation(states).log_prob(y)[..., 0]).sum(0)
    return pj.total_loss(losses | {"nll": nll}, dataset_size=context.dataset_size), {}


def save_picture(path, y, draws):
    figure, axes = plt.subplots(3, figsize=(7, 5), sharex=True, layout="constrained")
    ahead = np.arange(SEEN, SEEN + AHEAD)
    for i, ax in enumerate(axes):
        for share in (0.9, 0.5):
            band = np.quantile(draws[..., i], [(1 - share) / 2, (1 + share) / 2], 0)
            style = {"color": "C0", "alpha": 1.1 - share, "linewidth": 0}
            ax.fill_between(ahead, *band, label=f"{share:.0%} band", **style)
        ax.plot(y[:SEEN, i], "k.-", markersize=4, linewidth=0.6, label="seen")
        ax.plot(ahead, y[SEEN:, i], ".", color="C1", markersize=5, label="held out")
        ax.set(ylabel="y")
    axes[-1].set(xlabel="step")
    handles = axes[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=90)
    plt.close(figure)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--output", default="state_space.png", help="where to save the picture")
    args = parser.parse_args()

    rng = np.random.default_rng(0)
    lengths = rng.integers(SEEN // 2, SEEN + 1, (1024, 1))
    data = oscillations(rng, len(lengths), SEEN), np.arange(SEEN) >= lengths
    rate = optax.cosine_decay_schedule(0.02, 32 * args.epochs)
    model = pj.fit(
        StateSpace(nnx.Rngs(0)),
        negative_elbo,
        data,
        key=jax.random.key(1),
        optimizer=optax.chain(optax.clip_by_global_norm(10), optax.adam(rate)),
        epochs=args.epochs,
        batch_size=32,
    ).model

    y = oscillations(rng, 200, SEEN + AHEAD).swapaxes(0, 1)
    keys = jax.random.split(jax.random.key(2), 400)
    draws = jax.jit(lambda: jax.lax.map(lambda key: model.forecast(y[:SEEN], key), keys))()
    y, draws = y[..., 0], np.asarray(draws[..., 0])
    low, high = np.quantile(draws, [0.05, 0.95], 0)
    held_out = y[SEEN:]
    inside = np.mean((low < held_out) & (held_out < high))
    explained = 1 - np.var(held_out - draws.mean(0)) / np.var(held_out)
    print(f"held-out points in the 90% band: {inside:.3f}; variance explained: {explained:.3f}")
    save_picture(args.output, y, draws)


if __name__ == "__main__":
    main()

"""Small Flax models of many kinds, each with an input."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


TOKENS = np.arange(12).reshape(4, 3) % 5


class Tied(nnx.Module):
    """Reads out through its own embedding, and uses one layer twice."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(5, 4, rngs=rngs)
        self.first = self.second = nnx.Linear(4, 4, rngs=rngs)
        self.readout = self.embed.embedding

    def __call__(self, tokens):
        return self.second(jnp.tanh(self.first(self.embed(tokens)))) @ self.readout[...].T


def mlp(rngs, outputs=2):
    return nnx.Sequential(
        nnx.Linear(3, 8, rngs=rngs), jax.nn.relu, nnx.Linear(8, outputs, rngs=rngs)
    )


def normalised(rngs, momentum=0.9):
    """Batch normalisation first, so that its statistics depend on the data alone."""
    return nnx.Sequential(
        nnx.BatchNorm(3, momentum=momentum, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(3, 2, rngs=rngs),
    )


MODELS = {
    "Linear": (lambda r: nnx.Linear(3, 2, rngs=r), normal(4, 3)),
    "Conv": (lambda r: nnx.Conv(2, 3, (3, 1), rngs=r), normal(4, 5, 6, 2)),
    "Embed": (lambda r: nnx.Embed(5, 2, rngs=r), TOKENS),
    "attention": (lambda r: nnx.MultiHeadAttention(2, 4, decode=False, rngs=r), normal(4, 3, 4)),
    "LayerNorm": (lambda r: nnx.LayerNorm(3, rngs=r), normal(4, 3)),
    "BatchNorm and Dropout": (normalised, normal(4, 3)),
    "LSTM": (lambda r: nnx.RNN(nnx.LSTMCell(3, 2, rngs=r)), normal(4, 5, 3)),
    "tied": (Tied, TOKENS),
}

"""Time of a step of `fit(trainable="head")`, in plain forward passes of the whole network.

Target: at most 1.2. The two alternate, and the fastest of each counts. The step includes
shuffling, batching and Adam. A Bayesian head adds the cost of its draws, its KL and its scales.
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
from common import hardware, print_table
from flax import nnx

import probjax as pj

BATCH, STEPS, EPOCHS, CLASSES = 32, 24, 6, 10


class Classifier(nnx.Module):
    def __init__(self, body, features, rngs):
        self.body, self.head = nnx.Sequential(*body), nnx.Linear(features, CLASSES, rngs=rngs)

    def __call__(self, x):
        x = self.body(x)
        return self.head(x.reshape(len(x), -1, x.shape[-1]).mean(1))


def perceptron(rngs, dtype=jnp.float32):
    layers = [nnx.Linear(1024, 1024, param_dtype=dtype, rngs=rngs) for _ in range(4)]
    return [part for layer in layers for part in (layer, nnx.relu)], (1024,), 1024


def convolutions(rngs):
    body = []
    for inputs in (3, 32, 32):
        body += nnx.Conv(inputs, 32, (3, 3), rngs=rngs), nnx.BatchNorm(32, rngs=rngs), nnx.relu
    return body, (24, 24, 3), 32


def attention(rngs):
    body = []
    for _ in range(2):
        heads = nnx.MultiHeadAttention(4, 128, decode=False, rngs=rngs)
        body += heads, nnx.LayerNorm(128, rngs=rngs), nnx.Linear(128, 128, rngs=rngs), nnx.gelu
    return body, (32, 128), 128


CASES = {
    "Perceptron, 4 million weights": perceptron,
    "The same in bfloat16": lambda rngs: perceptron(rngs, jnp.bfloat16),
    "Convolutions with batch normalization": convolutions,
    "Attention": attention,
}


def measure(build, is_bayesian):
    """The seconds of a forward pass and of a step."""
    rngs, rng = nnx.Rngs(0), np.random.default_rng(0)
    body, shape, features = build(rngs)
    model = Classifier(body, features, rngs)
    model.eval()
    x = rng.standard_normal((BATCH * STEPS, *shape), np.float32)
    y = rng.integers(CLASSES, size=len(x))
    graphdef, state = nnx.split(model)
    forward = jax.jit(lambda state, x: nnx.merge(graphdef, state)(x))
    batches, marks = jax.device_put(np.split(x, STEPS)), []

    def run_forward(_):
        marks.append(time.perf_counter())
        jax.block_until_ready([forward(state, batch) for batch in batches])
        marks.append(time.perf_counter())

    model = pj.nn.bayesianize(model, select="head") if is_bayesian else model
    objective = pj.elbo(pj.likelihoods.categorical)
    options = {"key": jax.random.key(0), "epochs": EPOCHS, "batch_size": BATCH, "progress": False}
    pj.fit(model, objective, (x, y), trainable="head", callback=run_forward, **options)
    seconds = np.diff(marks) / STEPS
    return seconds[::2].min(), seconds[1::2].min()


if __name__ == "__main__":
    rows = []
    for name, build in CASES.items():
        times = [measure(build, is_bayesian) for is_bayesian in (False, True)]
        ratios = (f"{step / forward:.2f}" for forward, step in times)
        rows.append([name, f"{1000 * times[0][0]:.1f}", *ratios])
    print(hardware())
    print_table(["Frozen body", "Forward pass, ms", "Plain head", "Bayesian head"], rows)

"""Fits a curve with a gap in its data, and compares moment propagation with 1,000 samples."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import optax
from flax import nnx

import probjax as pj

rng, rngs = np.random.default_rng(0), nnx.Rngs(0)
x = np.concatenate([rng.uniform(-3, -1, 48), rng.uniform(1, 3, 48)])[:, None]
y = np.sin(1.5 * x) + 0.15 * rng.normal(size=x.shape)

plain = nnx.Sequential(
    nnx.Linear(1, 24, rngs=rngs),
    nnx.relu,
    nnx.Linear(24, 24, rngs=rngs),
    nnx.relu,
    nnx.Linear(24, 1, rngs=rngs),
)
# Training by moment propagation has no sampling noise.
objective = pj.elbo(lambda mean: pj.Normal(mean, 0.15), method="moments", kl_weight=0.1)
model = pj.nn.bayesianize(plain, init_scale=0.03)
options = {"optimizer": optax.adam(0.01), "epochs": 600, "progress": False}
model = pj.fit(model, objective, (x, y), key=jax.random.key(0), **options).model

grid = np.linspace(-5, 5, 200)[:, None]
curve = model.moments(grid)[0][:, 0]
keys = jax.random.split(jax.random.key(1), 1000)
samples = jax.jit(jax.vmap(lambda key: model(grid, key=key)[0][:, 0]))(keys)
error = np.median(abs(curve.stddev() / samples.std(0) - 1))
print(f"median difference of the standard deviations: {error:.3f}")

figure, axes = plt.subplots(figsize=(6.4, 3.4), layout="constrained")
axes.plot(grid, samples.T, color="C0", alpha=0.015, linewidth=1)
axes.plot([], [], color="C0", label="1,000 samples")
axes.plot(grid, curve.mu, color="C1", label="one pass: mean ± 2 standard deviations")
axes.plot(grid, np.stack([curve.mu + k * curve.stddev() for k in (-2, 2)], 1), "--", color="C1")
axes.plot(x, y, "k.", markersize=3, label="data")
axes.set(xlabel="x", ylabel="y", xlim=(-5, 5))
axes.legend(frameon=False, loc="lower left")
figure.savefig("one_pass.png", dpi=90)

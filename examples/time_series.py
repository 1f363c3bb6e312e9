"""Fits a structural time-series model by the Kalman filter, fills a gap, and forecasts.

The series is a wandering level with a fixed slope, plus a yearly cycle of months, plus noise.
"""

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import probjax as pj

SEEN, AHEAD, ANGLE = 144, 36, 2 * np.pi / 12

rng, months = np.random.default_rng(0), np.arange(SEEN + AHEAD)
level = 20 + np.cumsum(0.05 + 0.2 * rng.normal(size=months.size))
series = level + 2 * np.sin(ANGLE * months) + 0.5 * rng.normal(size=months.size)
data = np.where((months >= 60) & (months < 84), np.nan, series)[:SEEN]
mask = ~np.isnan(data)

# The state is the level, the slope, and a point that turns once a year.
cos, sin = np.cos(ANGLE), np.sin(ANGLE)
transition = np.array([[1, 1, 0, 0], [0, 1, 0, 0], [0, 0, cos, sin], [0, 0, -sin, cos]])
reading = np.array([1.0, 0.0, 1.0, 0.0])


def model(log_scales):
    wander, noise = jnp.exp(log_scales)
    return pj.LinearGaussianStateSpace(
        SEEN,
        transition_matrix=transition,
        transition_noise=pj.MultivariateNormalDiag(0.0, [wander]),
        selection_matrix=[[1], [0], [0], [0]],  # Only the level has noise.
        observation_matrix=reading[None],
        observation_noise=pj.MultivariateNormalDiag(0.0, [noise]),
        initial=pj.MultivariateNormalDiag(0.0, [100.0] * 4),
        mask=mask,
    )


optimizer = optax.adam(0.1)


@jax.jit
def step(log_scales, state):
    gradient = jax.grad(lambda p: -model(p).log_prob(data))(log_scales)
    updates, state = optimizer.update(gradient, state)
    return log_scales + updates, state


@jax.jit
def predict(log_scales):
    fitted = model(log_scales)
    states, future = fitted.smooth(data), fitted.forecast(data, AHEAD)
    signal = states.mean() @ reading, jnp.sqrt(reading @ states.covariance() @ reading)
    return signal, (future.mean()[:, 0], future.stddev()[:, 0])


log_scales = jnp.zeros(2)
state = optimizer.init(log_scales)
for _ in range(150):
    log_scales, state = step(log_scales, state)
signal, forecast = jax.device_get(predict(log_scales))
print("scales of the level and the noise: {:.2f} {:.2f}".format(*np.exp(log_scales)))
inside = abs(series[SEEN:] - forecast[0]) < 2 * forecast[1]
print(f"share of the future inside the band: {inside.mean():.2f}")

figure, axes = plt.subplots(figsize=(7.2, 3.2), layout="constrained")
bands = {"smoothed signal": (months[:SEEN], *signal), "forecast": (months[SEEN:], *forecast)}
for name, (x, mean, stddev) in bands.items():
    axes.plot(x, mean, linewidth=1)
    axes.fill_between(x, mean - 2 * stddev, mean + 2 * stddev, alpha=0.3, label=f"{name} ± 2 sd")
hidden = np.append(~mask, np.ones(AHEAD, bool))
axes.plot(months[~hidden], series[~hidden], "k.", markersize=3, label="data")
axes.plot(months[hidden], series[hidden], "kx", markersize=3, label="held out")
axes.set(xlabel="month")
axes.legend(frameon=False, loc="upper left", ncols=2)
figure.savefig("time_series.png", dpi=90)

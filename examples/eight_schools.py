"""Eight schools (Rubin 1981): a hierarchical model, sampled by BlackJAX's NUTS."""

import blackjax
import jax
import numpy as np

import probjax as pj

effect, error = [28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]
model = pj.JointNamed(
    {
        "mu": pj.Normal(0.0, 5.0),
        "tau": pj.HalfCauchy(5.0),
        "z": pj.Normal(np.zeros(8), 1.0),
        "theta": lambda mu, tau, z: pj.Deterministic(mu + tau * z),
        "effect": lambda theta: pj.Normal(theta, error),
    }
)
posterior = model.condition(effect=effect)

warmup_key, key = jax.random.split(jax.random.key(0))
warmup = blackjax.window_adaptation(blackjax.nuts, posterior, target_acceptance_rate=0.9)
(state, settings), _ = warmup.run(warmup_key, posterior.position, 1000)
nuts = blackjax.nuts(posterior, **settings)
_, (states, info) = blackjax.util.run_inference_algorithm(key, nuts, 10_000, initial_state=state)
draws = posterior.constrain(states.position)

print(f"{info.is_divergent.sum()} draws diverged")
columns = {"mu": draws["mu"], "tau": draws["tau"]}
columns |= {f"theta[{i}]": x for i, x in enumerate(np.transpose(draws["theta"]))}
for name, x in columns.items():
    print(f"{name:8} {np.mean(x):5.2f} ± {np.std(x):.2f}")

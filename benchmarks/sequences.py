"""Times the sequence models beside dynamax: `python benchmarks/sequences.py [PATTERN]`.

Both libraries start from the same raw parameters and data, under `jit`, and must agree.
"""

import re
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
from common import hardware, print_table
from dynamax.hidden_markov_model import inference as hmm
from dynamax.linear_gaussian_ssm import inference as lgssm

import probjax as pj

STEPS, ROUNDS = 2000, 25
RNG = np.random.default_rng(0)


def hidden_markov(states, batch=(), zeros=False):
    """Our functions and dynamax's by name, and their arguments."""
    logits = RNG.normal(size=(states, states)) + 3 * np.eye(states)
    if zeros:
        logits[np.roll(np.eye(states, dtype=bool), 2, 1)] = -np.inf
    initial = np.full(states, 1 / states, np.float32)

    def ours(p):
        parts = pj.Categorical(probs=initial), pj.Categorical(logits=p[0]), pj.Normal(p[1], 1.0)
        return pj.HiddenMarkovModel(*parts, STEPS)

    def theirs(algorithm):
        def run(p, x):
            evidence = jax.scipy.stats.norm.logpdf(x[:, None], p[1])
            return algorithm(initial, jax.nn.softmax(p[0]), evidence)

        return jax.vmap(run, (None, 0)) if batch else run

    pairs = {
        "log_prob": (
            lambda p, x: ours(p).log_prob(x),
            theirs(lambda *a: hmm.hmm_filter(*a).marginal_loglik),
        ),
        "filter": (
            lambda p, x: ours(p).filter(x).probs,
            theirs(lambda *a: hmm.hmm_filter(*a).filtered_probs),
        ),
        "smoother": (
            lambda p, x: ours(p).smooth(x).probs,
            theirs(lambda *a: hmm.hmm_smoother(*a).smoothed_probs),
        ),
        "Viterbi": (lambda p, x: ours(p).posterior_mode(x), theirs(hmm.hmm_posterior_mode)),
    }
    return pairs, ((logits, np.linspace(-2, 2, states)), RNG.normal(size=(*batch, STEPS)))


def state_space(n, m, batch=(), varying=False):
    f = 0.95 * np.linalg.qr(RNG.normal(size=(n, n)))[0]
    h = RNG.normal(size=(STEPS, m, n) if varying else (m, n))

    def ours(p):
        f, q, h, r = p
        noises = (pj.MultivariateNormalDiag(0.0, scale) for scale in (q, r, jnp.ones(n)))
        names = ["observation_matrix"] * varying
        return pj.LinearGaussianStateSpace(STEPS, f, next(noises), h, *noises, time_varying=names)

    def theirs(algorithm, *fields):
        def run(p, x):
            f, q, h, r = p
            matrices = jnp.eye(n), f, jnp.diag(q**2), h, jnp.diag(r**2)
            result = algorithm(lgssm.make_lgssm_params(jnp.zeros(n), *matrices), x)
            return [getattr(result, name) for name in fields]

        return jax.vmap(run, (None, 0)) if batch else run

    def moments(d):
        return [d.mean(), d.covariance()]

    pairs = {
        "log_prob": (
            lambda p, x: [ours(p).log_prob(x)],
            theirs(lgssm.lgssm_filter, "marginal_loglik"),
        ),
        "filter": (
            lambda p, x: moments(ours(p).filter(x)),
            theirs(lgssm.lgssm_filter, "filtered_means", "filtered_covariances"),
        ),
        "smoother": (
            lambda p, x: moments(ours(p).smooth(x)),
            theirs(lgssm.lgssm_smoother, "smoothed_means", "smoothed_covariances"),
        ),
    }
    return pairs, ((f, np.full(n, 0.5), h, np.ones(m)), RNG.normal(size=(*batch, STEPS, m)))


CASES = {
    "HMM, 4 states": lambda: hidden_markov(4),
    "HMM, 64 states": lambda: hidden_markov(64),
    "HMM, 8 states, 32 series": lambda: hidden_markov(8, (32,)),
    "HMM, 16 states, zero transitions": lambda: hidden_markov(16, zeros=True),
    "Kalman, 4 by 2": lambda: state_space(4, 2),
    "Kalman, 16 by 8": lambda: state_space(16, 8),
    "Kalman, 4 by 2, 32 series": lambda: state_space(4, 2, (32,)),
    "Kalman, 4 by 2, time-varying": lambda: state_space(4, 2, varying=True),
}


def compare(functions, arguments):
    """The fastest of alternating calls, in ms."""
    functions, arguments = [jax.jit(f) for f in functions], jax.device_put(arguments)
    for a, b in zip(*(jax.tree.leaves(f(*arguments)) for f in functions), strict=True):
        assert np.isclose(a, b, atol=2e-3 * np.abs(b).max()).mean() > 0.99
    times = np.empty((ROUNDS, 2))
    for i, j in np.ndindex(times.shape):
        start = time.perf_counter()
        jax.block_until_ready(functions[j](*arguments))
        times[i, j] = time.perf_counter() - start
    return 1e3 * times.min(0)


def gradient(f):
    return jax.grad(lambda p, x: jnp.sum(jnp.asarray(f(p, x))))


def main(pattern=""):
    columns, rows = ["log_prob", "gradient", "filter", "smoother", "Viterbi"], []
    for case, make in CASES.items():
        pairs, arguments = make()
        pairs["gradient"] = map(gradient, pairs["log_prob"])
        wanted = [name for name in pairs if re.search(pattern, f"{case}: {name}")]
        times = {name: compare(pairs[name], arguments) for name in wanted}
        cells = {name: f"{ours:.2f} ({ours / peer:.2f})" for name, (ours, peer) in times.items()}
        rows += [[case, *(cells.get(name, "") for name in columns)]] * bool(cells)
    print(f"ms for {STEPS} steps (and the ratio to dynamax); {hardware()}\n")
    print_table(["Model", *columns], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The peers' versions of the families in `tests/distributions/cases.py`, from the same parameters.

Run as a script, it evaluates one peer at saved points, in a process of its own.
"""

import contextlib
import importlib
import json
import sys

import numpy as np

_SAME_ORDER = """Normal Laplace Cauchy StudentT Gumbel Uniform HalfNormal LogNormal Exponential
Gamma Chi2 InverseGamma Beta Kumaraswamy Poisson"""


def common(module):
    return {name: getattr(module, name) for name in _SAME_ORDER.split()} | {
        "Bernoulli": lambda p: module.Bernoulli(probs=p),
        "Binomial": lambda n, p: module.Binomial(n, probs=p),
        "Geometric": lambda p: module.Geometric(probs=p),
    }


def numpyro():
    import jax.numpy as jnp
    import numpyro.distributions as d

    same = """HalfCauchy Weibull Pareto Logistic LogUniform AsymmetricLaplace BetaProportion
    Gompertz Levy Dagum SoftLaplace NegativeBinomial2"""
    families = common(d) | {name: getattr(d, name) for name in same.split()}
    families["NegativeBinomial"] = d.NegativeBinomialLogits
    return families, jnp.float32, "icdf"


def tfp():
    import jax.numpy as jnp
    from tensorflow_probability.substrates.jax import distributions as d

    same = """Logistic InverseGaussian Triangular GeneralizedNormal GeneralizedPareto
    GeneralizedExtremeValue LogLogistic LogitNormal JohnsonSU ExponentiallyModifiedGaussian Skellam
    Zipf"""
    families = common(d) | {name: getattr(d, name) for name in same.split()}
    families |= {
        "HalfCauchy": lambda scale: d.HalfCauchy(0.0, scale),
        "HalfStudentT": lambda df, scale: d.HalfStudentT(df, 0.0, scale),
        "Weibull": lambda scale, k: d.Weibull(k, scale),
        "Pareto": lambda scale, alpha: d.Pareto(alpha, scale),
        "NegativeBinomial": lambda r, t: d.NegativeBinomial(r, logits=t),
        "ContinuousBernoulli": lambda t: d.ContinuousBernoulli(logits=t),
    }
    return families, jnp.float32, "quantile"


def pytorch():
    import torch
    import torch.distributions as d

    d.Distribution.set_default_validate_args(False)
    same = "HalfCauchy Weibull Pareto FisherSnedecor GeneralizedPareto"
    families = common(d) | {name: getattr(d, name) for name in same.split()}
    families |= {
        "NegativeBinomial": lambda r, t: d.NegativeBinomial(r, logits=t),
        "ContinuousBernoulli": lambda t: d.ContinuousBernoulli(logits=t),
    }
    return families, lambda x: torch.tensor(x, dtype=torch.float32), "icdf"


PEERS = {"NumPyro": numpyro, "TFP": tfp, "PyTorch": pytorch}


def evaluate(peer, source, target):
    """Saves the peer's results at the points in ``source``, for the methods that it has."""
    families, convert, quantile = PEERS[peer]()
    run = (lambda f: f) if peer == "PyTorch" else importlib.import_module("jax").jit
    results = {}
    for name, columns in np.load(source).items():
        *params, p, x = map(convert, columns)
        for method, theirs, at in [
            ("log_prob", "log_prob", x),
            ("cdf", "cdf", x),
            ("icdf", quantile, p),
        ]:

            def call(params, at, name=name, theirs=theirs):
                return getattr(families[name](*params), theirs)(at)

            # NumPyro leaves some quantiles to a TFP that may be missing.
            with contextlib.suppress(KeyError, NotImplementedError, ImportError):
                results[f"{name} {method}"] = np.asarray(run(call)(params, at))
    np.savez(target, **results)


if __name__ == "__main__":
    evaluate(*sys.argv[1:])
    print(json.dumps("done"))

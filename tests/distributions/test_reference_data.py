"""Reference values that live beside the checkout, in `../shared`. Skipped where they are absent."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import probjax as pj

SHARED = Path(__file__).parents[3] / "shared"


def load(path):
    return json.loads((SHARED / path).read_text()) if (SHARED / path).exists() else []


def number(x):
    return (
        [number(item) for item in x]
        if isinstance(x, list)
        else float(x)
        if isinstance(x, str)
        else x
    )


def build(name, params):
    if name == "TanhNormal":
        return pj.TransformedDistribution(pj.Normal(**params), pj.bijectors.Tanh())
    if name == "NormalMixture":
        components = pj.Normal(params["loc"], params["scale"])
        return pj.MixtureSameFamily(pj.Categorical(probs=params["probs"]), components)
    return getattr(pj, name)(**params)


def evaluate(case, params, method):
    d, argument = build(case["distribution"], params), case.get("argument")
    if method == "kl":
        other = {name: number(value) for name, value in argument["params"].items()}
        return pj.kl_divergence(d, build(argument["distribution"], other))
    if not method.startswith("sample:"):
        return getattr(d, method)(*([] if argument is None else [number(argument)]))
    draws = d.sample(jax.random.key(0), 10_000)
    x = np.asarray(draws, float)
    return {
        "mean": lambda: x.mean(0),
        "var": lambda: x.var(0),
        "frac_between": lambda: ((x > argument[0]) & (x < argument[1])).mean(),
        "frac_nonfinite_log_prob": lambda: (~np.isfinite(d.log_prob(draws))).mean(),
    }[method.removeprefix("sample:")]()


HARD_CASES = load("cases/hard_cases.json")


@pytest.mark.skipif(not HARD_CASES, reason="../shared/cases is absent")
@pytest.mark.parametrize("case", HARD_CASES or [{"id": "absent"}], ids=lambda case: case["id"])
def test_hard_case(case):
    params = {name: number(value) for name, value in case["params"].items()}
    if case["method"].startswith("grad:"):
        _, method, name = case["method"].split(":")
        got = jax.grad(lambda t: evaluate(case, params | {name: t}, method))(
            jnp.array(params[name])
        )
    else:
        got = evaluate(case, params, case["method"])
    assert_allclose(got, number(case["expected"]), rtol=case["rtol"], atol=case["atol"])


# Julia's constructors, with its defaults.
JULIA = {
    "Bernoulli": lambda p=0.5: pj.Bernoulli(probs=p),
    "Beta": lambda a=1, b=None: pj.Beta(a, a if b is None else b),
    "BetaBinomial": lambda n, a, b: pj.BetaBinomial(a, b, n),
    "Binomial": lambda n=1, p=0.5: pj.Binomial(n, probs=p),
    "Cauchy": pj.Cauchy,
    "Chisq": pj.Chi2,
    "DiscreteUniform": lambda *ends: pj.DiscreteUniform(*((0, *ends) if len(ends) == 1 else ends)),
    "Exponential": lambda scale=1: pj.Exponential(1 / scale),
    "FDist": pj.FisherSnedecor,
    "Gamma": lambda a=1, scale=1: pj.Gamma(a, 1 / scale),
    "GeneralizedExtremeValue": pj.GeneralizedExtremeValue,
    "GeneralizedPareto": lambda *a: pj.GeneralizedPareto(
        *{0: (0, 1, 1), 1: (0, 1), 2: (0,), 3: ()}[len(a)], *a
    ),
    "Geometric": lambda p=0.5: pj.Geometric(probs=p),
    "Gumbel": pj.Gumbel,
    "InverseGamma": lambda a=1, scale=1: pj.InverseGamma(a, scale),
    "InverseGaussian": lambda mean=1, shape=1: pj.InverseGaussian(mean, shape),
    "Kumaraswamy": lambda a=1, b=1: pj.Kumaraswamy(a, b),
    "Laplace": pj.Laplace,
    "LogNormal": pj.LogNormal,
    "Logistic": pj.Logistic,
    "NegativeBinomial": lambda r=1, p=0.5: pj.NegativeBinomial(r, probs=1 - p),
    "Normal": pj.Normal,
    "PGeneralizedGaussian": lambda *a: pj.GeneralizedNormal(
        *{0: (0, 2**0.5, 2), 1: (0, 1), 3: ()}[len(a)], *a
    ),
    "Pareto": lambda alpha=1, scale=1: pj.Pareto(scale, alpha),
    "Poisson": lambda rate=1: pj.Poisson(rate),
    "TDist": pj.StudentT,
    "TriangularDist": lambda a, b, c=None: pj.Triangular(a, b, (a + b) / 2 if c is None else c),
    "Uniform": pj.Uniform,
    "Weibull": lambda k=1, scale=1: pj.Weibull(scale, k),
}
JULIA_CASES = [
    case
    for kind in ("continuous", "discrete")
    for case in load(f"data/distributions_jl/{kind}_test.ref.json")
]


@pytest.mark.skipif(not JULIA_CASES, reason="../shared/data/distributions_jl is absent")
@pytest.mark.parametrize("name", JULIA)
def test_agrees_with_distributions_jl(name):
    rows = [
        (JULIA[name](*map(float, re.findall(r"[^,\s]+", case["expr"][len(name) + 1 : -1]))), point)
        for case in JULIA_CASES
        if case["expr"].startswith(f"{name}(")
        for point in case["points"]
    ]
    d = jax.tree.map(lambda *leaves: np.stack(leaves), *(d for d, _ in rows))
    x, log_prob, cdf = (np.array([float(p[k]) for _, p in rows]) for k in ("x", "logpdf", "cdf"))
    got = jax.jit(lambda d, x: (d.log_prob(x), d.cdf(x)))(d, x)
    assert_allclose(got[0], log_prob, rtol=1e-4, atol=1e-4)
    assert_allclose(got[1], cdf, rtol=1e-4, atol=1e-30)

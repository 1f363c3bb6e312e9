"""How each JAX library builds the families of `density_cases.py`, all with default arguments.

Each function returns the makers by family, without its size, and the library's KL divergence.
"""

import types

import jax
import jax.numpy as jnp

_SAME_ORDER = """Normal Laplace Logistic Cauchy Gumbel LogNormal StudentT AsymmetricLaplace VonMises
Uniform LogUniform HalfNormal HalfCauchy Exponential Chi2 Gamma InverseGamma Weibull Pareto Beta
Kumaraswamy BetaBinomial Poisson DiscreteUniform OrderedLogistic Dirichlet MultivariateStudentT
LowRankMultivariateNormal MatrixNormal BetaProportion Gompertz Levy Dagum Horseshoe SoftLaplace
LogLogistic LogitNormal TwoPieceNormal ExponentiallyModifiedGaussian JohnsonSU NegativeBinomial2
Skellam Zipf ProjectedNormal PlackettLuce"""


def _common(d):
    """What most libraries spell alike. One that lacks a family raises `AttributeError` on use."""
    same = {name: lambda *p, name=name: getattr(d, name)(*p) for name in _SAME_ORDER.split()}
    return same | {
        "TruncatedNormal": lambda m, s, low, high: d.TruncatedNormal(m, s, low=low, high=high),
        "RelaxedBernoulli": lambda t, logits: d.RelaxedBernoulli(t, logits=logits),
        "Bernoulli": lambda p: d.Bernoulli(probs=p),
        "Bernoulli from logits": lambda logits: d.Bernoulli(logits=logits),
        "Binomial": lambda n, p: d.Binomial(n, probs=p),
        "Binomial from logits": lambda n, logits: d.Binomial(n, logits=logits),
        "Geometric": lambda p: d.Geometric(probs=p),
        "NegativeBinomial": lambda n, logits: d.NegativeBinomial(n, logits=logits),
        "Categorical": lambda logits: d.Categorical(logits=logits),
        "Categorical from probs": lambda p: d.Categorical(probs=p),
        "Multinomial": lambda p: d.Multinomial(20, probs=p),
        "Multinomial from logits": lambda logits: d.Multinomial(20, logits=logits),
        "DirichletMultinomial": lambda a: d.DirichletMultinomial(a, 20),
        "Mixture of normals": lambda logits, m, s: d.MixtureSameFamily(
            d.Categorical(logits=logits), d.Normal(m, s)
        ),
        "Independent Normal": lambda m, s: d.Independent(d.Normal(m, s), 1),
        "MultivariateNormal": lambda m, tril: d.MultivariateNormal(m, scale_tril=tril),
        "MultivariateNormal from covariance": lambda m, s: d.MultivariateNormal(
            m, covariance_matrix=s
        ),
        "MultivariateNormal from precision": lambda m, s: d.MultivariateNormal(
            m, precision_matrix=s
        ),
        "Wishart": lambda df, tril: d.Wishart(df, scale_tril=tril),
        "InverseWishart": lambda df, tril: d.InverseWishart(df, scale_tril=tril),
        "GaussianRandomWalk": lambda scale: d.GaussianRandomWalk(scale, 64),
        "GaussianCopula": lambda m, tril: d.GaussianCopula(d.Logistic(m), None, tril),
        "LKJCholesky": lambda a: d.LKJCholesky(4, a),
        "LKJ": lambda a: d.LKJ(4, a),
        "WishartCholesky": lambda df, tril: d.WishartCholesky(df, scale_tril=tril),
        "ZeroSumNormal": lambda s: d.ZeroSumNormal(s, (8,)),
    }


def _combinators(d, truncated, zero_inflated, sigmoid):
    return {
        "Truncated Cauchy": lambda m, s, low, high: truncated(d.Cauchy(m, s), low=low, high=high),
        "ZeroInflated Poisson": lambda rate, gate: zero_inflated(d.Poisson(rate), gate=gate),
        "Transformed Normal": lambda m, s: d.TransformedDistribution(d.Normal(m, s), sigmoid()),
        "Mixture of families": lambda logits, m, s: d.Mixture(
            d.Categorical(logits=logits), [d.Normal(m, s), d.Cauchy(m, s), d.Laplace(m, s)]
        ),
    }


def probjax():
    import probjax as pj

    own = _combinators(pj, pj.Truncated, pj.ZeroInflated, pj.bijectors.Sigmoid)
    own["TanhNormal"] = pj.TanhNormal
    own |= {
        "Hurdle Poisson": lambda rate, gate: pj.Hurdle(pj.Poisson(rate), gate=gate),
        "Folded Normal": lambda m, s: pj.Folded(pj.Normal(m, s)),
        "Quantized Logistic": lambda m, s: pj.Quantized(pj.Logistic(m, s)),
        "IntervalCensored Weibull": lambda *p: pj.IntervalCensored(pj.Weibull(*p)),
    }
    return _common(pj) | own, pj.kl_divergence


def numpyro():
    import numpyro.distributions as d

    wrappers = d.TruncatedDistribution, d.ZeroInflatedDistribution, d.transforms.SigmoidTransform
    own = _combinators(d, *wrappers) | {"NegativeBinomial": d.NegativeBinomialLogits}
    own |= {
        "Hurdle Poisson": lambda rate, gate: d.HurdlePoisson(gate, rate),
        "Folded Normal": lambda m, s: d.FoldedDistribution(d.Normal(m, s)),
        "IntervalCensored Weibull": lambda *p: d.IntervalCensoredDistribution(d.Weibull(*p), 0, 0),
    }
    return _common(d) | own, d.kl_divergence


def tfp():
    from tensorflow_probability.substrates.jax import bijectors
    from tensorflow_probability.substrates.jax import distributions as d

    return _common(d) | {
        "TanhNormal": lambda m, s: d.TransformedDistribution(d.Normal(m, s), bijectors.Tanh()),
        "HalfCauchy": lambda scale: d.HalfCauchy(0.0, scale),
        "Weibull": lambda scale, k: d.Weibull(k, scale),
        "Pareto": lambda scale, alpha: d.Pareto(alpha, scale),
        "Binomial": lambda n, p: d.Binomial(jnp.float32(n), probs=p),
        "Binomial from logits": lambda n, logits: d.Binomial(jnp.float32(n), logits=logits),
        "BetaBinomial": lambda a, b, n: d.BetaBinomial(jnp.float32(n), a, b),
        "DirichletMultinomial": lambda a: d.DirichletMultinomial(20.0, a),
        "OrderedLogistic": lambda loc, cutpoints: d.OrderedLogistic(cutpoints, loc),
        "MultivariateNormal": d.MultivariateNormalTriL,
        "MatrixNormal": lambda *_: None,
        "Wishart": d.WishartTriL,
        "Quantized Logistic": lambda m, s: d.QuantizedDistribution(d.Logistic(m, s)),
        "LKJCholesky": lambda a: d.CholeskyLKJ(4, a),
    }, d.kl_divergence


def distrax():
    import distrax as d

    own = {"MultivariateNormal": d.MultivariateNormalTri}
    return _common(d) | own, lambda p, q: p.kl_divergence(q)


def optax():
    """Its two cross-entropies, which check nothing."""
    import optax

    def scoring(loss):
        def make(logits):
            def log_prob(x):
                event = logits.shape[-1:] if loss is not optax.sigmoid_binary_cross_entropy else ()
                return -loss(jax.lax.broadcast_to_rank(logits, x.ndim + len(event)), x)

            return types.SimpleNamespace(log_prob=log_prob)

        return make

    return {
        "Categorical": scoring(optax.softmax_cross_entropy_with_integer_labels),
        "Bernoulli from logits": scoring(optax.sigmoid_binary_cross_entropy),
    }, None


LIBRARIES = {
    "probjax": probjax,
    "NumPyro": numpyro,
    "TFP": tfp,
    "Distrax": distrax,
    "Optax": optax,
}

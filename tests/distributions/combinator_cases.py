"""One moderate instance of each combinator whose values are arrays."""

import probjax as pj
from probjax.bijectors import Affine, Exp

EXAMPLES = {
    # Atoms lie at 0, which the check of derivatives does not move away from the samples.
    "Censored": pj.Censored(pj.Normal(1.0, 2.0), low=0.0),
    "Deterministic": pj.Deterministic(0.0),
    "Empirical": pj.Empirical([3.0, -1.5, 0.5, 3.0, 7.0], weights=[0.1, 0.2, 0.05, 0.25, 0.4]),
    "Folded": pj.Folded(pj.Logistic(1.0, 2.0)),
    "Hurdle": pj.Hurdle(pj.Geometric(probs=0.3), gate=0.25),
    "IntervalCensored": pj.IntervalCensored(pj.Logistic(1.0, 2.0), right_censored=[False, True]),
    "Quantized": pj.Quantized(pj.Logistic(1.0, 2.0), low=-3.5),
    "Masked": pj.Masked(pj.Exponential(2.0), [True, False]),
    "Mixture": pj.Mixture(pj.Categorical(probs=[0.3, 0.7]), [pj.Cauchy(-1.0), pj.Logistic(2.0)]),
    "TransformedDistribution": pj.TransformedDistribution(
        pj.Normal(0.2, 0.5), [Exp(), Affine(0.1, [2.0, -3.0])]
    ),
    "Truncated": pj.Truncated(pj.Cauchy(0.5, 2.0), -1.0, 4.0),
    "TruncatedNormal": pj.TruncatedNormal(0.5, 2.0, -1.0, 4.0),
    "ZeroInflated": pj.ZeroInflated(pj.Geometric(probs=0.3), gate=0.25),
}

"""One moderate member of each family."""

import jax.numpy as jnp

import probjax as pj
from tests.distributions import combinator_cases, multivariate_cases, structured_cases
from tests.distributions.cases import CASES

MIXING = pj.Categorical(probs=[0.25, 0.75])
EXAMPLES = {name: case.make(*case.example) for name, case in CASES.items()} | {
    "Categorical": pj.Categorical(logits=[[0.5, -jnp.inf, 1.0], [2.0, 1.0, -1.0]]),
    "TanhNormal": pj.TanhNormal([0.3, -0.6], [0.5, 1.1]),
    "VonMises": pj.VonMises(2.0, 1.5),
    "BetaBinomial": pj.BetaBinomial(2.5, 1.5, 12),
    "OrderedLogistic": pj.OrderedLogistic([0.5, 2.0], [-1.0, 0.5, 1.5]),
    "Tweedie": pj.Tweedie(2.0, 1.5, 1.4),
    "Horseshoe": pj.Horseshoe(2.0),
    "TwoPieceNormal": pj.TwoPieceNormal(1.0, 2.0, 0.7),
    "DiscretizedLogisticMixture": pj.DiscretizedLogisticMixture(
        [0.5, -0.5], [1.0, 12.0], [2.0, 1.5], high=15
    ),
    "Independent": pj.Independent(pj.Exponential([[1.0, 2.0], [3.0, 4.0]]), 1),
    "MixtureSameFamily": pj.MixtureSameFamily(MIXING, pj.Uniform([-1.0, 0.5], [1.0, 3.0])),
}
EXAMPLES |= combinator_cases.EXAMPLES | multivariate_cases.EXAMPLES | structured_cases.EXAMPLES

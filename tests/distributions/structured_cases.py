"""One moderate instance of each sequence, process and copula."""

import jax.numpy as jnp
import numpy as np

import probjax as pj
from tests.distributions.multivariate_cases import COV, FACTOR, LOC, PROBS, SIZES, TRIL

CHAIN = pj.Categorical(probs=PROBS), pj.Categorical(probs=[[1, 0, 0], [0.5, 0.5, 0], PROBS])
STATE, ERROR = pj.MultivariateNormalDiag(LOC, SIZES), pj.MultivariateNormalDiag(0.0, SIZES[:2])
SCALES = np.sqrt(np.diag(COV))


def kernel(a, b):
    return jnp.exp(-jnp.sum(((a - b) / SIZES[:2]) ** 2))


EXAMPLES = {
    type(d).__name__: d
    for d in [
        pj.MarkovChain(*CHAIN, 3),
        pj.HiddenMarkovModel(*CHAIN, pj.Normal(LOC, SIZES), 3),
        pj.LinearGaussianStateSpace(3, TRIL.T / 2, STATE, FACTOR.T, ERROR, STATE),
        pj.GaussianRandomWalk(1.5, 3),
        pj.AutoregressiveProcess(PROBS, 1.5, 4, loc=0.5, initial=LOC),
        pj.GaussianProcess(kernel, FACTOR, jnp.sum, 0.1),
        pj.StudentTProcess(12.0, kernel, FACTOR),
        pj.GaussianCopula(pj.Logistic(LOC, SIZES), correlation_cholesky=TRIL / SCALES[:, None]),
    ]
}

"""One moderate instance of each family of vectors or matrices, and of their relaxations."""

import numpy as np

import probjax as pj

LOC = np.array([0.5, -1.0, 2.0], np.float32)
TRIL = np.array([[1.5, 0, 0], [0.5, 1, 0], [-0.25, 0.75, 0.5]], np.float32)
COV = TRIL @ TRIL.T
COLUMN = np.array([[1, 0], [-0.5, 2]], np.float32)
FACTOR = np.array([[1, 0.5], [-0.5, 0.25], [0.75, -1]], np.float32)
PROBS = np.array([0.25, 0.125, 0.625], np.float32)
SIZES = np.array([0.75, 2.0, 3.5], np.float32)
UNIT = np.array([-2, 3, 6], np.float32) / 7

EXAMPLES = {
    type(d).__name__: d
    for d in [
        pj.OneHotCategorical(probs=PROBS),
        pj.OneHotCategoricalStraightThrough(logits=LOC),
        pj.Multinomial(12, probs=PROBS),
        pj.DirichletMultinomial(SIZES, 12),
        pj.Dirichlet(SIZES),
        pj.RelaxedBernoulli(1.5, probs=0.25),
        pj.RelaxedOneHotCategorical(0.75, probs=PROBS),
        pj.MultivariateNormal(LOC, COV),
        pj.MultivariateNormalDiag(LOC, SIZES),
        pj.LowRankMultivariateNormal(LOC, FACTOR, SIZES),
        pj.MultivariateStudentT(9.0, LOC, TRIL),
        pj.MatrixNormal(FACTOR, TRIL, COLUMN),
        pj.Wishart(6.5, scale_tril=TRIL),
        pj.InverseWishart(16.0, scale_tril=TRIL),
        pj.LKJCholesky(3, 1.5),
        pj.LKJ(3, 2.5),
        pj.WishartCholesky(6.5, scale_tril=TRIL),
        pj.ZeroSumNormal(1.5, (2, 3)),
        pj.ProjectedNormal(LOC),
        pj.PlackettLuce(PROBS),
        pj.VonMisesFisher(UNIT, 4.0),
    ]
}

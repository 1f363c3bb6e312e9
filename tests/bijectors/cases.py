"""Every bijector, with the shape of an input. Inputs are drawn from its domain."""

import jax
import jax.numpy as jnp
import numpy as np

import probjax as pj
from probjax import bijectors as bj
from probjax import constraints as c

RNG = np.random.default_rng(0)
LOWER = np.array([[2.0, 0, 0], [0.5, -1, 0], [-1, 0.3, 0.7]], np.float32)
SPLINE = bj.RationalQuadraticSpline(
    RNG.uniform(0.5, 2, (3, 4)), RNG.uniform(0.5, 2, (3, 4)), RNG.uniform(0.3, 3, (3, 3)), -1, 1.5
)


def mixture_cdf(x, locs):
    return jax.nn.sigmoid(x - locs).mean()


CASES = {
    "Abs": (bj.Abs(), (5,)),
    "Affine": (bj.Affine(1, [2, -3, 4]), (5, 3)),
    "BoxCox": (bj.BoxCox([-0.5, 0, 1.5]), (5, 3)),
    "CDF": (bj.CDF(pj.Weibull([1.0, 2.0], 0.7)), (5, 2)),
    "CholeskyOuterProduct": (bj.CholeskyOuterProduct(), (2, 3, 3)),
    "Compose": (bj.Compose([bj.Exp(), bj.Affine(1.0, -2.0)]), (5,)),
    "Concatenate": (
        bj.Concatenate([bj.Affine([[1.0], [2.0]], -2), bj.StickBreaking(), bj.Exp()], [2, 2, 1]),
        (5,),
    ),
    "CorrCholesky": (bj.CorrCholesky(), (2, 6)),
    "CorrMatrix": (bj.CorrMatrix(), (2, 6)),
    "Cumsum": (bj.Cumsum(), (2, 3)),
    "DiscreteCosine": (bj.DiscreteCosine(), (2, 5)),
    "Exp": (bj.Exp(), ()),
    "Haar": (bj.Haar(), (2, 5)),
    "Householder": (bj.Householder([LOWER, -LOWER.T]), (2, 3)),
    "Identity": (bj.Identity(), (2,)),
    "Independent": (bj.Independent(bj.Affine(0, [2, 3]), 2), (4, 3, 2)),
    "Interval": (bj.Interval([-1, 2, -np.inf, -np.inf], [3, np.inf, 1, np.inf]), (5, 4)),
    "Inverse": (bj.Softplus().inv, (5,)),
    "LULinear": (bj.LULinear(LOWER, LOWER.T, [2, 0, 1]), (2, 3)),
    "LowerCholesky": (bj.LowerCholesky(), (2, 6)),
    "LowerTriangular": (bj.LowerTriangular(), (3,)),
    "Monotone": (bj.Monotone(mixture_cdf, [-1.0, 2.0]), (5,)),
    "Ordered": (bj.Ordered(), (2, 4)),
    "Permute": (bj.Permute([2, 0, 1]), (2, 3)),
    "Planar": (bj.Planar([1, -0.5], [[2, 1], [-2, 1]], 0.3), (2, 2)),
    "PositiveDefinite": (bj.PositiveDefinite(), (2, 6)),
    "Power": (bj.Power([2, -0.5, 1]), (5, 3)),
    "Radial": (bj.Radial([1, 0, -1], 2, [0.3, 4]), (2, 3)),
    "RationalQuadraticSpline": (SPLINE, (20, 3)),
    "RecursiveLinear": (bj.RecursiveLinear([LOWER / 2, LOWER.T]), (2, 3)),
    "Reshape": (bj.Reshape(6, (2, -1)), (2, 6)),
    "Sigmoid": (bj.Sigmoid(), (5,)),
    "SimplexToOrdered": (bj.SimplexToOrdered([0.5, -1]), (2, 4)),
    "SinhArcsinh": (bj.SinhArcsinh([0.5, -1], [2, 0.5]), (5, 2)),
    "SoftClip": (bj.SoftClip([-1, 0, -np.inf], [0.5, np.inf, 1], 0.7), (5, 3)),
    "Softmax": (bj.Softmax(), (2, 3)),
    "SoftmaxCentered": (bj.SoftmaxCentered(), (2, 3)),
    "Softplus": (bj.Softplus(), (5,)),
    "SoftplusLowerCholesky": (bj.SoftplusLowerCholesky(), (2, 6)),
    "Stack": (bj.Stack([bj.Exp(), bj.Affine(0, [1, -2, 3])], axis=-2), (4, 2, 3)),
    "StickBreaking": (bj.StickBreaking(), (2, 3)),
    "Tanh": (bj.Tanh(), (5,)),
    "TriangularLinear": (bj.TriangularLinear([LOWER, 2 * LOWER]), (4, 1, 3)),
    "YeoJohnson": (bj.YeoJohnson([-0.5, 0, 1.5, 3]), (5, 4)),
    "ZeroSum": (bj.ZeroSum(2), (2, 2, 3)),
}

# Those of pytrees, with an input.
TREES = {
    "JointMap": (
        bj.JointMap({"a": bj.Exp(), "b": [bj.Cumsum()]}),
        {"a": np.float32([0.5, -1]), "b": [LOWER[:2]]},
    ),
    "Split": (bj.Split({"b": (), "a": (1, 2)}), LOWER),
}

VARIANTS = {
    "empty composition": (bj.Compose([]), (2,)),
    "mixed ranks": (
        bj.Compose([bj.Tanh(), bj.Ordered(), bj.Reshape(4, (2, 2)), bj.Affine(0, [1, -3])]),
        (3, 4),
    ),
    "through matrices": (
        bj.Compose([bj.Affine([[0.0], [1.0]]), bj.PositiveDefinite(), bj.PositiveDefinite().inv]),
        (3,),
    ),
    "inverse composition": (bj.Compose([bj.Affine(0, -2), bj.Sigmoid()]).inv, (5,)),
    "from the simplex": (bj.Compose([bj.Permute([1, 2, 0]), bj.StickBreaking().inv]), (2, 3)),
    "from correlations": (bj.CorrCholesky().inv, (3, 3)),
    "copula": (bj.Compose([bj.CDF(pj.Normal()), bj.CDF(pj.Logistic(1.0)).inv]), (5,)),
    "batch of permutations": (bj.Permute([[2, 0, 1], [1, 0, 2]]), (3,)),
    "upper triangle": (bj.TriangularLinear(LOWER.T, lower=False), (3,)),
    "batch of factorisations": (bj.LULinear.from_matrix(RNG.normal(size=(2, 3, 3))), (3,)),
    "stack of matrices": (bj.Stack([bj.LowerCholesky(), bj.PositiveDefinite()]), (2, 3)),
    "rows": (bj.Concatenate([bj.Ordered(), bj.Tanh()], [1, 2], axis=-2), (3, 2)),
    "one bin": (bj.RationalQuadraticSpline([1], [2], []), (5,)),
    "both directions": (
        bj.Monotone(lambda x, a: a * (x + jnp.log(x)), [2, -1], constraint=c.nonzero, low=0),
        (5, 2),
    ),
}


def draw(b, shape):
    """A moderate member of the domain of ``b``."""

    @jax.jit
    def onto_domain(b):
        onto = bj.biject_to(b.domain)
        return onto(np.random.default_rng(1).uniform(-1.7, 1.7, onto.inverse_shape(shape)))

    return onto_domain(b)

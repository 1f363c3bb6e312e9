"""The float32 rule of `sweep`, for the log-densities of vectors and matrices."""

import jax
import numpy as np
import pytest
from scipy import special

import probjax as pj
from tests.distributions.cases import count, place, size
from tests.distributions.sweep import ULPS
from tests.marks import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
POINTS, N = 1000, 3
LOG_2PI = np.log(2 * np.pi)


def vectors(draw):
    return lambda rng, n: draw(rng, n * N).reshape(n, N)


def factors(rng, n):
    """Cholesky factors with rows of very different sizes."""
    unit = np.tril(rng.normal(size=(n, N, N)), -1) + np.eye(N) * 10 ** rng.uniform(-1, 0, (n, 1, N))
    return vectors(size)(rng, n)[..., None] * unit


def matrices(rng, n):
    tril = factors(rng, n)
    return tril @ tril.mT


def directions(rng, n):
    x = rng.normal(size=(n, N))
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def degrees(rng, n):
    return N - 1 + size(rng, n)


def logits(rng, n):
    return rng.uniform(-14, 14, (n, N))


def whiten(tril, x):
    """The squared length of the columns of x, and the log-determinant."""
    rows = np.linalg.diagonal(tril)[..., None]
    return (np.linalg.solve(np.tril(tril) / rows, x / rows) ** 2).sum((1, 2)), np.log(rows).sum(
        (1, 2)
    )


def cholesky(matrix):
    return np.linalg.cholesky((matrix + matrix.mT) / 2)


def normal(x, loc, tril):
    squares, log_det = whiten(tril, (x - loc)[..., None])
    return -squares / 2 - log_det - N * LOG_2PI / 2


def low_rank(x, loc, factor, diag):
    root = np.concatenate([factor, np.sqrt(diag)[..., None] * np.eye(N)], -1)
    r = np.linalg.qr(root.mT, mode="r")
    return normal(x, loc, r.mT * np.sign(np.linalg.diagonal(r))[:, None])


def student(x, df, loc, tril):
    squares, log_det = whiten(tril, (x - loc)[..., None])
    peak = np.log(special.poch(df / 2, N / 2)) - N / 2 * np.log(df * np.pi) - log_det
    return peak - (df + N) / 2 * np.log1p(squares / df)


def matrix_normal(x, row, column):
    squares, log_det = whiten(row, np.linalg.solve(np.tril(column), x.mT).mT)
    return -squares / 2 - N * (log_det + whiten(column, x)[1]) - N * N * LOG_2PI / 2


def wishart(x, df, tril, power=1):
    root = cholesky(x)
    squares = whiten(tril, root)[0] if power == 1 else whiten(root, tril)[0]
    of_x, of_scale = whiten(root, x)[1], whiten(tril, x)[1]
    normalizer = df * N / 2 * np.log(2) + special.multigammaln(df / 2, N)
    return power * df * (of_x - of_scale) - (N + 1) * of_x - squares / 2 - normalizer


def log_beta(a):
    return special.gammaln(a).sum(-1) - special.gammaln(a.sum(-1))


def log_orders(x):
    return special.gammaln(x.sum(-1) + 1) - special.gammaln(x + 1).sum(-1)


def lkj(x, eta):
    b = np.arange(1, N) / 2
    a = eta[:, None] + (N - 1) / 2 - b
    terms = np.log(special.poch(a, b)) - b * np.log(np.pi)
    return (terms + 2 * (a - 1) * np.log(np.linalg.diagonal(x)[:, 1:])).sum(-1)


def lkj_matrix(x, eta):
    return lkj(np.eye(N)[None], eta) + (eta - 1) * np.linalg.slogdet(x)[1]


def wishart_cholesky(x, df, tril):
    (squares, of_scale), logs = whiten(tril, np.tril(x)), np.log(np.linalg.diagonal(x))
    normalizer = (df / 2 - 1) * N * np.log(2) + special.multigammaln(df / 2, N) + df * of_scale
    return ((df[:, None] - 1 - np.arange(N)) * logs).sum(-1) - squares / 2 - normalizer


def projected_normal(x, mean):
    """The trapezoid rule along the ray, in the log of the radius."""
    n, along = x.shape[-1], (x * mean).sum(-1)
    peak = (along + np.sqrt(along**2 + 4 * n)) / 2
    step = 0.2 / np.sqrt(peak**2 + n)
    r = peak * np.exp(step * np.arange(-200, 60)[:, None])
    terms = n * np.log(r) - ((r[..., None] * x - mean) ** 2).sum(-1) / 2
    return special.logsumexp(terms, 0) + np.log(step) - n / 2 * LOG_2PI


def plackett_luce(x, logits):
    ranked = np.take_along_axis(logits, x.astype(int), -1)
    return sum(special.log_softmax(ranked[:, i:], -1)[:, 0] for i in range(N))


def concrete(x, t, logits):
    terms = special.log_softmax(logits - t[:, None] * np.log(x), -1) - np.log(x)
    return special.gammaln(N) + (N - 1) * np.log(t) + terms.sum(-1)


CASES = {
    "MultivariateNormal scale_tril": (
        lambda m, s: pj.MultivariateNormal(m, scale_tril=s),
        normal,
        (vectors(place), factors),
    ),
    "MultivariateNormal covariance": (
        pj.MultivariateNormal,
        lambda x, m, s: normal(x, m, cholesky(s)),
        (vectors(place), matrices),
    ),
    "MultivariateNormal precision": (
        lambda m, s: pj.MultivariateNormal(m, precision_matrix=s),
        lambda x, m, s: normal(x, m, cholesky(np.linalg.inv(s))),
        (vectors(place), matrices),
    ),
    "MultivariateNormalDiag": (
        pj.MultivariateNormalDiag,
        lambda x, m, s: normal(x, m, s[..., None] * np.eye(N)),
        (vectors(place), vectors(size)),
    ),
    "LowRankMultivariateNormal": (
        pj.LowRankMultivariateNormal,
        low_rank,
        (vectors(place), lambda *a: factors(*a)[..., :2] / 1e3, vectors(size)),
    ),
    "MultivariateStudentT": (pj.MultivariateStudentT, student, (size, vectors(place), factors)),
    "MatrixNormal": (
        lambda *trils: pj.MatrixNormal(np.zeros((N, N)), *trils),
        matrix_normal,
        (factors, factors),
    ),
    "Wishart": (lambda df, s: pj.Wishart(df, scale_tril=s), wishart, (degrees, factors)),
    "InverseWishart": (
        lambda df, s: pj.InverseWishart(df, scale_tril=s),
        lambda *a: wishart(*a, power=-1),
        (degrees, factors),
    ),
    "LKJCholesky": (lambda eta: pj.LKJCholesky(N, eta), lkj, (size,)),
    "LKJ": (lambda eta: pj.LKJ(N, eta), lkj_matrix, (size,)),
    "WishartCholesky": (
        lambda df, s: pj.WishartCholesky(df, scale_tril=s),
        wishart_cholesky,
        (degrees, factors),
    ),
    "ZeroSumNormal": (
        lambda s: pj.ZeroSumNormal(s, N),
        lambda x, s: -(x**2).sum(-1) / (2 * s**2) - (N - 1) * (np.log(s) + LOG_2PI / 2),
        (size,),
    ),
    "ProjectedNormal": (pj.ProjectedNormal, projected_normal, (vectors(place),)),
    "PlackettLuce": (lambda t: pj.PlackettLuce(logits=t), plackett_luce, (logits,)),
    "OneHotCategorical": (
        lambda t: pj.OneHotCategorical(logits=t),
        lambda x, t: (x * special.log_softmax(t, -1)).sum(-1),
        (logits,),
    ),
    "Independent": (
        lambda m, s: pj.Independent(pj.Laplace(m, s), 1),
        lambda x, m, s: -(abs(x - m) / s + np.log(2 * s)).sum(-1),
        (vectors(place), vectors(size)),
    ),
    "MixtureSameFamily": (
        lambda t, s: pj.MixtureSameFamily(pj.Categorical(logits=t), pj.ZeroSumNormal(s, N)),
        lambda x, t, s: special.logsumexp(
            special.log_softmax(t, -1) + CASES["ZeroSumNormal"][1](x[:, None], s), -1
        ),
        (logits, vectors(size)),
    ),
    "Dirichlet": (
        pj.Dirichlet,
        lambda x, a: special.xlogy(a - 1, x).sum(-1) - log_beta(a),
        (vectors(size),),
    ),
    "Multinomial": (
        lambda n, t: pj.Multinomial(n, logits=t),
        lambda x, n, t: log_orders(x) + (x * special.log_softmax(t, -1)).sum(-1),
        (count, logits),
    ),
    "DirichletMultinomial": (
        pj.DirichletMultinomial,
        lambda x, a, n: log_orders(x) + log_beta(a + x) - log_beta(a),
        (vectors(size), count),
    ),
    "RelaxedOneHotCategorical": (
        lambda t, logits: pj.RelaxedOneHotCategorical(t, logits=logits),
        concrete,
        (size, logits),
    ),
    "VonMisesFisher": (
        pj.VonMisesFisher,
        lambda x, m, k: k * ((x * m).sum(-1) - 1) + np.log(-k / np.expm1(-2 * k)) - LOG_2PI,
        (directions, size),
    ),
}


@pytest.mark.parametrize("family", mostly_slow(CASES, ["Dirichlet", "LowRankMultivariateNormal"]))
def test_log_prob_is_right_at_its_own_draws_and_far_from_them(family):
    make, reference, ranges = CASES[family]
    rng = np.random.default_rng(0)
    params = [np.float32(draw(rng, POINTS)).astype(float) for draw in ranges]
    d = make(*params)
    own = np.asarray(d.sample(jax.random.key(0)), float)
    assert np.isfinite(d.log_prob(own)).all()
    # Another member's draws lie far out in the tails. Counts must keep their total.
    far = np.roll(own, 1, -1 if d.support.is_discrete else 0)
    are_real = [not d.support.is_discrete, *(draw is not count for draw in ranges)]
    for x in (own, far):
        got, inputs = np.asarray(d.log_prob(x)), [x, *params]
        value, slack = with_slack(reference, inputs, are_real)
        ok = abs(got - value) <= 1e-5 * np.maximum(1, abs(value)) + slack
        ok |= (value < -1e30) & (got < -1e30)
        assert ok.mean() >= 0.999, [ok.mean(), *(a[~ok][:2] for a in (got, value, slack, *inputs))]


def with_slack(f, inputs, are_real):
    """``f(*inputs)``, and how far it moves with each entry of the inputs."""
    value, slack = f(*inputs), 0
    for i in np.flatnonzero(are_real):
        for index in np.ndindex(inputs[i].shape[1:]):
            moved = inputs[i].copy()
            moved[:, *index] *= 1 + ULPS
            try:
                slack += abs(f(*inputs[:i], moved, *inputs[i + 1 :]) - value)
            except np.linalg.LinAlgError:  # Some draw is within that step of singular.
                moved[:, *index] /= (1 + ULPS) ** 2
                slack += abs(f(*inputs[:i], moved, *inputs[i + 1 :]) - value)
    return value, slack


@pytest.mark.parametrize("n", mostly_slow([2, 4, 12], [2]))
def test_projected_normal_in_other_dimensions(n):
    rng = np.random.default_rng(0)
    x, mean = rng.normal(size=(2, POINTS, n))
    x = np.float32(x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(float)
    mean = np.float32(mean * 10 ** rng.uniform(-2, 2, (POINTS, 1))).astype(float)
    value, slack = with_slack(projected_normal, [x, mean], [True, True])
    error = abs(pj.ProjectedNormal(mean).log_prob(x) - value)
    assert np.all(error <= 1e-5 * np.maximum(1, abs(value)) + slack)

"""Matrix parameters: shared by a batch, left asymmetric by rounding, and factorised at once."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import probjax as pj
from probjax import special
from probjax.bijectors import Affine, Compose, LULinear, TriangularLinear
from tests.marks import mostly_slow

RNG = np.random.default_rng(0)
# From 16 vectors and one matrix, a batch of 16.
SHARING = {
    "covariance": lambda v, m: pj.MultivariateNormal(v, m),
    "precision": lambda v, m: pj.MultivariateNormal(v, precision_matrix=m),
    "StudentT": lambda v, m: pj.MultivariateStudentT(3.0, v, m),
    "low rank": lambda v, m: pj.LowRankMultivariateNormal(v, jnp.tile(m, 2), jnp.ones(len(m))),
    "MatrixNormal": lambda v, m: pj.MatrixNormal(v[..., None], m, jnp.eye(1)),
    "Wishart": lambda v, m: pj.Wishart(40 + v[:, 0], m),
    "InverseWishart": lambda v, m: pj.InverseWishart(40 + v[:, 0], m),
    "transformed": lambda v, m: pj.TransformedDistribution(pj.Normal(v), LULinear(m, m)),
    "Masked": lambda v, m: pj.Masked(pj.MultivariateNormal(v, m), True),
    "bijector": lambda v, m: Compose([TriangularLinear(m), Affine(v)]),
}


@pytest.mark.parametrize("name", SHARING)
def test_a_small_matrix_has_the_batch_axes_and_a_large_one_stays_shared(name):
    def leaves(n):
        return jax.tree.leaves(jax.eval_shape(SHARING[name], jnp.zeros((16, n)), jnp.eye(n)))

    assert {leaf.shape[0] for leaf in leaves(32)} == {16}
    assert any(leaf.shape[:2] == (1, 33) for leaf in leaves(33))


def test_a_rollout_buffer_keeps_each_scale_with_its_row():
    def policy(s):
        return pj.MultivariateNormal(jnp.zeros((16, 2)), scale_tril=s * jnp.eye(2))

    steps, rows = [policy(s) for s in (1.0, 2.0, 3.0)], np.array([1, 17, 2, 47])
    buffer = jax.tree.map(lambda *leaves: np.stack(leaves), *steps)
    drawn = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[rows], buffer)
    assert_allclose(drawn.stddev()[:, 0], [1, 2, 1, 3])
    expected = np.full(16, stats.multivariate_normal([0, 0], 4).entropy())
    assert_allclose(jax.vmap(lambda d: d.entropy())(steps[1]), expected, 1e-6)


@pytest.mark.parametrize("name", ["covariance", "Wishart", "transformed", "Masked"])
def test_a_repeated_matrix_is_factorised_once(name):
    def f(v, m):
        d = SHARING[name](v, m)
        return d.log_prob(jnp.ones(d.event_shape)), d.sample(jax.random.key(0))

    jaxpr = str(jax.make_jaxpr(f)(jnp.zeros((16, 20)), jnp.eye(20)))
    assert not re.search(r"\[16,20,20\] = cholesky", jaxpr)
    assert "triangular_solve" in jaxpr


def test_a_repeated_matrix_gives_way_to_a_new_value():
    d = pj.MultivariateNormal(jnp.zeros((2, 1)), jnp.eye(1))
    assert_allclose(d._replace(covariance_matrix=jnp.full((2, 1, 1), 4.0)).stddev(), 2)
    b = pj.TransformedDistribution(d, TriangularLinear(jnp.eye(1))).bijector
    assert b(jnp.ones(1)).shape == (2, 1)


@pytest.mark.parametrize("noise", [0.01, 0.003])
def test_a_covariance_that_rounding_left_asymmetric_stands_for_its_symmetric_part(noise):
    x, eye = jnp.linspace(0, 2, 40), jnp.eye(40)
    k = jnp.exp(-((x[:, None] - x) ** 2) / 2)
    matrix = k - k @ jnp.linalg.inv(k + noise * eye) @ k + noise * eye
    assert jnp.abs(matrix - matrix.T).max() > 1e-3 * noise
    symmetric, y = np.asarray(matrix + matrix.T, float) / 2, 0.1 * np.sin(5 * np.asarray(x))
    d = pj.MultivariateNormal(0.0, matrix)
    got = jax.jit(lambda matrix: pj.MultivariateNormal(0.0, matrix).log_prob(y))(matrix)
    assert_allclose(got, stats.multivariate_normal(cov=symmetric).logpdf(y), 1e-4)
    assert_array_equal(d.covariance(), symmetric)


@pytest.mark.parametrize(
    ("matrix", "fault"),
    [
        ([[1, 0.5], [0.4, 1]], r"not symmetric: entry \(0, 1\) is 0.5 and entry \(1, 0\) is 0.4"),
        (np.eye(40) + 0.05 * np.tri(40), "not symmetric.*scale_tril"),
        (np.eye(40) + RNG.uniform(0, 1, (40, 40)), "not symmetric"),
        ([np.eye(2), [[1, 2], [2, 1]]], r"\(1,\). It is not positive definite.* is -1"),
        ([[1, 0], [0, np.inf]], "not square and finite"),
    ],
)
def test_a_refusal_says_which_rule_failed(matrix, fault):
    with pytest.raises(ValueError, match=fault):
        pj.MultivariateNormal(0.0, matrix)


def test_a_scalar_loc_is_the_mean_of_every_entry():
    eye, ones = np.eye(3), np.ones(3)
    vectors = [
        pj.MultivariateNormal(2, scale_tril=eye),
        pj.MultivariateNormalDiag(2, ones),
        pj.LowRankMultivariateNormal(2, eye[:, :1], ones),
        pj.MultivariateStudentT(5.0, 2, eye),
    ]
    assert [d.loc.tolist() for d in vectors] == [[2, 2, 2]] * 4
    assert pj.MatrixNormal(2, eye, np.eye(2)).loc.tolist() == [[2, 2]] * 3


def definite(*shape):
    a = RNG.normal(size=(*shape, shape[-1]))
    return np.float32(a @ a.mT / shape[-1] + np.eye(shape[-1]))


def dense_kl(a, b):
    p, q = pj.MultivariateNormal(0.0, a), pj.MultivariateNormal(1.0, precision_matrix=b)
    return pj.kl_divergence(p, q).sum()


FACTORISING = {
    "KL": dense_kl,
    "low rank": lambda a, b: pj.LowRankMultivariateNormal(0, a, b[..., 0] ** 2).log_prob(1.0).sum(),
    "Wishart": lambda a, b: pj.InverseWishart(40.0, a).log_prob(b).sum(),
    "LU": lambda a, b: LULinear.from_matrix(a).inverse(b[..., 0]).sum(),
    "bijector": lambda a, b: pj.bijectors.PositiveDefinite().inverse(a).sum(),
}


@pytest.mark.skipif(jax.__version_info__ >= (0, 11, 1), reason="jaxlib keeps a batch on one thread")
@pytest.mark.parametrize("name", mostly_slow(FACTORISING, ["KL"]))
def test_no_lapack_call_has_a_batch_that_jaxlib_would_spread_over_threads(name):
    a = jax.ShapeDtypeStruct((8, 8, 32, 32), jnp.float32)
    program = jax.jit(jax.vmap(jax.grad(FACTORISING[name], (0, 1)))).lower(a, a).as_text()
    calls = re.findall(r"@lapack_s(\w+)_ffi.*? : \(tensor<([\dx]*?)x?\d+x32xf32>", program)
    assert len(calls) == program.count("@lapack_") > 0
    for routine, batch in calls:
        size = np.prod([int(n) for n in batch.split("x") if n])
        assert size * (32**3 // 3 if routine == "potrf" else 32**2) < 200_000
        assert size <= 18 or routine == "trsm"


@pytest.mark.every_jax
def test_chunks_give_the_results_of_one_call():
    a, b = definite(5, 9, 32), RNG.normal(size=(5, 9, 32, 8)).astype(np.float32)
    tril = np.linalg.cholesky(a)

    @jax.jit
    def run(a, b):
        tril = jax.vmap(special.cholesky)(a)
        return (
            jax.vmap(special.solve_lower)(tril, b),
            jax.vmap(special.solve_lower, (None, 0))(tril[0], b),
            jax.vmap(special.solve_lower, (0, None))(tril, b[0]),
        )

    for got, pair in zip(run(a, b), [(tril, b), (tril[0], b), (tril, b[0])], strict=True):
        assert_allclose(got, np.linalg.solve(*pair), atol=1e-5)


REPEATED_KL = """
import jax, numpy as np, probjax as pj
from jax.sharding import PartitionSpec
jax.config.update("jax_num_cpu_devices", 2)
a = np.eye(32) * np.linspace(1, 2, 64)[:, None, None]
p, q = pj.MultivariateNormal(0.0, a), pj.MultivariateNormal(0.0, 2 * a)
kl = jax.jit(pj.kl_divergence)
for _ in range(300):
    np.testing.assert_allclose(kl(p, q), 16 * (np.log(2) - 0.5), 1e-5)
with jax.set_mesh(jax.make_mesh((2,), ("rows",))):
    split = jax.device_put(np.float32(a), PartitionSpec("rows"))
    np.testing.assert_allclose(pj.special.cholesky(split), np.sqrt(a), 1e-6)
    slope = jax.grad(lambda s, x: pj.MultivariateNormal(0 * x, s).log_prob(x).sum())
    rows, whole = PartitionSpec("rows"), PartitionSpec()
    mapped = jax.shard_map(slope, in_specs=(whole, rows), out_specs=whole)
    got = jax.jit(mapped)(np.eye(2), jax.device_put(np.ones((4, 2)), rows))
    np.testing.assert_allclose(got, 2 - 2 * np.eye(2), atol=1e-6)
"""


@pytest.mark.slow
def test_the_kl_of_two_batches_does_not_hang():
    subprocess.run([sys.executable, "-c", REPEATED_KL], check=True, timeout=300)

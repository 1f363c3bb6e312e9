"""What reinforcement learning needs: squashed Gaussian policies, and action masks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

import probjax as pj

KEY = jax.random.key(0)
LOC, SCALE = np.float32([0, 3, 8, -8, 30]), np.float32([1, 0.5, 1, 3, 0.25])


@pytest.mark.optimized
@pytest.mark.parametrize(
    "make",
    [
        lambda: pj.TanhNormal(LOC, SCALE),
        lambda: pj.Independent(pj.TanhNormal(jnp.bfloat16(LOC), jnp.bfloat16(SCALE)), 1),
        lambda: jax.tree.map(jnp.bfloat16, pj.TanhNormal(LOC, SCALE)),
    ],
    ids=["float32", "bfloat16 vectors", "narrowed to bfloat16"],
)
def test_a_stored_action_has_the_score_that_it_was_drawn_with(make):
    policy = make()
    actions, scores = policy.sample_and_log_prob(KEY, 2000)
    rounded_up = jnp.where(jnp.abs(actions) == jnp.abs(actions).max(), jnp.sign(actions), actions)
    assert jnp.isfinite(scores).all()
    assert (jnp.abs(rounded_up) == 1).mean() > 0.2
    for stored in actions, rounded_up:
        assert_allclose(np.float32(policy.log_prob(stored)), np.float32(scores), atol=1e-5)


@pytest.mark.optimized
def test_saturated_actions_give_unbiased_ratios_and_gradients():
    @jax.jit
    def run(loc):
        def drawn(loc):
            return pj.TanhNormal(loc, SCALE).sample_and_log_prob(KEY, 40_000)

        def stored(loc):
            return pj.TanhNormal(loc, SCALE).log_prob(actions)

        (actions, scores), (_, pathwise) = jax.jvp(drawn, (loc,), (jnp.ones(5),))
        score_function = jax.jvp(stored, (loc,), (jnp.ones(5),))[1]
        return jnp.exp(stored(loc + SCALE / 2) - scores), score_function * SCALE, pathwise

    # The slope of minus the entropy is 2 E[tanh], which pulls a saturated policy back.
    pull = [
        2 * stats.norm(m, s).expect(np.tanh, lb=m - 9 * s, ub=m + 9 * s)
        for m, s in zip(LOC, SCALE, strict=True)
    ]
    for got, expected in zip(run(LOC), [1, 0, pull], strict=True):
        assert (abs(got.mean(0) - np.array(expected)) <= 5 * got.std(0) / 200 + 1e-4).all()


@pytest.mark.optimized
def test_summaries_match_fine_quadrature_from_narrow_to_wide():
    grid = np.meshgrid([0, 0.3, -2, 8], [1e-4, 0.3, 0.99, 1, 2.5, 30])
    loc, scale = np.float32(grid).reshape(2, -1)
    got = jax.jit(lambda d: (d.mean(), d.variance(), d.entropy(), d.mode()))(
        pj.TanhNormal(loc, scale)
    )

    z = np.linspace(-12, 12, 24_001)[:, None]
    u, weights = loc + scale * z, stats.norm.pdf(z) / 1000
    to_edge = 2 * special.expit(-2 * np.where(loc < 0, -u, u))
    log_cosh = np.logaddexp(u, -u) - np.log(2)
    assert_allclose(got[0], (weights * np.tanh(u)).sum(0), atol=1e-6)
    assert_allclose(got[1], (weights * (to_edge - (weights * to_edge).sum(0)) ** 2).sum(0), 1e-4)
    entropy = stats.norm.entropy(loc, scale) - 2 * (weights * log_cosh).sum(0)
    assert_allclose(got[2], entropy, rtol=1e-5, atol=1e-6)
    peak = np.take_along_axis(u, (2 * log_cosh - z**2 / 2).argmax(0)[None], 0)[0]
    assert_allclose(
        np.where(loc == 0, got[3], np.sign(loc) * got[3]), abs(np.tanh(peak)), atol=3e-4
    )


def test_a_masked_policy_is_that_over_the_allowed_actions_with_finite_gradients():
    mask = np.array([True, False, True, True, False])
    a, b = np.float32([[0.5, np.nan, -1, 2, np.inf], [1, 1e4, 0, -0.5, -np.inf]])

    def summaries(p, q):
        return jnp.stack([p.log_prob(0), p.entropy(), pj.kl_divergence(p, q)])

    def masked(a, b):
        return summaries(pj.Categorical(logits=a, mask=mask), pj.Categorical(logits=b, mask=mask))

    def by_hand(a, b):
        p, q = jax.nn.log_softmax(a[mask]), jax.nn.log_softmax(b[mask])
        return jnp.stack([p[0], -jnp.exp(p) @ p, jnp.exp(p) @ (p - q)])

    got, expected = jax.jit(
        lambda *x: [(f(*x), jax.jacrev(f, (0, 1))(*x)) for f in (masked, by_hand)]
    )(a, b)
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=1e-6, equal_nan=False), got, expected)


def test_a_mask_gives_the_batch_its_shape_and_is_never_drawn_against():
    d = pj.Categorical(probs=[1, 2, 1], mask=[[1, 0, 1], [0, 1, 0]])
    assert_array_equal(d.probs, [[0.5, 0, 0.5], [0, 1, 0]])
    assert np.isfinite(d.log_prob(d.sample(KEY, 100))).all()
    assert np.isnan(jax.jit(lambda m: pj.Categorical(logits=[0, 0], mask=m).entropy())([0, 0]))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        ([[True, False], [False, False]], r"true for at least one, got .* at index \(1,\)"),
        ([0.0, -1e9], "mask must be true or false for each class"),
        ([True], r"mask must have the last axis of logits, got shapes \(1,\) and \(2, 2\)"),
        (np.ones((3, 2), bool), "batch shapes must broadcast together"),
    ],
)
def test_bad_masks(mask, message):
    with pytest.raises(ValueError, match=message):
        pj.Categorical(logits=np.zeros((2, 2)), mask=mask)

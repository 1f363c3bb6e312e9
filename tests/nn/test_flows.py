"""Flows are bijections with the right determinant, however they are batched."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from numpy.testing import assert_allclose
from scipy import integrate, stats

import probjax as pj
from probjax.nn import (
    BlockAutoregressiveFlow,
    ContinuousFlow,
    CouplingFlow,
    InverseAutoregressiveFlow,
    MaskedAutoregressiveFlow,
)

KEY = jax.random.key(0)
slow = pytest.mark.slow


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def shaken(family=CouplingFlow, features=3, **options):
    """A small flow that is far from the identity."""
    sizes = {BlockAutoregressiveFlow: {"blocks": (3, 2)}, ContinuousFlow: {"hidden": (8,)}}
    options = sizes.get(family, {"num_layers": 3, "hidden": (8,)}) | options
    flow = family(features, **options, rngs=nnx.Rngs(0))
    rng, params = np.random.default_rng(0), nnx.state(flow, nnx.Param)
    noise = jax.tree.map(lambda w: rng.normal(0, 0.3, w.shape).astype(np.float32), params)
    nnx.update(flow, jax.tree.map(jnp.asarray, noise))
    return flow


@pytest.fixture(scope="module")
def conditional():
    flow, c, x = shaken(condition_features=2), normal(4, 2), normal(4, 3, seed=1)
    one = jax.jit(lambda c, x: flow.distribution(c).log_prob(x))
    return flow, c, x, np.array([[one(ci, xi) for ci in c] for xi in x])


@pytest.mark.parametrize(
    ("family", "features", "options"),
    [
        (CouplingFlow, 5, {}),
        (CouplingFlow, 2, {"transform": "spline", "condition_features": 2}),
        (MaskedAutoregressiveFlow, 4, {"condition_features": 2, "hidden": (8, 8)}),
        (InverseAutoregressiveFlow, 3, {"transform": "spline"}),
        pytest.param(CouplingFlow, 1, {"condition_features": 2}, marks=slow),
        pytest.param(MaskedAutoregressiveFlow, 1, {"transform": "spline"}, marks=slow),
        pytest.param(MaskedAutoregressiveFlow, 12, {"hidden": (5,)}, marks=slow),
        pytest.param(
            InverseAutoregressiveFlow, 3, {"hidden": (), "condition_features": 2}, marks=slow
        ),
    ],
)
def test_inverts_and_has_the_determinant_of_its_jacobian(family, features, options):
    flow, x = shaken(family, features, **options), normal(6, features)
    condition = normal(2) if flow.condition_features else None

    @jax.jit
    def run(flow):
        b = flow.bijector(condition)
        y, log_det = b.forward_and_log_det(x)
        jacobian = jax.vmap(jax.jacfwd(b))(x)
        return y, log_det, *b.inverse_and_log_det(y), jacobian, flow(condition).log_prob(y)

    y, log_det, back, inverse_log_det, jacobian, log_prob = run(flow)
    expected = np.linalg.slogdet(np.float64(jacobian))[1]
    assert np.abs(y - x).max() > 0.1  # Or the rest would hold trivially.
    assert_allclose(back, x, atol=1e-4)
    assert_allclose(log_det, expected, atol=1e-4)
    assert_allclose(inverse_log_det, -expected, atol=1e-4)
    assert_allclose(log_prob, stats.norm.logpdf(x).sum(-1) - expected, atol=3e-4)


@slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        (CouplingFlow, {"transform": "spline"}),
        (MaskedAutoregressiveFlow, {}),
        (InverseAutoregressiveFlow, {}),
        (BlockAutoregressiveFlow, {}),
        (ContinuousFlow, {}),
    ],
)
def test_passes_check_bijector(family, options):
    flow = shaken(family, condition_features=2, **options)
    pj.testing.check_bijector(flow.bijector(normal(4, 2)), normal(4, 3, seed=1))


@pytest.mark.parametrize("family", [CouplingFlow, MaskedAutoregressiveFlow])
def test_starts_as_the_identity(family):
    flow, x = family(5, num_layers=3, hidden=(8,), rngs=nnx.Rngs(0)), normal(4, 5)
    assert_allclose(jax.jit(lambda flow: flow.bijector()(x))(flow), x)


def test_invert_makes_draws_the_cheap_direction():
    flows = [shaken(BlockAutoregressiveFlow, invert=invert) for invert in (False, True)]
    first_steps = [flow.bijector().bijectors[0] for flow in flows]
    assert [isinstance(b, pj.bijectors.Inverse) for b in first_steps] == [True, False]


def test_a_continuous_flow_solves_its_equation_to_its_tolerance_or_gives_nan():
    flows = [shaken(ContinuousFlow, 2, max_steps=count) for count in (128, 2)]
    w1, w2, b1, b2 = (np.array(w[...]) for w in (*flows[0].kernels, *flows[0].biases))
    for flow in flows:  # Stiff enough to need tens of steps.
        flow.kernels[0][...], flow.kernels[1][...] = 8 * w1, 4 * w2

    def velocity(t, x):
        return (
            np.tanh(np.append(x, t) @ np.float64(8 * w1[0]) + b1[0]) @ np.float64(4 * w2[0]) + b2[0]
        )

    x = normal(4, 2)
    y, cut_short = jax.jit(lambda fs: [f.bijector().bijectors[0].inverse(x) for f in fs])(flows)
    exact = [integrate.solve_ivp(velocity, (0, 1), row, rtol=1e-7).y[:, -1] for row in x]
    assert_allclose(y, exact, atol=3e-4)
    assert np.isnan(cut_short).all()


def test_each_entry_of_one_autoregressive_layer_sees_the_condition_and_all_earlier_entries():
    options = {"num_layers": 1, "hidden": (8, 8), "activation": jnp.tanh, "condition_features": 2}
    flow = shaken(InverseAutoregressiveFlow, 4, **options)

    def moved(x, c):  # As by an optimiser that works on the bijector itself.
        return jax.tree.map(lambda leaf: leaf + 0.1, flow.bijector(c))(x)

    f = jax.jacfwd(moved, (0, 1))
    by_x, by_condition = jax.jit(f)(normal(4), normal(2))
    assert ((by_x != 0) == np.tri(4)).all()
    assert (by_condition != 0).all()


def test_the_program_does_not_grow_with_depth():
    def size(num_layers):
        flow = CouplingFlow(3, num_layers=num_layers, hidden=(8,), rngs=nnx.Rngs(0))
        gradient = jax.grad(lambda flow: flow.distribution().log_prob(jnp.ones(3)))
        return jax.jit(gradient).lower(flow).as_text().count("stablehlo.")

    assert size(3) == size(40)


def test_a_batch_of_conditions_is_a_batch_of_distributions(conditional):
    flow, c, x, expected = conditional
    d = jax.jit(flow.distribution)(c)
    assert (d.batch_shape, d.event_shape) == ((4,), (3,))
    assert_allclose(d.log_prob(x[:, None]), expected, atol=1e-4)
    draws, log_prob = d.sample_and_log_prob(KEY, 4)
    assert_allclose(log_prob, d.log_prob(draws), atol=1e-3)
    same = jax.jit(lambda: flow.distribution(np.zeros((4, 2))).sample(KEY))()
    assert len(np.unique(same)) == 12


def test_passes_into_and_out_of_vmap(conditional):
    flow, c, x, expected = conditional

    @jax.jit
    def run(c):
        stacked, whole = jax.vmap(flow.distribution)(c), flow.distribution(c).broadcast_to(4)
        mapped = jax.vmap(lambda d: d.log_prob(x), out_axes=1)(whole)
        images = jax.vmap(flow.bijector)(c)(x), flow.bijector(c)(x)
        return stacked.log_prob(x[:, None]), mapped, images

    stacked, mapped, images = run(c)
    assert_allclose(stacked, expected, atol=1e-4)
    assert_allclose(mapped, expected, atol=1e-4)
    assert_allclose(*images, atol=1e-4)


def test_indexing_and_reshaping_keep_the_weights_shared(conditional):
    flow, c, x, expected = conditional

    @jax.jit
    def run(d):
        parts = d[2], d[1:], d.reshape((2, 2))
        return parts, [part.log_prob(x[0]) for part in parts]

    d = flow.distribution(c)
    parts, (one, some, square) = run(d)
    assert_allclose(one, expected[0, 2], atol=1e-4)
    assert_allclose(some, expected[0, 1:], atol=1e-4)
    assert_allclose(square, expected[0].reshape(2, 2), atol=1e-4)
    largest = [max(map(np.size, jax.tree.leaves(part))) for part in (d, *parts)]
    assert len(set(largest)) == 1


@slow
def test_is_a_component_of_a_mixture(conditional):
    flow, c, x, expected = conditional
    mixing = pj.Categorical(logits=np.zeros(4))
    mixed = jax.jit(lambda c: pj.MixtureSameFamily(mixing, flow(c)).log_prob(x))(c)
    assert_allclose(mixed, np.log(np.exp(expected).mean(1)), atol=1e-4)


@slow
def test_a_base_and_a_final_map_give_a_density_on_their_support():
    flow = shaken(features=2, base=pj.Logistic(), final=pj.bijectors.Sigmoid())
    z = np.linspace(-15, 15, 400, dtype=np.float32)
    u = jax.nn.sigmoid(np.stack(np.meshgrid(z, z), -1))
    density, outside = jax.jit(lambda: (flow().prob(u), flow().prob(jnp.array([0.5, 2.0]))))()
    total = (density * (u * (1 - u)).prod(-1)).sum() * (z[1] - z[0]) ** 2
    draws = jax.jit(lambda: flow().sample(KEY, 20_000))()
    inside = ((draws > u.min()) & (draws < u.max())).all(-1).mean()
    assert_allclose(total, inside, atol=0.01)
    assert outside == 0


def test_trains_a_base_that_is_a_module_and_no_other():
    def names(base):
        flow = CouplingFlow(2, base=base, final=pj.bijectors.Affine(1.0, 2.0), rngs=nnx.Rngs(0))
        return set(nnx.state(flow, nnx.Param)) - {"kernels", "biases", "shift", "log_scale"}

    assert names(pj.StudentT(5.0)) == set()
    assert names(pj.nn.trainable(pj.StudentT(5.0))) == {"base_source"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"features": 0}, ValueError, "features must be at least 1"),
        ({"transform": "cubic"}, ValueError, "transform must be 'affine' or 'spline'"),
        ({"hidden": 64}, TypeError, "hidden must be widths"),
        ({"hidden": (8, 0)}, ValueError, "each of hidden must be at least 1"),
        ({"bound": -1.0}, ValueError, "bound must be a positive"),
        ({"base": pj.Normal(np.zeros(4))}, ValueError, r"base must have samples of shape \(3,\)"),
        ({"base": pj.Poisson(1.0)}, ValueError, "base must be continuous"),
        ({"base": pj.Normal}, TypeError, "base must be a distribution or a module"),
        ({"final": jnp.exp}, TypeError, "final must be a probjax bijector"),
        ({"rngs": KEY}, TypeError, "rngs must be such as nnx.Rngs"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        CouplingFlow(**{"features": 3, "rngs": nnx.Rngs(0), **options})


def test_bad_conditions_and_values(conditional):
    flow = conditional[0]
    with pytest.raises(ValueError, match="condition must be given"):
        flow.distribution()
    with pytest.raises(ValueError, match=r"must end in an axis of size 2, got shape \(4,\)"):
        flow.distribution(np.ones(4))
    with pytest.raises(ValueError, match="condition must be None"):
        shaken().distribution(np.ones(2))
    with pytest.raises(ValueError, match=r"must end in shape \(3,\), got \(4,\)"):
        flow.bijector(np.ones(2))(np.ones(4))

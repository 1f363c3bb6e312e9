"""Shapes, types and transformations."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from probjax import special
from tests.special import reference as ref


@pytest.mark.parametrize("name", special.__all__)
def test_broadcasts_and_keeps_half_precision(name):
    function = getattr(special, name)
    shapes = [(2, 1, 1), (0, 1), (3,)][: len(inspect.signature(function).parameters)]
    result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes))
    assert (result.shape, result.dtype) == (np.broadcast_shapes(*shapes), jnp.bfloat16)


def test_half_precision_is_computed_in_float32():
    k, rate = jnp.bfloat16(1000), jnp.bfloat16(1040)
    wide = special.log_poisson(jnp.float32(k), jnp.float32(rate))
    assert special.log_poisson(k, rate) == wide.astype(jnp.bfloat16)


def test_integers_and_keywords_are_accepted():
    assert special.log_ratio(b=jnp.int32(1), a=10**10) == pytest.approx(np.log(1e10))


def test_float32_stays_float32_when_float64_is_enabled():
    with jax.enable_x64(True):
        single = jax.ShapeDtypeStruct((), jnp.float32)
        assert jax.eval_shape(lambda a: special.betaincinv(a, 2, 0.5), single).dtype == jnp.float32


def test_complex_arguments_are_rejected():
    with pytest.raises(TypeError, match="log1pmx: arguments must be real, got complex64"):
        special.log1pmx(1j)


def test_an_inverse_can_be_mapped_and_differentiated_forwards():
    def exponential_quantile(p):
        return jax.jvp(lambda p: special.gammaincinv(1, p), (p,), (jnp.ones_like(p),))

    p = np.array([1e-20, 0.25, 0.9375], np.float32)
    x, slope = jax.jit(jax.vmap(exponential_quantile))(p)
    np.testing.assert_allclose(x, -np.log1p(-p), rtol=1e-5)
    np.testing.assert_allclose(slope, 1 / (1 - p), rtol=1e-5)


def test_tails_have_second_derivatives_in_reverse_mode():
    def slope(a):
        return jax.grad(special.log_gammaincc)(a, 3.0)

    shapes = np.array([0.5, 2.5, 30.0], np.float32)
    exact = ref.derivatives(lambda a: ref.gamma_tails(a, ref.mp.mpf(3))[1], [shapes], 2)[2][0, 0]
    np.testing.assert_allclose(jax.jit(jax.vmap(jax.grad(slope)))(shapes), exact, rtol=1e-4)

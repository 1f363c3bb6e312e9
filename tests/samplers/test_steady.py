import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

from probjax.samplers import _reproducible


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_values_match_numpy(dtype):
    info = np.finfo(dtype)
    x = np.r_[np.linspace(np.log(info.tiny) + 1, 30, 10_001), np.linspace(-1, 1, 1001)]
    x = np.r_[x, 2 * np.log(info.tiny), -info.max, -np.inf, np.nan].astype(dtype)
    with jax.enable_x64(dtype == np.float64):
        exp, sigmoid = jax.jit(lambda x: (_reproducible.exp(x), _reproducible.sigmoid(x)))(x)
    assert_allclose(exp, np.exp(np.float64(x)).astype(dtype), rtol=2 * info.eps)
    assert_allclose(sigmoid, special.expit(np.float64(x)).astype(dtype), rtol=3 * info.eps)


@pytest.mark.parametrize("shape", [(2001, 8), (1001, 3), (2000, 4), (100, 7)])
def test_exp_has_the_same_bits_in_loops_of_every_shape(shape):
    x = np.random.default_rng(0).standard_normal((2, np.prod(shape)), np.float32)

    def scaled(x, scale):
        x = x.reshape(shape)
        return jnp.where(jnp.isnan(x), 1, scale) * _reproducible.exp(x)

    mapped = jax.jit(jax.vmap(scaled))(x, jnp.ones((2, shape[-1])))
    assert_array_equal(mapped.reshape(x.shape), jax.jit(_reproducible.exp)(x))

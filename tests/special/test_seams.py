"""Where the computed tail switches sides, the two are never mixed up."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special as reference

from probjax import special


@pytest.mark.parametrize("level", [0, 3])  # The levels fuse multiply-adds differently.
def test_incomplete_beta_on_its_seam(level):
    a, b = np.float32(10 ** np.random.default_rng(0).uniform(-1, 1.1, (2, 20_000)))
    logit = np.log((a + 1) / (b + 1))
    f = jax.jit(special.betainc_logit, compiler_options={"xla_backend_optimization_level": level})
    expected = reference.betainc(a.astype(float), b, reference.expit(logit.astype(float)))
    assert_allclose(f(a, b, logit), expected, rtol=2e-5)

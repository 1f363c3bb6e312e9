"""Where the computed tail switches sides, the two are never mixed up."""

import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special as reference

from probjax import special


def check_incomplete_beta(level):
    a, b = np.float32(10 ** np.random.default_rng(0).uniform(-1, 1.1, (2, 20_000)))
    logit = np.log((a + 1) / (b + 1))
    f = jax.jit(special.betainc_logit, compiler_options={"xla_backend_optimization_level": level})
    expected = reference.betainc(a.astype(float), b, reference.expit(logit.astype(float)))
    assert_allclose(f(a, b, logit), expected, rtol=2e-5)


def test_incomplete_beta_on_its_seam():
    check_incomplete_beta(level=3)


@pytest.mark.slow
@pytest.mark.every_jax
def test_incomplete_beta_on_its_seam_with_multiply_adds_fused_differently(monkeypatch):
    # With the flag of `tests/compiling.py`, both levels fuse.
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    code = "from tests.special.test_seams import check_incomplete_beta; check_incomplete_beta(0)"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)

"""Moments, intervals and expectations, against SciPy and closed forms."""

import jax
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose

import probjax as pj
from probjax.distributions import Param, param
from tests.distributions.cases import CASES
from tests.marks import mostly_slow

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


@pytest.mark.parametrize("name", mostly_slow(CASES, ["Gamma", "FisherSnedecor", "Binomial"]))
def test_skewness_and_kurtosis_match_scipy(name):
    case = CASES[name]
    got = jax.jit(lambda d: (d.skewness(), d.kurtosis()))(case.make(*case.example))
    assert_allclose(got, case.reference(*case.example).stats("sk"), rtol=1e-4, atol=1e-5)


def test_moments_that_do_not_exist():
    @jax.jit
    def shape(d):
        return d.skewness(), d.kurtosis()

    index = np.array([1.5, 2.5, 3.5])
    assert_allclose(shape(pj.StudentT(index)), [[nan, nan, 0], [nan, inf, inf]])
    assert_allclose(shape(pj.InverseGamma(index)), [[nan, inf, 96**0.5], [nan, inf, inf]], 1e-6)
    assert_allclose(shape(pj.Bernoulli(probs=0.0)), [nan, nan])


def test_a_parameter_can_have_the_name_of_a_method():
    class ByMean(pj.Distribution):
        scale: Param = param(pj.constraints.positive, alias="mean")
        support = pj.constraints.nonnegative

        def _mean(self):
            return self.scale

    assert ByMean(mean=2.0).mean() == ByMean(2.0).scale == 2
    assert repr(ByMean(2.0)).startswith("ByMean(mean=2.0")
    with pytest.raises(ValueError, match="ByMean: mean must be positive"):
        ByMean(-1.0)
    with pytest.raises(NotImplementedError, match="ByMean has no formula for variance"):
        ByMean(2.0).variance()

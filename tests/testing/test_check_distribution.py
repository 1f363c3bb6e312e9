import jax
import pytest

import probjax as pj
from scripts import catalogue
from tests.distributions.examples import EXAMPLES


def test_the_catalogue_is_current():
    assert catalogue.PAGE.read_text("utf-8") == catalogue.page()


def test_every_family_has_an_example():
    classes = [
        getattr(pj, name)
        for name in pj.distributions.__all__
        if name[0].isupper() and name != "Param"
    ]
    # The values of a Joint are pytrees, which the check does not take; it has its own tests.
    assert {cls.__name__ for cls in classes} - {
        "Distribution",
        "ExponentialFamily",
        "Joint",
    } == set(EXAMPLES)


# The whole table compiles for several minutes, so `make test` takes one family of each kind.
QUICK = {
    "Normal",
    "Poisson",
    "Categorical",
    "Independent",
    "MixtureSameFamily",
    "MultivariateNormal",
}


@pytest.mark.parametrize(
    "d",
    [
        pytest.param(d, id=n, marks=() if n in QUICK else pytest.mark.slow)
        for n, d in EXAMPLES.items()
    ],
)
def test_every_family_passes(d):
    pj.testing.check_distribution(d, skip=["variance"] if isinstance(d, pj.VonMises) else [])


@pytest.mark.parametrize(
    ("hook", "spoil", "message"),
    [
        ("_sample", lambda x: 1.1 * x, "mean is"),
        ("_sample", lambda x: x[..., None], "shapes and type"),
        ("_sample", jax.lax.stop_gradient, "derivative of sample"),
        ("_log_prob", lambda x: x + 0.01, "slope"),
        ("_log_prob", jax.lax.stop_gradient, "derivative of log_prob"),
        ("_variance", lambda x: 1.3 * x, "variance is"),
        ("_entropy", lambda x: x + 0.1, "entropy is"),
        ("_mode", lambda x: x + 0.1, "mode"),
        ("_isf", lambda x: 1.2 * x, "isf"),
        ("_log_sf", lambda x: 1.01 * x, r"cdf \+ sf"),
    ],
)
def test_a_wrong_family_fails(hook, spoil, message):
    def spoiled(self, *args):
        return spoil(getattr(pj.Exponential, hook)(self, *args))

    wrong = type("Wrong", (pj.Exponential,), {hook: spoiled})
    with pytest.raises(AssertionError, match=f"Wrong: .*{message}"):
        pj.testing.check_distribution(wrong(2.0))

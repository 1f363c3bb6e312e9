import jax
import pytest

import probjax as pj
from scripts import catalogue
from tests.distributions.examples import EXAMPLES
from tests.marks import mostly_slow


@pytest.mark.slow
def test_the_catalogue_is_current():
    assert catalogue.PAGE.read_text("utf-8") == catalogue.page()


def test_every_family_has_an_example():
    classes = [
        getattr(pj, name)
        for name in pj.distributions.__all__
        if name[0].isupper() and name != "Param"
    ]
    # A Joint has no shapes or moments of its own to list.
    assert {cls.__name__ for cls in classes} - {
        "Distribution",
        "ExponentialFamily",
        "Joint",
        "JointNamed",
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


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("family", mostly_slow(EXAMPLES, QUICK))
def test_every_family_passes(family):
    d = EXAMPLES[family]
    skip = {pj.VonMises: ["variance"], pj.Masked: ["density"]}
    pj.testing.check_distribution(d, skip=skip.get(type(d), ()))


@pytest.mark.slow
def test_a_poisson_passes_in_its_other_form():
    pj.testing.check_distribution(pj.Poisson(log_rate=[-1.0, 2.0]))


def test_a_joint_is_checked_by_parts():
    pj.testing.check_distribution(pj.Joint({"a": pj.Normal(1.0, 2.0)}))
    wrong = type("Wrong", (pj.Exponential,), {"_mean": lambda self: self.rate})
    with pytest.raises(AssertionError, match="Wrong: mean is"):
        pj.testing.check_distribution(pj.Joint({"a": pj.Normal(1.0, 2.0), "b": wrong(2.0)}))


def nan_in_reverse(x):
    # With `where` the formula would be differentiated in forward mode, and be right.
    return jax.numpy.select([x < 100], [x], (x - 100) ** 0.5)


class Retraces(pj.Exponential):
    def __post_init__(self):
        super().__post_init__()
        self._set(_paired=object())


class Unchecked(pj.Exponential):
    def __post_init__(self):
        self._set(rate=jax.numpy.asarray(self.rate, "float32"))


@pytest.mark.parametrize(
    ("family", "message"), [(Retraces, "no new trace"), (Unchecked, "NaN rate must raise")]
)
def test_a_wrong_constructor_fails(family, message):
    with pytest.raises(AssertionError, match=message):
        pj.testing.check_distribution(family(2.0))


@pytest.mark.parametrize(
    ("hook", "spoil", "message"),
    [
        ("_sample", lambda x: 1.1 * x, "mean is"),
        ("_sample", lambda x: x[..., None], "shapes and type"),
        ("_sample", jax.lax.stop_gradient, "derivative of sample"),
        ("_log_prob", lambda x: x + 0.01, "slope"),
        ("_log_prob", jax.lax.stop_gradient, "derivative of log_prob"),
        ("_log_prob", nan_in_reverse, "gradients must be finite"),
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

import jax
import jax.numpy as jnp
import pytest

import probjax as pj
from tests.distributions.cases import CASES

MIXING = pj.Categorical(probs=[0.25, 0.75])
EXAMPLES = {name: case.make(*case.example) for name, case in CASES.items()} | {
    "Categorical": pj.Categorical(logits=[[0.5, -jnp.inf, 1.0], [2.0, 1.0, -1.0]]),
    "Independent": pj.Independent(pj.Exponential([[1.0, 2.0], [3.0, 4.0]]), 1),
    "MixtureSameFamily": pj.MixtureSameFamily(MIXING, pj.Uniform([-1.0, 0.5], [1.0, 3.0])),
}


def test_every_family_has_an_example():
    classes = [
        getattr(pj, name)
        for name in pj.distributions.__all__
        if name[0].isupper() and name != "Param"
    ]
    assert {cls.__name__ for cls in classes} - {"Distribution"} == set(EXAMPLES)


@pytest.mark.parametrize("d", EXAMPLES.values(), ids=EXAMPLES)
def test_every_family_passes(d):
    pj.testing.check_distribution(d)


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

import jax.numpy as jnp
import numpy as np
import pytest

import probjax as pj
from probjax import bijectors as bj
from probjax import constraints
from tests.bijectors.cases import CASES, TREES, VARIANTS, draw
from tests.marks import mostly_slow

X = np.array([-1.0, 0.3, 2.0], np.float32)
QUICK = {"Abs", "Affine", "Compose", "Concatenate", "Exp", "LowerCholesky", "Ordered", "Permute"}


def test_the_table_has_every_bijector():
    assert set(CASES | TREES) == set(bj.__all__) - {"Bijector", "biject_to", "transform_to"}
    assert all(type(b).__name__ == name for name, (b, _) in CASES.items())


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("name", mostly_slow(CASES | VARIANTS, QUICK))
def test_every_bijector_passes(name):
    b, shape = (CASES | VARIANTS)[name]
    pj.testing.check_bijector(b, draw(b, shape))


def exp(forward=lambda x: (jnp.exp(x), x), inverse=lambda y: (jnp.log(y), -jnp.log(y)), **changes):
    """``Exp`` as a user would write it, with some parts replaced."""
    members = {
        "codomain": constraints.positive,
        "sign": 1,
        "_forward_and_log_det": staticmethod(forward),
        "_inverse_and_log_det": staticmethod(inverse),
    }
    return type("Mine", (bj.Bijector,), members | changes)()


@pytest.mark.usefixtures("strict_promotion")
def test_a_users_own_bijector_passes():
    pj.testing.check_bijector(exp(), X)


def with_a_nan_gradient(x):
    return jnp.exp(x), x + jnp.where(x > 9, jnp.sqrt(x), 0)


@pytest.mark.parametrize(
    ("b", "message"),
    [
        (exp(forward=lambda x: (jnp.exp(x), -x)), "must be that of the autodiff Jacobian"),
        (exp(forward=lambda x: (jnp.exp(x), x + 1e-3)), "must be that of the autodiff Jacobian"),
        (exp(inverse=lambda y: (jnp.log(y) + 1e-3, -jnp.log(y))), "inverse must undo forward"),
        (exp(inverse=lambda y: (jnp.log(y), jnp.log(y))), "must be minus that of forward"),
        (exp(sign=-1), "sign must be that of the slope"),
        (exp(domain=constraints.positive), "x must lie in the domain"),
        (exp(codomain=constraints.unit_interval), "must lie in the codomain"),
        (exp(codomain=constraints.real), "inverse must be defined on all of the codomain"),
        (exp(forward=lambda x: (jnp.exp(x)[..., None], 0 * x.sum())), "the shape of forward"),
        (exp(forward=lambda x: (jnp.exp(x[..., ::-1]), x)), "only interact along the event axes"),
        (exp(forward=lambda x: (np.exp(x), x)), "must work under jit and vmap"),
        (exp(codomain=constraints.greater_than(0.2)), "all of the domain into the codomain"),
        (
            exp(codomain=constraints.real, inverse=lambda y: (jnp.log(abs(y)), -jnp.log(abs(y)))),
            "must reach all of the codomain",
        ),
        (
            exp(
                domain=constraints.real_vector,
                codomain=constraints.independent(constraints.positive, 1),
            ),
            "shapes of their event axes",
        ),
        (exp(forward=with_a_nan_gradient), "gradients must not be NaN"),
        (exp(inverse=lambda y: (y, y), bijective=False), "inverse must give a preimage"),
    ],
)
def test_a_wrong_bijector_fails(b, message):
    with pytest.raises(AssertionError, match=f"Mine: .*{message}"):
        pj.testing.check_bijector(b, X)


def test_a_wrong_override_of_a_public_method_fails():
    class Mine(bj.Exp):
        def inverse(self, y):
            return jnp.log(y) + 1e-2

    with pytest.raises(AssertionError, match="alone, inverse must be the same"):
        pj.testing.check_bijector(Mine(), X)


def test_a_bijector_that_mishandles_batch_axes_fails():
    class Shift(bj.Affine):
        def _forward_and_log_det(self, x):
            return x + self.loc.sum(), jnp.zeros(())

    with pytest.raises(AssertionError, match="out of vmap"):
        pj.testing.check_bijector(Shift(1.0), [[0.0, 1.0], [2.0, 3.0]])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((jnp.exp, X), TypeError, "b must be a probjax bijector"),
        ((bj.Exp(), []), ValueError, "x must not be empty"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        pj.testing.check_bijector(*arguments)

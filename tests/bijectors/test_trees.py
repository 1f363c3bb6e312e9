"""Bijectors whose values are pytrees."""

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

import probjax as pj
from probjax import bijectors as bj
from probjax import constraints as c
from tests.bijectors.cases import TREES


@pytest.mark.usefixtures("strict_promotion")
@pytest.mark.parametrize("name", TREES)
def test_passes_the_checks(name):
    pj.testing.check_bijector(*TREES[name])


def test_split_is_the_inverse_of_ravel_pytree_for_each_row():
    b, x = bj.Split({"w": (2, 3), "b": (), "rest": [1, 0]}), np.arange(16.0).reshape(2, 8)
    pieces, log_det = jax.jit(b.forward_and_log_det)(x)
    shapes = {"w": (2, 2, 3), "b": (2,), "rest": [(2, 1), (2, 0)]}
    assert jax.tree.map(np.shape, pieces) == b.forward_shape(x.shape) == shapes
    assert b.inv.forward_shape(shapes) == x.shape
    assert_array_equal(jax.vmap(lambda tree: ravel_pytree(tree)[0])(pieces), x)
    assert_array_equal(b.inv(pieces), x)
    assert log_det.tolist() == [0, 0]
    assert bj.Split((1, 2)).shapes == ((1,), (2,))


def test_a_pytree_of_sets_gives_one_map_with_the_whole_determinant():
    sets = {"scale": c.positive, "shares": (c.unit_interval, c.ordered)}
    b, split = pj.biject_to(sets), bj.Split({"scale": (), "shares": ((3,), (2,))})
    x = np.random.default_rng(0).normal(size=(4, 6)).astype(np.float32)

    @jax.jit
    def run(b):
        jacobians = jax.vmap(jax.jacfwd(lambda x: split.inverse(b(split(x)))))(x)
        y, log_det = b.forward_and_log_det(split(x))
        return (
            jacobians,
            log_det,
            -b.inv.log_det_jacobian(y),
            jax.vmap(b.log_det_jacobian)(split(x)),
        )

    jacobians, *log_dets = run(b)
    assert_allclose(log_dets, [np.linalg.slogdet(jacobians)[1]] * 3, atol=1e-5)
    assert isinstance(b["shares"][1], bj.Ordered)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: pj.biject_to({"k": c.boolean}), ValueError, r"constraint\['k'\] must be contin"),
        (lambda: pj.biject_to([c.real, pj.Normal()]), TypeError, r"\[1\] must be a probjax const"),
        (lambda: pj.biject_to({"a": c.real})({"b": 1.0}), ValueError, "must have the structure"),
        (lambda: bj.Split([2, 1])([1.0, 2.0]), ValueError, r"must end in shape \(3,\)"),
        (lambda: bj.Split([2, 1]).inverse([[1.0], [2.0]]), ValueError, r"end in shape \(2,\)"),
        (lambda: bj.Split(3), ValueError, "shapes must be a list or a dictionary"),
        (lambda: bj.Compose([bj.Split([1]).inv]), TypeError, "must map arrays to arrays"),
    ],
)
def test_errors(make, error, message):
    with pytest.raises(error, match=message):
        make()

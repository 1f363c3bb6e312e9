from collections import namedtuple

import jax.numpy as jnp
import numpy as np
import pytest

from probjax import data

Pair = namedtuple("Pair", "x y")


@pytest.mark.parametrize("array", [np.array, jnp.array])
@pytest.mark.parametrize(
    ("dtype", "result"), [("uint8", "float32"), ("float16", "float16"), ("bfloat16", "bfloat16")]
)
def test_scale_keeps_precision_and_integers_do_not_wrap(array, dtype, result):
    scaled = data.scale(np.float64(2), offset=-4)(array([0, 200], dtype))
    assert scaled.tolist() == [-4, 396]
    assert scaled.dtype == result


@pytest.mark.parametrize("channels", [(), (3,)])
def test_resize_interpolates_height_and_width_only(channels):
    images = np.zeros((2, 1, 2, *channels), np.uint8)
    images[1, :, 1] = 200
    resized = data.resize((3, 4))(images)
    assert (resized.shape, resized.dtype) == ((2, 3, 4, *channels), np.float32)
    np.testing.assert_array_equal(resized[0], 0)
    np.testing.assert_allclose(resized[1, 2].reshape(4, -1)[:, -1], [0, 50, 150, 200], rtol=1e-5)


def test_resize_takes_a_method():
    resized = data.resize((1, 4), method="nearest")(np.array([[[0, 8]]]))
    assert resized.ravel().tolist() == [0, 0, 8, 8]


def test_compose_goes_left_to_right():
    assert data.compose(lambda x: x + 1, lambda x: x * 10)(1) == 20


@pytest.mark.parametrize("container", [tuple, list, Pair._make])
def test_on_first_keeps_the_rest_and_the_container(container):
    batch = container([-1, -2])
    result = data.on_first(abs)(batch)
    assert (list(result), type(result)) == ([1, -2], type(batch))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: data.scale(2)((np.ones(2), np.ones(2))), TypeError, r"use on_first\(scale"),
        (lambda: data.scale(np.inf), ValueError, "factor must be a finite number, got inf"),
        (lambda: data.scale(1, [0, 1]), ValueError, "offset must be a finite number"),
        (lambda: data.resize(0), ValueError, "size must be at least 1, got 0"),
        (lambda: data.resize(0.5), TypeError, r"size must be an integer, got 0\.5"),
        (lambda: data.resize((1, 2, 3)), ValueError, r"\(height, width\), got \(1, 2, 3\)"),
        (lambda: data.resize(2, method="best"), ValueError, "method.*best"),
        (lambda: data.resize(2)(np.ones((4, 784))), ValueError, r"shaped.*got \(4, 784\)"),
        (lambda: data.compose([abs]), TypeError, r"transforms\[0\] must be a function"),
        (lambda: data.on_first(abs)(np.ones(3)), TypeError, "tuple or list, got ndarray"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()

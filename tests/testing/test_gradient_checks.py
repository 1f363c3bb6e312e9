import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from probjax.testing import check_backward, check_double_backward, numerical_grad
from tests.marks import mostly_slow
from tests.moments.monte_carlo import fixed

KEY, X, W = jax.random.key(0), fixed(3), fixed(30, 30)
close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6)


def skewed(x, factor):
    """`x`, with a derivative of `factor`."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (factor * g,))
    return identity(x)


def test_numerical_grad_of_several_inputs_and_outputs():
    def f(x, tree):
        return x * tree["a"], jnp.log(-abs(x)), jnp.exp(x).sum() + 1e4 * tree["b"]

    dx, tree = numerical_grad(f, (X, {"a": 2.0, "b": 7.0}), (X, None, 0.5))
    close(dx, 2 * X + np.exp(X) / 2)
    jax.tree.map(close, tree, {"a": X @ X, "b": 5000})
    assert dx.dtype == jnp.float32


def test_numerical_grad_takes_central_steps_of_eps():
    close(numerical_grad(lambda x: x**3, 1.0, 1.0, eps=0.5)[0], 3.25)


def test_numerical_grad_of_numpy_code_and_empty_arrays():
    dx, empty = numerical_grad(lambda x, e: np.sin(np.asarray(x)), [X, np.zeros((0, 2))], X)
    close(dx, X * np.cos(X))
    assert empty.shape == (0, 2)


def test_numerical_grad_keeps_the_digits_of_doubles():
    close(numerical_grad(np.sin, np.array([1e6 + 0.03]), np.ones(1))[0], np.cos(1e6 + 0.03))


def test_numerical_grad_keeps_a_function_s_draws():
    (dx,) = numerical_grad(lambda x: 1e3 + x * jax.random.normal(KEY) / 9, 1.0, 1.0, eps=1.0)
    close(dx, jax.random.normal(KEY) / 9, atol=1e-4)


def test_numerical_grad_under_transformations():
    def slope(x):
        return numerical_grad(lambda x: x**3 / 3, x, 1.0, eps=0.03)[0]

    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(slope)))(X)
    close([values, slopes], [X**2, 2 * X], atol=1e-3)


FUNCTIONS = {
    "scalar": (jnp.exp, 0.3),
    "long sum": (lambda x: (x**2).sum(), fixed(10_000)),
    "long mean": (lambda x: jnp.mean(jnp.tanh(x) ** 2), fixed(100, 100)),
    "many kinks": (jax.nn.relu, fixed(20_000)),
    "network": (lambda x: jax.nn.log_softmax(jax.nn.relu(x @ W) @ W / 30), fixed(20, 30)),
    "near a pole": (jnp.log, abs(fixed(20)) / 1000),
    "at a pole": (jnp.log, np.float32([1e-9, 1, 5])),
    "offset": (lambda x: 1e4 + x.sum(), X),
    "large": (jnp.square, 1e5 * X),
    "fast": (lambda x: jnp.sin(300 * x), X),
    "rounds inside": (lambda x: x + jnp.sin(x.astype(jnp.float32)), X),
    "float32 only": (lambda x: jax.lax.mul(x, W), W),
    "random": (lambda x: jnp.sin(x + jax.random.normal(KEY, x.shape)).mean(), fixed(3000)),
    "bfloat16": (jnp.sin, X.astype(jnp.bfloat16)),
    "python branch": (lambda x: x**2 if x.sum() > 0 else -x, X),
}


@pytest.mark.parametrize("dtype", [None, pytest.param(np.float32, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name",
    mostly_slow(
        FUNCTIONS, ["long mean", "many kinks", "at a pole", "rounds inside", "float32 only"]
    ),
)
def test_right_passes_and_five_percent_off_fails(name, dtype):
    f, x = FUNCTIONS[name]
    check_backward(f, (x,), dtype=dtype)
    with pytest.raises(AssertionError, match=r"inputs\[0\]: backward \S+, numerical [^ ,]+$"):
        check_backward(lambda x: f(skewed(x, 1.05)), (x,), dtype=dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, np.float32])
def test_the_verdict_does_not_hang_on_the_key(dtype):
    f = jax.jit(lambda x, factor: jnp.tanh(skewed(x, 1.0) * factor).prod())
    for seed in range(20):
        check_backward(f, (fixed(3, seed=seed), 0.7), key=jax.random.key(seed), dtype=dtype)


@pytest.mark.optimized
def test_round_off_in_a_right_gradient_is_allowed_for():
    check_backward(lambda x: jnp.sin(12345.678 * x), X)
    check_backward(lambda x: 1e4 * jax.nn.softmax(x).sum(), X)


def test_noise_is_not_taken_for_agreement():
    with pytest.raises(AssertionError, match="no step gave steady differences"):
        check_backward(lambda x: 1e7 + x, X, dtype=np.float32)


def test_the_message_names_the_input_and_both_values():
    with pytest.raises(AssertionError) as failure:
        check_backward(
            lambda a, t: a * skewed(t["w"], 1.05) ** 2 + t["b"], (2, {"w": 3.0, "b": 1.0})
        )
    assert str(failure.value).splitlines()[1:] == ["  inputs[1]['w']: backward 12.6, numerical 12"]


def test_a_small_input_0_is_not_hidden_by_large_ones():
    def f(first, *others):
        return skewed(first, 1.05).sum() + 1000 * jnp.sin(jnp.stack(others)).sum()

    with pytest.raises(AssertionError, match=r"\n  inputs\[0\]: [^\n]*$"):
        check_backward(f, (X, *fixed(5, 100)))


def test_cost_does_not_grow_with_the_inputs():
    def calls(count):
        seen = []

        def f(*xs):
            jax.debug.callback(lambda: seen.append(1))
            return sum(xs)

        check_backward(f, list(fixed(count, count)))
        jax.effects_barrier()
        return len(seen)

    assert calls(2) == calls(20)


def test_skipped_inputs_and_unused_outputs():
    def f(x, wrong, index):
        return (x * skewed(wrong, 2.0))[index], skewed(x, 2.0), index

    inputs, weights = (X, X, np.array([2, 0])), (np.ones(2), None, None)
    check_backward(f, inputs, weights, no_grads=[False, True, True])
    with pytest.raises(AssertionError, match=r"\n  inputs\[1\]: [^\n]*$"):
        check_backward(f, inputs, weights)


@pytest.mark.parametrize("check", [check_backward, check_double_backward])
def test_empty_arrays(check):
    check(jnp.sin, np.zeros((0, 2)))
    check(lambda x, e: (x**3 + e.sum(), e), (2.0, np.zeros(0)))


def test_a_gradient_that_is_not_finite():
    with pytest.raises(AssertionError, match=r"gradient in inputs\[0\] must be finite, got nan"):
        check_backward(lambda x: jnp.where(x > 0, jnp.sqrt(x), 0), -1.0)


class Layer(nnx.Module):
    def __init__(self, factor, sin=jnp.sin):
        self.scale, self.factor, self.sin = nnx.Param(jnp.array(X)), factor, sin
        self.norm = nnx.BatchNorm(3, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return self.sin(self.norm(x) * skewed(self.scale[...], self.factor))


def test_a_module_s_parameters_are_checked_and_its_state_left_alone():
    layer, x = Layer(1.0), fixed(5, 3)
    check_backward(layer, x)
    np.testing.assert_array_equal(layer.norm.mean[...], 0)
    with pytest.raises(AssertionError, match=r"\n  f\['scale'\]: [^\n]*$"):
        check_backward(Layer(1.05).__call__, x)
    with pytest.raises(AssertionError, match=re.escape("inputs[0]['scale']:")):
        check_backward(lambda layer: layer(x), Layer(1.05))


@pytest.mark.parametrize(
    "bound",
    [
        lambda layer: functools.partial(layer.__call__),
        lambda layer: functools.partial(lambda a, x, b: a(x) + b(x), Layer(1.0), b=layer),
    ],
)
def test_modules_in_a_partial_are_checked(bound):
    with pytest.raises(AssertionError, match=r"\n  f(\[1\])?\['scale'\]: [^\n]*$"):
        check_backward(bound(Layer(1.05)), fixed(5, 3))


def sine(curvature):
    """Its first derivative is right, and its second is multiplied by `curvature`."""
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(skewed(x, curvature)),))
    return f


@pytest.mark.parametrize("given", [(), (X,), (X, X)], ids=len)
def test_double_backward(given):
    check_double_backward(sine(1.0), X, *given)
    with pytest.raises(AssertionError, match=r"(?s)check_double_backward.*inputs\[0\]: backward"):
        check_double_backward(sine(1.05), X, *given)


def test_double_backward_follows_the_given_directions():
    def f(x, y):
        return sine(1.0)(x) + sine(1.05)(y)

    check_double_backward(f, (X, X), None, (X, None))


def test_double_backward_checks_the_dependence_on_output_gradients():
    f = jax.custom_vjp(lambda x: 2 * x)
    f.defvjp(lambda x: (2 * x, None), lambda _, g: (2 * jax.lax.stop_gradient(g),))
    with pytest.raises(AssertionError, match=r"grad_outputs\[0\]: backward 0"):
        check_double_backward(f, X)


@pytest.mark.slow
def test_double_backward_of_a_module():
    layer = Layer(1.0)
    check_double_backward(layer, fixed(5, 3), grad_grad_params=nnx.state(layer, nnx.Param))
    with pytest.raises(AssertionError, match="scale"):
        check_double_backward(Layer(1.0, sine(1.05)), fixed(5, 3))


@pytest.mark.parametrize(("dtype", "seen"), [(None, {32, 64}), (np.float32, {32}), ("e", {32, 16})])
def test_the_numerical_side_s_type_is_scoped(dtype, seen):
    widths = set()

    def f(x):
        widths.add(8 * x.dtype.itemsize)
        return skewed(x, 2.0)

    with pytest.raises(AssertionError):
        check_backward(f, X, dtype=dtype)
    assert widths == seen
    assert (jax.config.jax_enable_x64, jax.config.jax_default_device) == (False, None)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: numerical_grad(abs, X, X, eps=0), ValueError, "eps must be positive.*got 0"),
        (lambda: numerical_grad(abs, X, (X, X)), ValueError, "each of 1 outputs, got 2"),
        (lambda: numerical_grad(abs, 1, 1.0), TypeError, r"inputs\[0\] must hold floats, got 1"),
        (lambda: numerical_grad(abs, 1e6, 1.0, dtype="f"), ValueError, "eps must change"),
        (lambda: check_backward(abs, X, eps=-1.0), ValueError, "eps must be positive"),
        (lambda: check_backward(abs, X, rtol=-1.0), ValueError, "rtol must be finite and not neg"),
        (lambda: check_backward(abs, X, dtype=int), ValueError, "dtype must be a type of float"),
        (lambda: check_backward(abs, X, X[:2]), ValueError, r"must have shape \(3,\), got \(2,\)"),
        (lambda: check_backward(abs, X, no_grads=[True] * 2), ValueError, "of 1 inputs, got 2"),
        (lambda: check_backward(abs, 1, no_grads=[False]), ValueError, "no_grads must be true"),
        (lambda: check_backward(jnp.sin, np.arange(3)), ValueError, "must hold floats"),
        (lambda: check_double_backward(abs, X, no_grads=[True]), ValueError, "must hold floats"),
        (lambda: check_backward(abs, X + 1j), TypeError, r"inputs\[0\] must be real"),
        (lambda: check_backward(jnp.argmax, X), TypeError, "must return floats"),
        (lambda: jax.jit(lambda x: check_backward(abs, x))(X), TypeError, "must be concrete"),
        (lambda: check_double_backward(abs, X, X, (X, X)), ValueError, "of 1 inputs, got 2"),
        (lambda: check_double_backward(abs, X, eps=0.0), ValueError, "eps must be positive"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()

import concurrent.futures

import jax
import jax.numpy as jnp
import pytest

from probjax.nn import StochasticSequential, add_loss, collect_losses

KEY = jax.random.key(0)


def square(x):
    add_loss("size", x)
    return x**2


def test_sums_repeated_names_and_keeps_nothing_between_calls():
    f = collect_losses(lambda x: square(square(x)))
    assert f(2.0) == f(2.0) == jax.jit(f)(2.0) == (16, {"size": 6})
    assert jax.grad(lambda x: f(x)[1]["size"])(2.0) == 5
    assert jax.vmap(f)(jnp.arange(3.0))[1]["size"].tolist() == [0, 2, 6]


def test_the_nearest_collector_takes_the_loss():
    f = collect_losses(lambda x: [square(x), collect_losses(square)(3.0)])
    assert f(2.0) == ([4, (9, {"size": 3})], {"size": 2})


def test_merges_the_losses_that_a_stochastic_function_returns():
    f = collect_losses(lambda x, *, key: (square(x), {"kl": 1.0}))
    assert f(2.0, key=KEY) == (4, {"size": 2, "kl": 1})


def test_a_container_collects():
    model = StochasticSequential(square, collect_losses(square))
    assert model(2.0, key=KEY) == (16, {"0/size": 2, "1/size": 4})


def test_raises_with_no_collector_even_after_a_failed_call():
    with pytest.raises(ZeroDivisionError):
        collect_losses(lambda: square(1.0) / 0)()
    with pytest.raises(RuntimeError, match="no collector is open"):
        square(1.0)


def test_a_collector_belongs_to_its_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        error, losses = collect_losses(lambda: pool.submit(square, 1.0).exception())()
    assert "no collector is open" in str(error)
    assert losses == {}


@pytest.mark.parametrize(
    "transform",
    [jax.jit, jax.vmap, jax.jacrev, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x)],
)
def test_raises_across_a_transformation(transform):
    with pytest.raises(RuntimeError, match="transformation"):
        collect_losses(transform(square))(jnp.ones(2))


def test_losses_of_one_name_do_not_broadcast():
    with pytest.raises(ValueError, match=r"one shape, got \(3,\) and \(3, 1\)"):
        collect_losses(lambda x: square(square(x)[:, None]))(jnp.ones(3))

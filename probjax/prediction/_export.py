"""A trained model's predictions as a program that runs without probjax."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array

from probjax._promotion import standard_promotion
from probjax.data import as_arrays
from probjax.distributions import Bernoulli, Categorical, Masked
from probjax.nn import adapt, place
from probjax.prediction._forward import Likelihood, check_likelihood
from probjax.prediction._outputs import Method, OutputSampler
from probjax.prediction._pooling import Prediction

_TRIAL_ROWS = 8

_Arrays = dict[str, Array]


@standard_promotion
def export_predictor(
    model: Any,
    example: Any,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    method: Method = "auto",
    num_samples: int | None = None,
    correlated: bool = True,
    platforms: Sequence[str] | None = None,
    params: Any = None,
) -> jax.export.Exported:
    """Exports ``predict`` to StableHLO for serving, with the weights and the key built in.

    Args:
        model, likelihood, key, method, num_samples, correlated: As for ``predict``.
        example: A batch of inputs. The result takes other numbers of rows too.
        platforms: Such as ``("cpu", "cuda", "tpu")``, none of which needs to be present. By default
            this machine's.
        params: As for ``bayesianize``, with a Linen module or a function.

    Returns:
        A program whose ``serialize()`` gives bytes. ``jax.export.deserialize(bytes).call(x)`` gives
        a dictionary of arrays: ``"aleatoric"``, ``"epistemic"``, and ``"probs"`` for classes, or
        else the predictive ``"mean"`` and ``"variance"``.
    """
    caller = "export_predictor"
    model = adapt(model, params, caller)
    check_likelihood(likelihood, caller)
    placed, placement = place(model, None, None, caller)
    graphdef, state = nnx.split(placed)
    model = nnx.merge(graphdef, placement.fetch(state))
    example = jax.device_get(as_arrays(example, "example")[0])

    def for_batch(method: str) -> Callable[[Any], _Arrays]:
        sampler = OutputSampler(model, key, method, num_samples, correlated, caller, likelihood)
        return lambda x: _as_arrays(sampler(x))

    (rows,) = jax.export.symbolic_shape("rows")
    inputs = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(
            (rows, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype)
        ),
        example,
    )
    with jax.set_mesh(None):
        whole = for_batch(method)
        try:
            return jax.export.export(jax.jit(whole), platforms=platforms)(inputs)
        except (TypeError, jax.errors.InconclusiveDimensionOperation) as error:
            # The model wants its number of rows as an integer, as in `len(x)`. It can have 1.
            if not _keeps_rows_apart(for_batch("mean"), example):
                error.add_note("The model needs a fixed number of rows, and mixes them.")
                raise
        return jax.export.export(jax.jit(_row_by_row(whole)), platforms=platforms)(inputs)


def _as_arrays(p: Prediction) -> _Arrays:
    parts = {"aleatoric": p.aleatoric, "epistemic": p.epistemic}
    d = p.distribution.base if isinstance(p.distribution, Masked) else p.distribution
    if isinstance(d, Categorical | Bernoulli):
        return parts | {"probs": d.probs}
    return parts | {"mean": d.mean(), "variance": d.variance()}


def _row_by_row(f: Callable[[Any], _Arrays]) -> Callable[[Any], _Arrays]:
    def one(row: Any) -> _Arrays:
        return jax.tree.map(lambda y: y[0], f(jax.tree.map(lambda x: x[None], row)))

    return jax.vmap(one)


def _keeps_rows_apart(f: Callable[[Any], _Arrays], example: Any) -> bool:
    def varied(x: np.ndarray) -> np.ndarray:
        x = np.resize(x[:_TRIAL_ROWS], (_TRIAL_ROWS, *x.shape[1:]))
        if not jax.dtypes.issubdtype(x.dtype, np.floating):
            return x
        return (x * rng.uniform(0.5, 1, x.shape) + rng.uniform(0, 0.5, x.shape)).astype(x.dtype)

    rng = np.random.default_rng(0)
    x = jax.tree.map(varied, example)
    if all((leaf == leaf[0]).all() for leaf in jax.tree.leaves(x)):
        raise ValueError(
            "export_predictor: for a model that counts its rows, an example of integers must "
            "start with rows that differ, to show that it keeps them apart; got equal rows"
        )
    with jax.default_matmul_precision("highest"):
        together, apart = jax.jit(lambda x: (f(x), _row_by_row(f)(x)))(x)
    return all(np.allclose(together[name], apart[name], 1e-2, 1e-3) for name in together)

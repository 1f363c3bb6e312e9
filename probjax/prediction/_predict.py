"""The posterior predictive distribution: draws of the output, pooled through the likelihood."""

from typing import Any

import jax
from jax import Array
from jax.sharding import Mesh

from probjax._checks import check_count
from probjax._promotion import standard_promotion
from probjax._targets import as_prediction
from probjax.data import as_arrays
from probjax.nn import adapt
from probjax.prediction._forward import Likelihood, check_likelihood
from probjax.prediction._outputs import Method, OutputSampler
from probjax.prediction._padding import join_rows
from probjax.prediction._pooling import Prediction
from probjax.prediction._progress import row_progress


@standard_promotion
def predict(
    model: Any,
    x: Any,
    likelihood: Likelihood,
    *,
    key: Array | None = None,
    method: Method = "auto",
    num_samples: int | None = None,
    correlated: bool = True,
    batch_size: int = 1024,
    mesh: Mesh | None = None,
    params: Any = None,
    progress: bool = True,
) -> Prediction:
    """The posterior predictive distribution, with its aleatoric and epistemic uncertainty.

    The model runs in evaluation mode, whatever its own. The uncertainty is decomposed as in Depeweg
    and others (2018).

    Args:
        model: A stochastic module, a plain model as for ``bayesianize``, or an ``Ensemble``, whose
            members all count equally under every method. It is left unchanged.
        x: An array or a pytree of arrays, with one row for each example.
        likelihood: A function from the model's output to the distribution of the targets.
        key: Decides the draws. Every row meets the same weights. Only sampling needs it, and only
            for a model that draws anything.
        method: ``"sample"`` averages over draws of the weights. ``"moments"`` propagates their
            means and variances in one pass. ``"mean"`` is one pass at the posterior mean, with no
            epistemic uncertainty but that between members. ``"auto"`` samples, except where
            moments are exact and cheaper: for a full or Kronecker Laplace posterior with up to 32
            outputs in a row, unless ``num_samples`` is given.
        num_samples: The number of draws, by default 32, which members share, rounded up. A model
            that draws nothing is run once.
        correlated: Whether ``"moments"`` keeps correlations.
        batch_size: The most rows to work on at a time, which bounds the memory used.
        mesh: Devices to split the rows of each batch over, or the draws if the rows are fewer than
            they. By default the mesh that is active or that the model lives on, if any.
        params: As for ``bayesianize``, with a Linen module or a function.
        progress: Whether a call that takes long shows the time left.

    Returns:
        The distribution and the two uncertainties, for each row of ``x``.
    """
    model = adapt(model, params, "predict")
    check_count(batch_size, "batch_size", "predict")
    check_likelihood(likelihood, "predict")
    sampler = OutputSampler(model, key, method, num_samples, correlated, "predict", likelihood)
    x, rows = as_arrays(x, "x")
    sampler.spread_over(mesh, x)
    parts: list[Prediction] = []
    with row_progress("predict", rows, progress) as report:
        for part in sampler.by_batch(x, batch_size):
            if parts:
                jax.block_until_ready(parts[-1])  # Or every batch would queue up on the device.
                report(len(parts) * len(parts[0].epistemic))
            parts.append(part)
    whole = join_rows(parts, rows, 0)
    return whole._replace(distribution=as_prediction(whole.distribution))

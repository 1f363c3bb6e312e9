"""The Laplace approximation around the weights of a trained model."""

from collections.abc import Iterator
from typing import Any, Literal

import jax
from jax import Array
from jax.sharding import Mesh

from probjax._checks import as_key, check_choice, check_count
from probjax._promotion import standard_promotion
from probjax.data import pairs
from probjax.inference._gauss_newton import gauss_newton_posterior
from probjax.inference._mean_field_laplace import mean_field_posterior
from probjax.inference._options import NAME, Options
from probjax.nn import Ensemble, Prior, adapt, holds
from probjax.prediction import Likelihood, check_likelihood

_CURVATURES = ("auto", "full", "kronecker", "low_rank", "diagonal")


@standard_promotion
def laplace_posterior(
    model: Any,
    data: Any,
    likelihood: Likelihood,
    *,
    prior: Prior | None = None,
    validation_data: Any = None,
    select: Any = ...,
    params: Any = None,
    num_samples: int | None = None,
    key: Array | None = None,
    batch_size: int = 256,
    curvature: Literal["auto", "full", "kronecker", "low_rank", "diagonal"] = "auto",
    linearize: bool | None = None,
    memory_budget: int = 2**28,
    rank: int | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Any:
    """The linearized Laplace approximation (MacKay 1992) for a pretrained model, from one pass.

    The posterior is a Gaussian around the trained weights, whose precision is the prior's plus the
    generalized Gauss-Newton matrix. It belongs to the network's linearization at those weights
    (Immer, Korzepa and Bauer 2021), which is what the result runs.

    >>> import jax.numpy as jnp
    >>> import probjax as pj
    >>> data, options = (jnp.ones(3), jnp.ones(3)), {"params": 1.0, "prior": pj.Normal(0.0, 1.0)}
    >>> model = laplace_posterior(jnp.multiply, data, pj.Normal, **options)
    >>> model.curvature, round(float(model.posterior()["params"].scale), 4)
    ('full', 0.5)

    Args:
        model: A trained model, as for ``bayesianize``. It is left unchanged.
        data: The training data: ``(x, y)``, or ``(x, y, weights)`` with sample weights for each
            row or each target; or an iterable of such batches, which may be a generator.
        likelihood: A function from the model's output to the distribution of ``y``.
        prior: As for ``bayesianize``. The posterior takes only its variance. By default it is a
            normal around 0, whose scale maximizes the evidence. So does a ``LearnedNoise``.
        validation_data: Held-out data, like ``data``, whose NLL then takes the evidence's place.
        select: Which parameters get a posterior, as for ``bayesianize``: ``"head"`` gives
            last-layer Laplace, and ``nnx.LoRAParam`` a posterior over adapters.
        params: As for ``bayesianize``, with a Linen module or a function.
        num_samples: Random directions for each row, at a backward pass each, which give a Monte
            Carlo estimate of the curvature. By default there is a pass for each output, but just
            one for over 256 outputs, and fewer for the Kronecker factors of thousands of rows.
        key: Decides the draws. Only ``num_samples`` needs it.
        batch_size: The most rows to work on at a time.
        curvature: The structure of the matrix: whole, Kronecker-factored (KFAC) by layer, its
            leading eigenvectors, or its diagonal. ``"auto"`` is ``"full"`` if that fits in
            ``memory_budget`` and outputs times weights² is at most 2²³, and else ``"kronecker"``.
        linearize: ``False`` runs the network itself at each draw of the weights, which can predict
            far worse. It is the default for ``"diagonal"`` alone, whose prior is then centered on
            the weights, and as wide as the training rows allow.
        memory_budget: The most bytes for the covariance, beside one number for each weight. The
            largest Kronecker factors are diagonal if they do not fit.
        rank: For ``"low_rank"``. By default 256, or as many as fit.
        mesh: Devices to split the rows over. By default the mesh that is active or that the model
            lives on, if any.
        progress: Whether a pass over the data that takes long shows how far it has come.

    Returns:
        A ``Bayesian`` model in evaluation mode, or for an ``Ensemble`` an ensemble of those. Its
        ``curvature`` names the structure, and ``log_evidence`` estimates ``log p(y | x)``.
    """
    model = adapt(model, params, NAME)
    check_likelihood(likelihood, NAME)
    check_choice(curvature, _CURVATURES, "curvature", NAME)
    check_count(batch_size, "batch_size", NAME)
    check_count(memory_budget, "memory_budget", NAME, minimum=0)
    for name, count in ("num_samples", num_samples), ("rank", rank):
        if count is not None:
            check_count(count, name, NAME)
    if rank is not None and curvature != "low_rank":
        raise ValueError(f"{NAME}: rank needs curvature='low_rank', got {rank} and {curvature!r}")
    if linearize not in (None, True, False):
        raise TypeError(f"{NAME}: linearize must be True, False or None, got {linearize!r}")
    if prior is not None and validation_data is not None:
        raise ValueError(f"{NAME}: validation_data chooses the prior, so give only one of the two")
    key = as_key(jax.random.key(0) if key is None and num_samples is None else key, NAME)
    linearize = curvature != "diagonal" if linearize is None else linearize
    options = Options(
        *(likelihood, prior, select, num_samples, key, batch_size),
        *(curvature, linearize, memory_budget, rank, mesh, progress),
    )
    is_mean_field = curvature == "diagonal" and not linearize
    fit = mean_field_posterior if is_mean_field else gauss_newton_posterior
    validation_data = _reusable(validation_data, "validation_data")
    if isinstance(model, Ensemble):
        data = _reusable(data, "data")
        members = [fit(member, data, validation_data, options) for member in model]
        return Ensemble(members, vectorize=model.vectorize)
    if holds(model, Ensemble):
        raise ValueError(
            f"{NAME}: an Ensemble must be the outermost module, got one inside a "
            f"{type(model).__name__}. Make an ensemble of whole models"
        )
    return fit(model, data, validation_data, options)


def _reusable(data: Any, name: str) -> Any:
    return list(pairs(data, name, NAME)) if isinstance(data, Iterator) else data

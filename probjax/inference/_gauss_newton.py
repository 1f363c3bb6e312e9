"""A Laplace posterior from the Gauss-Newton matrix: chooses a structure, sums it and tunes it."""

from typing import Any

import numpy as np

from probjax._jacobians import Jacobian
from probjax.inference._accumulate import Accumulator
from probjax.inference._curvature import Curvature, DiagonalCurvature, FullCurvature
from probjax.inference._fitted import Fitted
from probjax.inference._kronecker import KroneckerCurvature
from probjax.inference._low_rank import LowRankCurvature
from probjax.inference._noise import set_noise_apart, with_noise_times
from probjax.inference._options import NAME, Options, batches, labelled, prior_variance
from probjax.inference._row_model import RowModel, check_rows_are_independent, is_rowwise
from probjax.inference._rows import Rows, local
from probjax.inference._validation import by_validation
from probjax.nn import Bayesian
from probjax.posteriors import Weights

_FULL_COST = 2**23  # The most multiplications for each row at which "auto" takes the full matrix.
_RANK = 256


def gauss_newton_posterior(
    model: Any, data: Any, validation_data: Any, options: Options
) -> Bayesian:
    start, likelihood = options.bayesianized(model, options.prior), options.likelihood
    weights, network, placement = options.placed(start, data)
    rows, noise = Rows(batches(data, "data", placement)), None
    x = rows.example(8)[0]
    with local(placement).active():
        if not (rowwise := is_rowwise(weights, network, x)):
            check_rows_are_independent(weights, network, x, NAME)
        if options.linearize:
            noise, weights, network = set_noise_apart(model, weights, network, likelihood, x)
        row_model = RowModel(weights, network, likelihood, x)
    # The result holds its arrays where the model does.
    loc = {name: w for name, w in start.weight_posterior.mean().items() if name in weights}
    priors = None if options.prior is None else {name: start.prior()[name] for name in loc}
    variances = {name: prior_variance(name, priors[name]) if priors else 1 for name in loc}
    scales = {
        n: np.broadcast_to(np.sqrt(np.asarray(v, float)), loc[n].shape)
        for n, v in variances.items()
    }
    structure, curvature = _curvature(loc, scales, row_model.jacobian, options)
    as_trained = {noise: network.trained[noise]} if noise else {}

    features = sum(scale.size for scale in as_trained.values())
    accumulate = Accumulator(curvature, row_model, placement, options, features)
    with local(placement).active():
        if features > 1 or curvature.probes is not None:
            trial = accumulate(weights, network, rows.sample())
            curvature.adapt(trial.curvature)
            # Tuning can only scale all targets' curvature alike.
            if noise and (factors := trial.residual_scales()) is not None:
                network = with_noise_times(network, noise, factors)
        totals = accumulate(weights, network, rows)

    tuned, as_trained = local(placement).fetch(
        ({n: network.trained[n] for n in as_trained}, as_trained)
    )
    network = start._network._replace(random=network.random, trained=start._network.trained | tuned)
    spectrum = curvature.spectrum(totals.curvature)
    fitted = Fitted(
        loc, network, spectrum, totals, priors, noise, as_trained, options.linearize, rowwise
    )
    if validation_data is None:
        best = fitted.by_evidence()
    else:
        best = by_validation(fitted, validation_data, row_model.jacobian.size, options, placement)
    return labelled(fitted.model(*best), structure, fitted.log_evidence(*best))


def _curvature(
    loc: Weights, scales: dict[str, np.ndarray], jacobian: Jacobian, options: Options
) -> tuple[str, Curvature]:
    structure, budget = options.curvature, options.memory_budget
    count, column = sum(w.size for w in loc.values()), sum(w.nbytes for w in loc.values())
    if structure == "auto":
        is_small = count * column <= budget and jacobian.size * count**2 <= _FULL_COST
        structure = "full" if is_small else "kronecker"
    if structure == "kronecker":
        return structure, KroneckerCurvature(loc, scales, jacobian, budget)
    if structure == "diagonal":
        return structure, DiagonalCurvature(loc, scales)
    rank = options.rank or min(_RANK, budget // column) or 1
    rank = count if structure == "full" else min(rank, count)
    if rank * column > budget:
        raise ValueError(
            f"{NAME}: the covariance must fit in memory_budget={budget:,} bytes, but with "
            f"curvature={structure!r} that of {count:,} weights takes {rank * column:,}. Use "
            "curvature='kronecker', select fewer weights, or raise memory_budget"
        )
    if structure == "full":
        return structure, FullCurvature(loc, scales)
    return structure, LowRankCurvature(loc, scales, rank)

"""``mcmc_posterior``: checks its arguments, and turns the chains' draws into a model."""

import sys
from typing import Any, Literal

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from tqdm import tqdm

from probjax._checks import as_key, require_extra
from probjax._devices import Placement, is_same_everywhere
from probjax._jaxpr import cached_jit
from probjax._promotion import standard_promotion
from probjax.data import pairs
from probjax.inference._log_posterior import LogPosterior, checked_log_posterior
from probjax.inference._mcmc.plan import NAME, Plan
from probjax.inference._mcmc.target import Target
from probjax.inference._rows import row_type
from probjax.nn import Bayesian, Ensemble, Prior, bayesianize, place
from probjax.posteriors import SampleSet
from probjax.prediction import SECONDS_PER_LINE, Likelihood, is_watched


@standard_promotion
def mcmc_posterior(
    model: Any,
    data: Any,
    likelihood: Likelihood,
    *,
    key: Array,
    method: Literal["mclmc", "nuts", "sghmc"] = "mclmc",
    prior: Prior | None = None,
    select: Any = ...,
    params: Any = None,
    num_chains: int = 8,
    num_steps: int | None = None,
    num_samples: int | None = None,
    batch_size: int | None = None,
    tolerance: float = 1e-4,
    mesh: Mesh | None = None,
    progress: bool = True,
) -> Bayesian:
    """Markov chain Monte Carlo (MCMC) over the weights of a network, with BlackJAX's samplers.

    Each chain starts from the model's weights plus noise, climbs the posterior with Adam, tunes its
    step size and metric, and then draws, as in MILE (Sommer and others 2025). A step that meets a
    NaN is undone, and a chain that cannot move goes on from the state of another.

    Args:
        model: As for ``bayesianize``, trained or not, or the result of ``bayesianize``, which then
            gives the prior and the selection. It is left unchanged.
        data: ``(x, y)`` or ``(x, y, weights)``, or an iterable of such batches, which are joined.
        likelihood: A function from the model's output to the distribution of ``y``.
        key: Decides all the draws.
        method: ``"mclmc"`` is microcanonical Langevin Monte Carlo, and ``"nuts"`` the No-U-Turn
            sampler. Both use all rows in each step. ``"sghmc"`` is stochastic-gradient Hamiltonian
            Monte Carlo, on minibatches.
        prior: As for ``bayesianize``. By default ``Normal(0, 1)``.
        select: Which parameters are sampled, as for ``bayesianize``. The others stay as they are.
        params: The variables of a Linen module, or the parameters of a function.
        num_chains: How many independent chains.
        num_steps: The steps of each chain, of which the first third are warm-up. By default 12,000
            for MCLMC, 600 for NUTS and 30,000 for SGHMC.
        num_samples: The draws to keep from all chains together. By default 1,024,
            or as many as fit in 256 MB, or as the steps allow.
        batch_size: The rows in a step of ``"sghmc"``. By default 256.
        tolerance: For ``"mclmc"``, the variance of a step's energy error for each weight, or for
            each row if those are fewer. The bias grows as its cube root.
        mesh: Devices to spread the chains over. By default the mesh that is active or that the
            model lives on, if any.
        progress: Whether to show a progress bar, and the diagnostics at the end.

    Returns:
        A ``Bayesian`` model in evaluation mode, whose posterior is a ``SampleSet``. Its dictionary
        ``diagnostics`` has the worst ``"r_hat"`` and effective sample size ``"ess"`` among the
        predictions for some training rows, their ``"median_r_hat"`` and ``"median_ess"``, the
        share of steps that were ``"divergences"``, and the number of ``"restarts"``.
    """
    key, model = as_key(key, NAME), _as_bayesian(model, prior, select, params)
    size = sum(w.size for w in model.weight_posterior.mean().values())
    plan = Plan.checked(method, num_chains, num_steps, num_samples, batch_size, tolerance, size)
    require_extra("blackjax", "mcmc", NAME)
    from probjax.inference._mcmc.diagnostics import convergence
    from probjax.inference._mcmc.sampling import sample

    model, placement = place(model, mesh, None, NAME, data)
    structure, arrays = nnx.split(model)
    model, data = nnx.merge(structure, placement.fetch(arrays)), _joined(data, placement)
    is_shown = progress and placement.is_first_process
    with jax.set_mesh(None):
        order_key, key = jax.random.split(placement.fetch(key))
        posterior = checked_log_posterior(model, data, likelihood, NAME)
        _check_inputs(posterior)
        target = Target(posterior, plan.batch_size, order_key)
        with _progress_bar(plan.num_steps, is_shown) as bar:
            run = sample(target, plan, key, placement, bar)
        report = convergence(target, run.draws)
        report |= {"divergences": run.divergences, "restarts": run.restarts}
        draws = run.draws.swapaxes(0, 1).reshape(-1, size)[-plan.num_samples :]
        result = model.with_posterior(SampleSet(jax.device_put(target.weights(draws))))
        result.diagnostics = nnx.data({n: jax.device_put(np.float32(x)) for n, x in report.items()})
    if is_shown:
        tqdm.write("  ".join(f"{name} {value:.4g}" for name, value in report.items()), sys.stderr)
    result.eval()
    return result


def _as_bayesian(model: Any, prior: Prior | None, select: Any, params: Any) -> Bayesian:
    if isinstance(model, Ensemble):
        raise TypeError(f"{NAME}: model must be one model, got an Ensemble. Pass ensemble[0]")
    if not isinstance(model, Bayesian):
        return bayesianize(model, prior=prior, select=select, params=params)
    if prior is not None or select is not ... or params is not None:
        raise ValueError(
            f"{NAME}: a Bayesian model has its own prior, select and params, so leave those out "
            f"or pass its mean_model(); got prior={prior!r} and select={select!r}"
        )
    return model


def _joined(data: Any, placement: Placement) -> Any:
    """All the batches of ``data`` as one, on the host."""
    first, *others = map(placement.adopt, pairs(data, "data", NAME))
    for other in others:
        if row_type(other) != row_type(first):
            raise ValueError(
                f"{NAME}: the batches of data must have rows alike, to be joined, got "
                f"{row_type(first)} and {row_type(other)}. Pad them to one length"
            )
    data = jax.tree.map(lambda *parts: np.concatenate(parts), first, *others)
    if placement.is_distributed and not is_same_everywhere(data):
        raise ValueError(f"{NAME}: data must be the same in each process, got different rows")
    return data


def _check_inputs(posterior: LogPosterior) -> None:
    """A step on a batch with a NaN would be undone, and its rows would silently not count."""

    @cached_jit
    def evaluate(row: Array) -> Array:
        value, gradient = jax.value_and_grad(posterior._on_rows(row[None]))(posterior.position)
        return value + 0 * sum(g.sum() for g in gradient.values())

    for x in jax.tree.leaves(posterior._data[0]):
        is_bad = ~np.isfinite(x).reshape(len(x), -1)
        # The first for each column, since a model may handle the gaps in only some.
        for row in np.unique(is_bad.argmax(0)[is_bad.any(0)]):
            if not np.isfinite(value := evaluate(row)):
                raise ValueError(
                    f"{NAME}: each row of data must have a finite log-likelihood and gradient, "
                    f"got {value} for row {row}, whose inputs hold NaN or infinity"
                )


def _progress_bar(steps: int, is_shown: bool) -> tqdm:
    pause = 0.5 if is_watched() else SECONDS_PER_LINE
    options: Any = {"mininterval": pause, "maxinterval": SECONDS_PER_LINE, "disable": not is_shown}
    return tqdm(desc="warm start", total=steps, unit="step", **options)

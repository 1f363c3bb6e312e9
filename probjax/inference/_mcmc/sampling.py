"""The schedule of a run: warm start, warm-up in windows, then draws. It replaces dead chains."""

import dataclasses
import itertools
import math
from typing import Any

import jax
import numpy as np
from jax import Array
from tqdm import tqdm

from probjax._devices import Placement
from probjax.inference._mcmc.chain import Chain, advance, warm_start
from probjax.inference._mcmc.kernels import kernel_for
from probjax.inference._mcmc.parallel import core_pool, for_each_chain
from probjax.inference._mcmc.plan import NAME, Plan, steps_after_warm_up
from probjax.inference._mcmc.target import Target

# The share of the steps by which each window has ended. The rest of the warm-up retunes the step.
_WINDOWS = (0.003, 0.007, 0.015, 0.03, 0.06, 0.13, 0.28)
# For that share of its steps MCLMC may err so much more, and soon leaves the optimizer's overfit.
_HASTY, _HASTE = 0.2, 50
_CLIMB = {"mclmc": 1 / 8, "nuts": 2, "sghmc": 1 / 3}  # Steps of Adam, for each of the sampler.
# Nothing rejects a step of SGHMC that is too long, and its chain would take long to come back.
_FIRST_STEP = {"mclmc": 1e-3, "nuts": 1e-2, "sghmc": 1e-7}
_MANY_ROWS, _OPTIMIZER_ROWS = 2048, 256  # Past so many, Adam takes more steps on minibatches.
_CALLS = 50  # At least about so many in a run, so that progress shows and Ctrl-C is heard.
_GOLDEN_RATIO = (1 + 5**0.5) / 2
_SHORTEST_CALL = 20  # A chain that has not moved in so many steps is dead.


@dataclasses.dataclass(frozen=True)
class Run:
    """What the chains drew.

    Attributes:
        draws: Shaped ``(chains, draws, weights)``.
        divergences: The share of the steps after warm-up that failed, and were undone.
        restarts: How often a chain was dead, and went on from the state of another.
    """

    draws: np.ndarray
    divergences: float
    restarts: int


def sample(target: Target, plan: Plan, key: Array, placement: Placement, bar: tqdm) -> Run:
    """Runs the chains of ``plan``, and counts their steps on ``bar``."""
    order_key, start_key, key = jax.random.split(key, 3)
    key_data, impl = jax.device_get(jax.random.key_data(key)), jax.random.key_impl(key)
    # The error gathers in the directions that the data constrain, which are no more than the rows.
    tolerance, climbed = plan.tolerance * min(target.size, target.posterior._count_rows()), target
    if target.batch_size > _MANY_ROWS:
        climbed = Target(target.posterior, _OPTIMIZER_ROWS, order_key)

    def key_for(index: Array, step: Any) -> Array:
        key = jax.random.wrap_key_data(key_data, impl=impl)
        return jax.random.fold_in(jax.random.fold_in(key, index), step)

    def start(position: Array, index: Array, steps: Array) -> Chain:
        return warm_start(
            target, climbed, position, key_for(index, 0), steps, _FIRST_STEP[plan.method]
        )

    def go_on(chain: Chain, index: Array, span: Array, ends: Array, tolerance: Array) -> Chain:
        kernel = kernel_for(plan.method, tolerance)
        return advance(target, kernel, chain, key_for(index, span[1]), span[1] - span[0], ends)

    indices = np.arange(plan.num_chains, dtype=np.int32)
    starts = target.starting_points(plan.num_chains, start_key)
    climb = plan.num_steps * _CLIMB[plan.method] * target.batch_size / climbed.batch_size
    stops, window_ends, draw_steps = _schedule(plan.num_steps, plan.num_draws)
    with core_pool() as threads:
        start_all, advance_all = (for_each_chain(f, placement, threads) for f in (start, go_on))
        chains = start_all((starts, indices), np.int32(np.clip(climb, 300, 20_000)))
        if not (is_finite := np.isfinite(chains.state.logdensity)).any():
            raise ValueError(
                f"{NAME}: the log-posterior and its gradient must be finite at the model's "
                f"weights or near them, got NaN or infinity at all {len(starts)} starting points"
            )
        chains, restarts, draws = _revived(chains, ~is_finite), (~is_finite).sum(), []
        for done, stop in itertools.pairwise([0, *stops]):
            before, span, ends = chains, np.array([done, stop], np.int32), stop in window_ends
            allowed = np.float32(tolerance * (_HASTE if stop <= _HASTY * plan.num_steps else 1))
            chains = advance_all((chains, indices), span, np.bool_(ends), allowed)
            is_dead = (chains.state.position == before.state.position).all(1)
            if stop - done >= _SHORTEST_CALL and not is_dead.all():
                chains, restarts = _revived(chains, is_dead), restarts + is_dead.sum()
            if stop == max(window_ends):
                chains = chains._replace(divergences=np.zeros_like(chains.divergences))
            if stop in draw_steps:
                draws.append(chains.state.position[:, : target.size])
            bar.set_description("sampling" if draws else "warm-up", refresh=False)
            bar.update(stop - done)
    divergences = chains.divergences.mean() / (plan.num_steps - max(window_ends))
    return Run(np.stack(draws, 1), divergences, restarts)


def _schedule(num_steps: int, num_draws: int) -> tuple[list[int], set[int], set[int]]:
    """The steps after which a call returns, those that end a window, and those that are drawn."""
    window_ends = {math.ceil(share * num_steps) for share in _WINDOWS}
    kept = steps_after_warm_up(num_steps)
    # One in each stretch, at a place that varies: even spacing could fall in step with the epochs.
    edges = np.arange(num_draws + 1) * kept // num_draws
    places = (np.arange(num_draws) * _GOLDEN_RATIO % 1 * np.diff(edges)).astype(int)
    draw_steps = set((num_steps - edges[:-1] - places).tolist())
    interval = max(_SHORTEST_CALL, num_steps // _CALLS)
    pauses = range(
        interval, num_steps if kept > interval * num_draws else num_steps - kept, interval
    )
    return sorted({*window_ends, *draw_steps, *pauses}), window_ends, draw_steps


def _revived(chains: Chain, is_dead: np.ndarray) -> Chain:
    """``chains``, with a copy of a living one in place of each dead one."""
    source = np.arange(len(is_dead))
    source[is_dead] = np.resize(source[~is_dead], is_dead.sum())
    return jax.tree.map(lambda x: x[source], chains) if is_dead.any() else chains

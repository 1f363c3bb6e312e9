"""Chooses the network's width, the sampler and its steps by the size of the table alone."""

from typing import Any

import numpy as np

_FULL_BATCH_ROWS, _BATCH_SIZE = 15_000, 512
_NUM_DRAWS = 256


def width_for(rows: int) -> int:
    return 16 if rows <= 1500 else 24 if rows <= 4000 else 32 if rows <= _FULL_BATCH_ROWS else 64


def gain_for(rows: float) -> np.ndarray:
    """The prior's scale for the hidden layers: few rows can support only a nearly linear fit."""
    return np.full(
        1, np.clip((rows / 80) ** 0.25, 0.5, 3), np.float32
    )  # Not compiled in, as 0-d is.


def sampler_options(rows: int, width: int, size: int, num_steps: int | None) -> dict[str, Any]:
    """Arguments of ``mcmc_posterior`` for a network of ``size`` weights.

    The work is counted and not timed, so that the result does not depend on the machine's speed.
    """
    is_full_batch = rows <= _FULL_BATCH_ROWS
    # In microseconds of one core, roughly: the whole, a gradient for one row, and a step.
    budget = 1e4 * np.clip(rows, 1000, _FULL_BATCH_ROWS)
    each_row = (4.5 * width + 0.07 * size) / 1000
    step = 40 + each_row * (2 * rows if is_full_batch else _BATCH_SIZE)
    num_chains = int(np.clip(2 * (budget / step // 12_000), 4, 8))
    if num_steps is None:
        num_steps = int(
            np.clip(budget / step / num_chains, 1500, 8000 if is_full_batch else 100_000)
        )
    options = {"num_chains": num_chains, "num_steps": num_steps}
    options["num_samples"] = min(_NUM_DRAWS, num_chains * (num_steps // 2))
    if is_full_batch:  # Long steps would miss the narrow posterior of a few exact rows.
        return options | {"method": "mclmc", "tolerance": float(np.clip(rows / 6e4, 1e-3, 5e-3))}
    return options | {"method": "sghmc", "batch_size": _BATCH_SIZE}

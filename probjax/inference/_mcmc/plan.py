"""How much to sample: the checked settings of a run, with their defaults."""

import dataclasses
import math
import numbers
from typing import Any, Self

from probjax._checks import check_choice, check_count

NAME = "mcmc_posterior"
_STEPS = {"mclmc": 12_000, "nuts": 600, "sghmc": 30_000}
_DRAWS, _DRAWN_WEIGHTS = 1024, 2**26  # By default, as many draws as both limits allow.


@dataclasses.dataclass(frozen=True)
class Plan:
    method: str
    num_chains: int
    num_steps: int
    num_samples: int
    batch_size: int | None
    tolerance: float

    @classmethod
    def checked(
        cls,
        method: Any,
        num_chains: Any,
        num_steps: Any,
        num_samples: Any,
        batch_size: Any,
        tolerance: Any,
        size: int,
    ) -> Self:
        """The plan for ``size`` random weights, from the arguments of ``mcmc_posterior``."""
        check_choice(method, tuple(_STEPS), "method", NAME)
        num_chains = check_count(num_chains, "num_chains", NAME)
        num_steps = _STEPS[method] if num_steps is None else num_steps
        num_steps = check_count(num_steps, "num_steps", NAME, minimum=30)
        most = num_chains * steps_after_warm_up(num_steps)
        if num_samples is None:
            num_samples = min(most, _DRAWS, max(num_chains, _DRAWN_WEIGHTS // size))
        if check_count(num_samples, "num_samples", NAME) > most:
            raise ValueError(
                f"{NAME}: num_samples must be at most {most}, the steps after warm-up in "
                f"{num_chains} chains of num_steps={num_steps}, got {num_samples}"
            )
        if method == "sghmc":
            batch_size = check_count(256 if batch_size is None else batch_size, "batch_size", NAME)
        elif batch_size is not None:
            raise ValueError(
                f"{NAME}: batch_size needs method='sghmc', got {batch_size} and {method!r}"
            )
        if not (isinstance(tolerance, numbers.Real) and 0 < float(tolerance) < math.inf):
            raise ValueError(f"{NAME}: tolerance must be positive and finite, got {tolerance!r}")
        return cls(method, num_chains, num_steps, int(num_samples), batch_size, float(tolerance))

    @property
    def num_draws(self) -> int:
        """From each chain."""
        return math.ceil(self.num_samples / self.num_chains)


def steps_after_warm_up(num_steps: int) -> int:
    return 2 * num_steps // 3

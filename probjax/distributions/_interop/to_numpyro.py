from typing import Any

from probjax._checks import require_extra
from probjax.distributions._base import Distribution
from probjax.distributions._combinators.composite import check_array_valued


def to_numpyro(distribution: Distribution) -> Any:
    """Converts a distribution to a NumPyro distribution, for use in ``numpyro.sample``.

    Draws, densities and their gradients stay probjax's. It works under plates and masks, in MCMC,
    SVI and ``Predictive``, and as a latent or an observed site.

    Args:
        distribution: Any whose values are arrays.

    Returns:
        A ``numpyro.distributions.Distribution``, whose ``distribution`` is the one given.

    Raises:
        ImportError: If NumPyro is not installed.

    >>> from probjax import Gamma
    >>> to_numpyro(Gamma(2.0, 4.0)).expand([3]).mean.tolist()
    [0.5, 0.5, 0.5]
    """
    check_array_valued(distribution, "to_numpyro: distribution")
    require_extra("numpyro", "numpyro", "to_numpyro")
    from probjax.distributions._interop.numpyro_adapter import Adapter

    return Adapter(distribution)

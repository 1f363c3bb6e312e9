"""Special functions that are accurate in float32, with derivatives.

All are elementwise: they broadcast, promote integers and follow the precision of their arguments.
An argument that is NaN or outside the domain gives NaN.
"""

from probjax.special._bessel import bessel_iv_ratio, log_bessel_i0e, log_bessel_ive
from probjax.special._densities import (
    log_beta_binomial,
    log_beta_density,
    log_beta_kernel,
    log_binomial,
    log_binomial_logit,
    log_poisson,
    poisson_deviance,
)
from probjax.special._derivatives import derivative, forward_mode, with_partials, zero_partial
from probjax.special._elementary import (
    atanh_remainder,
    deviance,
    expm1_over,
    expm1mx,
    log1mexp,
    log1p_over,
    log1pmx,
    log_quotient,
    log_ratio,
    logistic_density,
    logits_to_probs,
    probs_to_logits,
    quotient,
    xlogy,
)
from probjax.special._elementwise import elementwise, float_bits
from probjax.special._families.counts import log_hypergeometric, log_negative_binomial, log_skellam
from probjax.special._families.exponential_integral import log_scaled_exp1
from probjax.special._families.peaked_sums import (
    lattice,
    log_poisson_gamma_tail,
    log_tweedie_series,
)
from probjax.special._families.zeta import log_hurwitz_zeta, log_zeta
from probjax.special._incomplete_beta import (
    betainc,
    betainc_logit,
    betaincc,
    betainccinv,
    betaincinv,
    betaincinv_logit,
    log_betainc,
    log_betainc_logit,
    log_betainc_odds,
    log_betaincc,
)
from probjax.special._incomplete_gamma import (
    gammainc,
    gammaincc,
    gammainccinv,
    gammaincinv,
    log_gammainc,
    log_gammaincc,
)
from probjax.special._lapack import without_deadlock
from probjax.special._linalg import (
    cholesky,
    diagonal,
    pivoted_lu,
    positive_qr,
    solve_lower,
    solve_upper,
    symmetric_part,
)
from probjax.special._log_gamma import (
    LOG_SQRT_2PI,
    digamma_difference,
    factorial_remainder,
    gamma_shape_divergence,
    lgamma_bregman,
    lgamma_difference,
    log_beta,
    log_factorial,
    log_minus_digamma,
    log_student_peak,
    stirling,
    stirling_error,
    stirling_slope,
)
from probjax.special._log_series import Scaled, log_over, log_power, log_ratio_parts
from probjax.special._normal import (
    erfcx,
    log_ndtr,
    log_ndtr_difference,
    ndtr,
    ndtri,
    ndtri_exp,
    normal_hazard_excess,
    normal_hazard_integral,
    normal_tail_hazard,
)
from probjax.special._polynomials import polynomial
from probjax.special._reductions import all_last, sum_last, sum_of_log_probs
from probjax.special._rows import has_short_rows, row_max, row_sum

__all__ = [
    "bessel_iv_ratio",
    "betainc",
    "betainc_logit",
    "betaincc",
    "betainccinv",
    "betaincinv",
    "betaincinv_logit",
    "digamma_difference",
    "erfcx",
    "expm1mx",
    "gammainc",
    "gammaincc",
    "gammainccinv",
    "gammaincinv",
    "lgamma_bregman",
    "lgamma_difference",
    "log1mexp",
    "log1pmx",
    "log_bessel_ive",
    "log_beta",
    "log_beta_density",
    "log_beta_kernel",
    "log_betainc",
    "log_betainc_logit",
    "log_betaincc",
    "log_binomial",
    "log_binomial_logit",
    "log_gammainc",
    "log_gammaincc",
    "log_minus_digamma",
    "log_ndtr",
    "log_ndtr_difference",
    "log_poisson",
    "log_ratio",
    "logits_to_probs",
    "ndtr",
    "ndtri",
    "ndtri_exp",
    "poisson_deviance",
    "probs_to_logits",
    "stirling_error",
    "xlogy",
]

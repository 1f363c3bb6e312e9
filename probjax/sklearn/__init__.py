"""Estimators for scikit-learn: Bayesian neural networks for tables, with nothing to set."""

from probjax._checks import require_extra

for _module in ("sklearn", "pandas", "blackjax"):
    require_extra(_module, "sklearn", "probjax.sklearn")

from probjax.sklearn._classifier import BayesianClassifier  # noqa: E402
from probjax.sklearn._regressor import BayesianRegressor  # noqa: E402

__all__ = ["BayesianClassifier", "BayesianRegressor"]

"""Bijectors: invertible maps with their log-determinants, the parts of normalizing flows."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from probjax.bijectors._abs import Abs
from probjax.bijectors._affine import Affine
from probjax.bijectors._bijector import (
    Bijector,
    Inverse,
    as_reals,
    check_bijector_type,
    check_event_shape,
)
from probjax.bijectors._box_cox import BoxCox, YeoJohnson
from probjax.bijectors._compose import Compose
from probjax.bijectors._domain_map import biject_to, transform_to
from probjax.bijectors._exp import Exp
from probjax.bijectors._floats import straight_through, strictly_between
from probjax.bijectors._hyperbolic import log_cosh
from probjax.bijectors._image import (
    ImageSet,
    check_log_det_exists,
    clip_to_set,
    image_under,
    within_domain,
)
from probjax.bijectors._independent import Independent
from probjax.bijectors._interval import Interval, OntoInterval
from probjax.bijectors._join import Concatenate, Stack
from probjax.bijectors._linear import LULinear, TriangularLinear
from probjax.bijectors._monotone import Monotone, increasing_root
from probjax.bijectors._ordered import Ordered
from probjax.bijectors._orthogonal import DiscreteCosine, Haar, Householder
from probjax.bijectors._planar_radial import Planar, Radial
from probjax.bijectors._power import Power
from probjax.bijectors._rearrange import Identity, Permute, Reshape
from probjax.bijectors._series import Cumsum, RecursiveLinear
from probjax.bijectors._sigmoid import Sigmoid
from probjax.bijectors._simplex import SimplexToOrdered, Softmax, SoftmaxCentered, StickBreaking
from probjax.bijectors._sinh_arcsinh import SinhArcsinh
from probjax.bijectors._soft_clip import SoftClip
from probjax.bijectors._softplus import Softplus
from probjax.bijectors._spline import RationalQuadraticSpline
from probjax.bijectors._tanh import Tanh
from probjax.bijectors._trees import JointMap, Split
from probjax.bijectors._triangles import (
    CholeskyOuterProduct,
    CorrCholesky,
    CorrMatrix,
    LowerCholesky,
    LowerTriangular,
    PositiveDefinite,
    SoftplusLowerCholesky,
)
from probjax.bijectors._zero_sum import ZeroSum

__all__ = [
    "CDF",
    "Abs",
    "Affine",
    "Bijector",
    "BoxCox",
    "CholeskyOuterProduct",
    "Compose",
    "Concatenate",
    "CorrCholesky",
    "CorrMatrix",
    "Cumsum",
    "DiscreteCosine",
    "Exp",
    "Haar",
    "Householder",
    "Identity",
    "Independent",
    "Interval",
    "Inverse",
    "JointMap",
    "LULinear",
    "LowerCholesky",
    "LowerTriangular",
    "Monotone",
    "Ordered",
    "Permute",
    "Planar",
    "PositiveDefinite",
    "Power",
    "Radial",
    "RationalQuadraticSpline",
    "RecursiveLinear",
    "Reshape",
    "Sigmoid",
    "SimplexToOrdered",
    "SinhArcsinh",
    "SoftClip",
    "Softmax",
    "SoftmaxCentered",
    "Softplus",
    "SoftplusLowerCholesky",
    "Split",
    "Stack",
    "StickBreaking",
    "Tanh",
    "TriangularLinear",
    "YeoJohnson",
    "ZeroSum",
    "biject_to",
    "transform_to",
]

# `CDF` is built on the distributions, which are built on this package, so it is found on first use.
if TYPE_CHECKING:
    CDF: Callable[[Any], Bijector]
else:

    def __getattr__(name: str) -> Any:
        if name == "CDF":
            return importlib.import_module("probjax.distributions._combinators.cdf_bijector").CDF
        raise AttributeError(f"module 'probjax.bijectors' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)

"""The base classes of distributions, and the arithmetic and checks that families share."""

from probjax._checks import Shape
from probjax.distributions._base.arithmetic import divide, safe_log, safe_multiply
from probjax.distributions._base.atoms import IntervalWithAtoms, is_atom
from probjax.distributions._base.batched import Param, param
from probjax.distributions._base.centered import Centered
from probjax.distributions._base.class_probs import ClassProbs
from probjax.distributions._base.distribution import Distribution
from probjax.distributions._base.exponential_family import ExponentialFamily
from probjax.distributions._base.moments import ByCentralMoments
from probjax.distributions._base.probs import BinaryProbs
from probjax.distributions._base.tails import BothTails

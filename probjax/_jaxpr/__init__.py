"""Walking and rewriting jaxprs."""

from probjax._jaxpr import jax_internals as internals
from probjax._jaxpr.batch_axis import RowSizes, formula, row_sizes
from probjax._jaxpr.convolutions import with_fast_convolutions
from probjax._jaxpr.copies import summed_copies
from probjax._jaxpr.dependence import dependencies, mark_of, marks_in
from probjax._jaxpr.equations import ARITHMETIC, bodies, is_position, read, variables, walk
from probjax._jaxpr.exact_key import NoKeyError, exact_key
from probjax._jaxpr.fusion import broadcast_like, fused, try_fused
from probjax._jaxpr.hashing import hash_computation, hash_jaxpr
from probjax._jaxpr.jax_internals import bind, names, opened, run
from probjax._jaxpr.logarithms import opaque
from probjax._jaxpr.plain import plain_formulas
from probjax._jaxpr.program_cache import cached_compile, cached_jit
from probjax._jaxpr.rewriting import call_rewritten
from probjax._jaxpr.row_flow import is_batch_axis, rowwise_steps
from probjax._jaxpr.sums import with_safe_sums
from probjax._jaxpr.traced import Traced, partition

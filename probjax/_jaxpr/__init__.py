"""Walking and rewriting jaxprs."""

from probjax._jaxpr.batch_axis import row_sizes
from probjax._jaxpr.convolutions import with_fast_convolutions
from probjax._jaxpr.equations import (
    CALLS,
    bind,
    bodies,
    is_from_jax,
    is_known_sampler,
    is_position,
    opened,
    origin,
    read,
    run,
    scan_parts,
    users_line,
    variables,
    walk,
)
from probjax._jaxpr.traced import Traced

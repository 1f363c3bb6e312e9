"""Gradient clipping that keeps the members of an ensemble apart."""

import math
from typing import Any

import jax
import optax
from flax import nnx


def clip_each_member(max_norm: float) -> optax.GradientTransformation:
    """Gradient clipping by global norm, for each member of an ``Ensemble`` apart.

    Under one norm for all, a spike in one member would shrink the steps of the others.

    >>> optimizer = optax.chain(clip_each_member(1.0), optax.adam(1e-3))

    Args:
        max_norm: The limit on the gradient of a member's own loss, as if it were trained alone.

    Returns:
        An Optax transformation.
    """
    if not 0 < max_norm < math.inf:
        raise ValueError(f"clip_each_member: max_norm must be positive and finite, got {max_norm}")

    def clip(gradient: Any, params: Any) -> Any:
        shapes = {x.shape[:1] for x in jax.tree.leaves(gradient)}
        is_other_model = isinstance(gradient, nnx.State) and set(gradient) != {"members"}
        if is_other_model or len(shapes) != 1 or () in shapes:
            raise ValueError(
                "clip_each_member: the model must be an Ensemble, got the gradient of another, "
                f"with leading shapes {sorted(shapes)}. Use optax.clip_by_global_norm"
            )
        # The objective is the mean over members, which has divided each one's gradient.
        one = optax.clip_by_global_norm(max_norm / shapes.pop()[0])
        return jax.vmap(lambda own: one.update(own, one.init(own))[0])(gradient)

    return optax.stateless(clip)

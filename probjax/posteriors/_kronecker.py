from collections.abc import Callable, Iterator
from typing import Any, final

import jax
import jax.numpy as jnp
from jax import Array

from probjax._jacobians import Jacobian, Layout
from probjax._pytree import static
from probjax.posteriors._gaussian import GaussianPosterior
from probjax.posteriors._posterior import Weights


@final
class Kronecker(GaussianPosterior):
    """A Kronecker-factored (KFAC) Gaussian posterior, which ``laplace_posterior`` makes.

    Its blocks are independent. Each is a stack of matrices, a layer's kernel with its bias as a
    last row, and a draw of one is ``loc + left @ (scale * noise) @ rightᵀ``.

    Args:
        loc: The means, as arrays by name.
        scale: By the name of each block's kernel, an array shaped ``(stack, rows, columns)``.
        left: For any block, a basis shaped ``(stack, rows, rows)``, in place of the identity.
        right: The same for the columns.
        layouts: Which weights make each block. By default each array is one matrix, with a column
            for each entry of its last axis.
    """

    scale: Weights
    left: Weights
    right: Weights
    layouts: tuple[Layout, ...] = static(default=())

    def __post_init__(self) -> None:
        super().__post_init__()
        matrices = (Layout.matrix(name, w.shape) for name, w in sorted(self.loc.items()))
        self._set(layouts=self.layouts or tuple(matrices))
        sizes = {layout.name: layout.sizes for layout in self.layouts}
        shapes = {
            "scale": sizes,
            "left": {n: (s, i, i) for n, (s, i, _) in sizes.items() if n in self.left},
            "right": {n: (s, o, o) for n, (s, _, o) in sizes.items() if n in self.right},
        }
        for field, wanted in shapes.items():
            self._set(**{field: jax.tree.map(jnp.asarray, dict(getattr(self, field)))})
            if (got := jax.tree.map(jnp.shape, getattr(self, field))) != wanted:
                raise ValueError(f"Kronecker: {field} must have the shapes {wanted}, got {got}")

    def stddev(self) -> Weights:
        squared = jax.tree.map(jnp.square, self)
        return jax.tree.map(jnp.sqrt, squared._rotated(lambda _, scale: scale))

    def apply_root(self, noise: Weights) -> Weights:
        return self._rotated(lambda layout, scale: scale * layout.to_matrices(noise))

    def log_det_covariance(self) -> Array:
        total = jnp.zeros(())
        for _, left, right, scale in self._blocks():
            total += jnp.log(scale).sum()
            for basis, repeats in (left, scale.shape[2]), (right, scale.shape[1]):
                if basis is not None:  # One at a time: batched LAPACK calls can deadlock.
                    total += repeats * jax.lax.map(jnp.linalg.slogdet, basis)[1].sum()
        return 2 * total

    def _blocks(self) -> Iterator[tuple[Layout, Array | None, Array | None, Array]]:
        for layout in self.layouts:
            name = layout.name
            yield layout, self.left.get(name), self.right.get(name), self.scale[name]

    def _rotated(self, coordinates: Callable[[Layout, Array], Array]) -> Weights:
        """The weights that have ``coordinates(layout, scale)`` in the bases of each block."""
        weights: Weights = {}
        for layout, left, right, scale in self._blocks():
            x = coordinates(layout, scale)
            x = x if left is None else jnp.matmul(left, x, precision="highest")
            x = x if right is None else jnp.matmul(x, right.mT, precision="highest")
            weights |= layout.from_matrices(x)
        return {name: weights[name].astype(w.dtype) for name, w in self.loc.items()}

    def _footprint(self, jacobian: Jacobian) -> int:
        return jacobian.footprint(self.layouts, matrices=True)

    def _output_covariance(
        self, jacobian: Jacobian, args: Any, directions: Array, full: bool
    ) -> tuple[Array, Array]:
        output, pullback = jacobian.vjp(args, self.layouts, self.left)
        blocks = zip(pullback(directions), self._blocks(), strict=True)
        return output, sum(g.covariance(*block[1:], full) for g, block in blocks)  # type: ignore[return-value]

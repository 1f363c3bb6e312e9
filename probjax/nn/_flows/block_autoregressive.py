"""The layers of De Cao, Aziz and Titov (2019), "Block neural autoregressive flow"."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from probjax.bijectors import increasing_root
from probjax.nn._flows.layers import MAX_LOG_SCALE, Layers, Network, dense

_GAIN = 4.0  # Of the weights, which would otherwise take many steps to make a sharp bend.


class BlockAutoregressiveLayers(Layers):
    """Maps entry ``i`` to ``x[i] * exp(log_scale(x[:i])) + shift(x[: i + 1])``.

    Each entry has a block of tanh units in each hidden layer. Weights from earlier blocks are free
    and those within a block positive, so ``shift`` increases in ``x[i]``. The first term makes the
    map reach every real number.
    """

    @staticmethod
    def sizes(features: int) -> tuple[int, int]:
        return features, features

    def _masked(self, network: Network) -> Network:
        kernels = []
        for depth, kernel in enumerate(network.kernels, 1):
            rows, columns = (np.arange(n) * self.features // n for n in kernel.shape[-2:])
            within, size = rows[:, None] == columns, len(rows) // self.features
            if depth == len(network.kernels):  # Only the shift sees its entry, and starts small.
                within, size = within & (np.arange(len(columns)) % 2 == 0), 10 * size
            positive = jnp.where(within, jax.nn.softplus(_GAIN * kernel) * (2 / size), 0)
            kernels.append(jnp.where(rows[:, None] < columns, _GAIN * kernel, positive))
        # The units of a block start by bending at different places.
        block = network.biases[0].shape[-1] // self.features
        spread = np.tile(np.linspace(-3, 3, block + 2, dtype=np.float32)[1:-1], self.features)
        biases = (network.biases[0] + spread, *network.biases[1:])
        return network._replace(kernels=tuple(kernels), biases=biases)

    def _forward(self, network: Network, x: Array) -> tuple[Array, Array]:
        """The image of ``x``, and the diagonal of the Jacobian."""
        h = dense(x, network.kernels[0]) + network.biases[0]
        if self.condition is not None and network.condition_kernel is not None:
            h += dense(self.condition, network.condition_kernel)
        slopes = self._blocks(network.kernels[0])[..., 0, :]  # Of each unit, in its own entry.
        for kernel, bias in zip(network.kernels[1:], network.biases[1:], strict=True):
            h = jnp.tanh(h)
            slopes *= 1 - self._by_entry(h) ** 2
            slopes = jnp.einsum("...ij,...ijk->...ik", slopes, self._blocks(kernel))
            h = dense(h, kernel) + bias
        shift, raw = jnp.unstack(self._by_entry(h), axis=-1)
        scale = jnp.exp(MAX_LOG_SCALE * jnp.tanh(raw / MAX_LOG_SCALE))
        return x * scale + shift, scale + slopes[..., 0]

    def _by_entry(self, units: Array) -> Array:
        return units.reshape(*units.shape[:-1], self.features, units.shape[-1] // self.features)

    def _blocks(self, kernel: Array) -> Array:
        """Those on the diagonal, along a new axis."""
        n, (*batch, rows, columns) = self.features, kernel.shape
        return jnp.einsum("...ijik->...ijk", kernel.reshape(*batch, n, rows // n, n, columns // n))

    def _layer(self, network: Network, x: Array, *, inverse: bool) -> tuple[Array, Array]:
        if not inverse:
            y, slopes = self._forward(network, x)
            return y, jnp.log(slopes).sum(-1)

        def solve(found: Array, i: Array) -> tuple[Array, None]:
            def excess(entry: Array) -> Array:
                return (self._forward(network, found.at[..., i].set(entry))[0] - x)[..., i]

            root = increasing_root(excess, x[..., i])
            return found.at[..., i].set(jnp.where(jnp.isfinite(x[..., i]), root, x[..., i])), None

        found = jax.lax.scan(solve, jnp.zeros_like(x), jnp.arange(self.features))[0]
        return found, -jnp.log(self._forward(network, found)[1]).sum(-1)

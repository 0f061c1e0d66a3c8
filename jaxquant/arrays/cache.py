"""Keys or values for attention, kept as int8."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike
from numpy.lib.array_utils import normalize_axis_index

from jaxquant.arrays.rounding import round_rows
from jaxquant.arrays.serialization import Serializable
from jaxquant.arrays.spec import Spec

INT8 = Spec("int8")


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class KVCache(Serializable):
    """An int8 cache of attention's keys or values, with a scale for each vector on the last axis.

    Attributes:
        codes: The int8 values, `[..., feature]`.
        scale: The float32 scales, `[..., 1]`.
        dtype: The float dtype that `read` returns.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> keys = jq.KVCache.zeros((1, 4, 128, 64))  # batch, head, position, feature
        >>> keys = keys.update(jnp.ones((1, 4, 1, 64)), start=5, axis=2)
        >>> float(keys.read()[0, 0, 5, 0]), keys.nbytes
        (1.0, 34816)
    """

    codes: Array
    scale: Array
    dtype: jnp.dtype = field(metadata={"static": True})

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike = jnp.float32) -> "KVCache":
        """Makes an empty cache.

        Args:
            shape: At least two axes, of which the last holds the features.
            dtype: The float dtype that `read` returns.

        Returns:
            A cache that reads as zeros.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jaxquant as jq
            >>> jq.KVCache.zeros((128, 64), jnp.bfloat16).read().dtype.name
            'bfloat16'
        """
        if len(shape) < 2 or not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(
                f"Expected a float dtype and at least two axes, got {jnp.dtype(dtype)}{[*shape]}."
            )
        scale = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(jnp.zeros(shape, jnp.int8), scale, jnp.dtype(dtype))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the values."""
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and scales take."""
        return self.codes.nbytes + self.scale.nbytes

    def describe(self) -> str:
        """Describes the format, which `flax.serialization` checks on restoring.

        Returns:
            One line of text.
        """
        return "an int8 cache"

    def update(self, new: Array, start: ArrayLike, axis: int) -> "KVCache":
        """Quantizes new vectors and writes them, as `lax.dynamic_update_slice_in_dim` would.

        Args:
            new: Floats of the cache's shape, except along `axis`.
            start: The first position to write. It may be traced.
            axis: The axis of positions, which cannot be the last.

        Returns:
            A new cache.

        Examples:
            >>> import jax.numpy as jnp
            >>> import jaxquant as jq
            >>> cache = jq.KVCache.zeros((3, 8)).update(jnp.ones((1, 8)), start=1, axis=0)
            >>> cache.codes[:, 0].tolist()
            [0, 127, 0]
        """
        axis = normalize_axis_index(axis, len(self.shape))
        if axis == len(self.shape) - 1 or new.shape[-1] != self.shape[-1]:
            raise ValueError(
                f"A cache of shape {self.shape} takes whole vectors of {self.shape[-1]} features, "
                f"got shape {new.shape} to write along axis {axis}."
            )
        codes, grid = round_rows(lax.stop_gradient(new), INT8)
        levels = INT8.levels.decode(codes[..., 0, :], grid.zero_point).astype(jnp.int8)
        return replace(
            self,
            codes=lax.dynamic_update_slice_in_dim(self.codes, levels, start, axis),
            scale=lax.dynamic_update_slice_in_dim(self.scale, grid.scale[..., 0], start, axis),
        )

    def read(self) -> Array:
        """Dequantizes the cache.

        In a decoding step of a converted model, the products that use the result read the codes
        instead.

        Returns:
            Floats of the cache's shape and dtype.

        Examples:
            >>> import jaxquant as jq
            >>> jq.KVCache.zeros((3, 8)).read().shape
            (3, 8)
        """
        return (self.codes.astype(jnp.float32) * self.scale).astype(self.dtype)

"""Low-rank adapters over stored weights (QLoRA)."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxquant._errors import suggestion
from jaxquant.arrays import QArray, Spec, dequantize
from jaxquant.arrays.matrices import Matrices
from jaxquant.arrays.qarray import Adapter
from jaxquant.arrays.rounding import uniform_noise
from jaxquant.arrays.storing import check_finite, store
from jaxquant.recipe import Recipe, Rule, matches
from jaxquant.tree import flatten, is_stored

__all__ = ["Adapter", "attach", "init", "merge"]


def init(
    qparams: Any, key: Array, rank: int = 8, patterns: str | Sequence[str] = "**"
) -> dict[str, Adapter]:
    """Makes low-rank adapters for quantized weights. They start as no change.

    Args:
        qparams: A pytree that holds `QArray`s.
        key: A random key.
        rank: The inner size of each adapter.
        patterns: Which weights get one: a pattern as in `Rule`, or several.

    Returns:
        An `Adapter` for each matching weight, by its path.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> qparams = {"kernel": jq.quantize(jnp.ones((64, 32)), jq.Spec("int4"))}
        >>> adapters = jq.lora.init(qparams, jax.random.key(0), rank=4)
        >>> adapters["kernel"].down.shape, adapters["kernel"].up.shape
        ((1, 64, 4), (1, 4, 32))
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a positive int, got {rank!r}.")
    patterns = [patterns] if isinstance(patterns, str) else list(patterns)
    stored = _stored(qparams)
    if not stored:
        raise ValueError("Adapters go on stored weights, but there are none. Use jq.convert first.")
    Recipe(rules=[Rule(pattern, None) for pattern in patterns]).check_rules(stored, stored)
    adapters = {}
    for number, (path, q) in enumerate(stored.items()):
        if any(matches(pattern, path) for pattern in patterns):
            down, up = _shapes(q, rank)
            noise = jax.random.normal(jax.random.fold_in(key, number), down, jnp.float32)
            adapters[path] = Adapter(noise / math.sqrt(down[-2]), jnp.zeros(up, jnp.float32))
    return adapters


def attach(qparams: Any, adapters: Mapping[str, Adapter]) -> Any:
    """Adds adapters to quantized weights, for training. Gradients go to the adapters alone.

    Nothing is computed or copied, so call it inside the loss function.

    Args:
        qparams: A pytree that holds `QArray`s.
        adapters: Adapters by path, as `init` returns them.

    Returns:
        The same tree, in which each of those weights stands for `weight + down @ up`.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> qparams = {"kernel": jq.quantize(jnp.ones((64, 32)), jq.Spec("int4"))}
        >>> adapters = jq.lora.init(qparams, jax.random.key(0), rank=4)
        >>> jq.lora.attach(qparams, adapters)["kernel"].adapter is adapters["kernel"]
        True
    """
    stored = _stored(qparams)
    for path, adapter in adapters.items():
        if path not in stored:
            raise ValueError(f"No stored weight is called {path!r}.{suggestion(path, stored)}")
        expected, got = _shapes(stored[path], adapter.down.shape[-1]), [x.shape for x in adapter]
        if got != expected:
            raise ValueError(f"The adapter of {path!r} needs shapes {expected}, got {got}.")
        stored[path] = replace(stored[path], adapter=adapter)
    paths, leaves, tree = flatten(qparams)
    return tree.unflatten(map(stored.get, paths, leaves))


def merge(qparams: Any, adapters: Mapping[str, Adapter], spec: Spec | None = None) -> Any:
    """Folds adapters into their weights and quantizes the sums, for inference.

    An adapter's change is mostly below half a step, which rounding to the nearest level would undo.
    So in the weight's own format, a sum that would lose much of its change is rounded
    stochastically, with a fixed seed.

    Args:
        qparams: A pytree that holds `QArray`s.
        adapters: Adapters by path, as `init` returns them.
        spec: The format of the merged weights. By default, each keeps its own.

    Returns:
        The same tree, with new codes for those weights and no adapters on them.

    Examples:
        >>> import jax
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> qparams = {"kernel": jq.quantize(jnp.ones((64, 32)), jq.Spec("int4"))}
        >>> adapters = jq.lora.init(qparams, jax.random.key(0), rank=4)
        >>> jq.lora.merge(qparams, adapters, jq.Spec("int8"))
        {'kernel': QArray(int8, shape=(64, 32), dtype=float32)}
    """

    def merged(q: QArray, path: str) -> QArray:
        exact = replace(q, dtype=jnp.dtype(jnp.float32))
        w, base = dequantize(exact), dequantize(replace(exact, adapter=None))
        name, change = f"The merged weight {path!r}", w - base
        if spec:
            return replace(store(w, spec, q.layout, name), dtype=q.dtype)
        stored = _store_like(exact, w, name, None)
        if jnp.vdot(dequantize(stored) - base, change) < 0.9 * jnp.vdot(change, change):
            stored = _store_like(exact, w, name, jnp.uint32(zlib.crc32(path.encode())))
        return replace(stored, dtype=q.dtype)

    paths, leaves, tree = flatten(attach(qparams, adapters))
    return tree.unflatten(merged(q, p) if p in adapters else q for p, q in zip(paths, leaves))


def _store_like(q: QArray, w: Array, name: str, seed: Array | None) -> QArray:
    """Quantizes `w` in `q`'s basis, with `q`'s scales or new ones, whichever err less."""
    exact = q.unrounded(w)
    noise = None if seed is None else uniform_noise(exact.shape, seed)
    codes = Matrices.on_grid(exact, q.spec, q.matrices().grid(), noise, q.packing).codes
    kept = replace(q, codes=codes.reshape(q.codes.shape), adapter=None)
    check_finite(w, name)
    fresh = Matrices.quantize(exact, q.spec, seed, q.packing)
    options = kept, kept.with_matrices(fresh)
    return min(options, key=lambda option: float(((dequantize(option) - w) ** 2).sum()))


def _stored(qparams: Any) -> dict[str, QArray]:
    paths, leaves, _ = flatten(qparams)
    return {path: leaf for path, leaf in zip(paths, leaves) if is_stored(leaf)}


def _shapes(q: QArray, rank: int) -> list[tuple[int, ...]]:
    stack, (_, depth, columns) = q.stack_shape, q.item_layout.matrices_shape
    return [(*stack, depth, rank), (*stack, rank, columns)]

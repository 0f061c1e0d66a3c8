import jax
import jax.numpy as jnp

import jaxquant as jq
from jaxquant.tree import is_stored
from tests.helpers import assert_close, relative_error


def stored_leaves(params):
    return [leaf for leaf in jax.tree.leaves(params, is_leaf=is_stored) if is_stored(leaf)]


def total(tree):
    return sum(
        jnp.sin(x).sum() for x in jax.tree.leaves(tree) if jnp.issubdtype(x.dtype, jnp.floating)
    )


def usual_report(*args):
    """At the default precision, which the tests raise on a GPU."""
    with jax.default_matmul_precision(None):
        return str(jq.report(*args))


def check(fn, params, *args, weights=1, on_kernels=True, differentiable=True):
    """Holds the transform, stored and in training, to `fn` itself on the dequantized weights."""
    # Three bits, so that a weight left float, or read from the wrong place, is far off.
    spec = jq.Spec("int3", group_size=32)
    apply = jq.quantized(fn, jq.Recipe(spec))
    stored = jq.convert(apply, params, *args)
    assert len(stored_leaves(stored)) == weights
    rounded = jq.dequantize_tree(stored)
    expected = jax.jit(lambda p: fn(p, *args))(rounded)
    assert_close(apply(stored, *args), expected, 3e-4)
    assert_close(apply(params, *args), expected)
    assert ("dequantized" not in usual_report(apply, stored, *args)) == on_kernels
    if differentiable:
        gradient = jax.jit(jax.grad(lambda p: total(apply(p, *args))))(params)
        assert_close(gradient, jax.jit(jax.grad(lambda p: total(fn(p, *args))))(rounded), 1e-4)

    apply = jq.quantized(fn, jq.Recipe(spec, jq.Spec("int8", group_size=32)))
    y = apply(stored, *args)
    assert_close(y, expected, 0.05)
    assert_close(apply(params, *args), y)
    if on_kernels and "matmul" in str(jq.report(apply, stored, *args)):
        assert relative_error(jax.tree.leaves(y)[0], jax.tree.leaves(expected)[0]) > 1e-4
    return stored

"""Trees to save, and what it means to come back bit for bit."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from jaxquant.arrays import Layout
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.qarray import Adapter
from jaxquant.arrays.storing import stored_shapes
from tests.helpers import normal

RECIPE = jq.Recipe(
    jq.Spec("int8"),
    jq.Spec("int8", symmetric=False, learn="step"),
    static=True,
    rules=[("**/head/*", None), ("a", jq.Spec("nf4"), None), ("b", jq.Spec("int4", search=True))],
    gradients=jq.Spec("fp8_e5m2"),
    scale_table=jq.ScaleTable({("fc", "Out"): "NONE"}, default="KL"),
)


def arbitrary(spec, shape, contract_axes=0, stack_axes=()):
    """A stored weight with random bits in every array, made without compiling a quantizer."""
    layout, rng = Layout.from_axes(shape, contract_axes, stack_axes), np.random.default_rng(0)
    q = stored_shapes(jax.ShapeDtypeStruct(shape, jnp.float32), spec, layout)
    q = jax.tree.map(
        lambda x: np.frombuffer(rng.bytes(x.size * x.dtype.itemsize), x.dtype).reshape(x.shape), q
    )
    return jax.device_put(q)


def with_extras(q):
    *stack, depth, columns = *q.codes.shape[:-3], *q.item_layout.matrices_shape[1:]
    order = np.broadcast_to(np.arange(depth, dtype=np.int32)[::-1], (*stack, depth))
    return dataclasses.replace(
        q,
        adapter=Adapter(normal(1, *stack, depth, 2), normal(2, *stack, 2, columns)),
        basis=Basis(normal(3, *stack, depth), jnp.asarray(order), 4),
    )


def assert_identical(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert type(a) is type(e)
        if not hasattr(e, "dtype"):
            assert a == e or repr(a) == repr(e) == "nan"
            continue
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        assert getattr(a, "weak_type", False) == getattr(e, "weak_type", False)
        if jnp.issubdtype(e.dtype, jax.dtypes.prng_key):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        assert np.asarray(a).tobytes() == np.asarray(e).tobytes()

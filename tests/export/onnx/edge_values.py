"""Arrays of the values at which two implementations tend to part, and how to compare results."""

import jax.numpy as jnp
import numpy as np

from jaxquant.export.onnx.graph import carrier, is_float


def dtypes(names):
    return tuple(jnp.dtype(getattr(jnp, name)) for name in names.split())


BOOL = dtypes("bool_")
SIGNED = dtypes("int4 int8 int16 int32 int64")
UNSIGNED = dtypes("uint4 uint8 uint16 uint32 uint64")
INTEGERS = SIGNED + UNSIGNED
WIDE_FLOATS = dtypes("float32 float64")
FLOATS = dtypes("bfloat16 float16") + WIDE_FLOATS
SMALL_FLOATS = dtypes(
    "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3 float8_e3m4"
    " float8_e4m3b11fnuz float8_e8m0fnu float4_e2m1fn"
)
NUMBERS = INTEGERS + FLOATS
ALL = BOOL + NUMBERS

NOT_FINITE = [np.nan, -np.nan, np.inf, -np.inf]
# Where integer types end, small floats overflow, and exponentials and their relatives underflow.
POWERS = 2.0 ** np.array([3, 4, 7, 8, 15, 16, 24, 31, 32, 63, 64])
BORDERS = [464, 480, 61440, 65520, 6, 9, 17, 20, 26, 87, 89, 104, 710]
TIES_AND_ROOTS = [0.5, 1.5, 2.5, 0.49999997, 4.5, 17, 19, 257, 2049, np.pi / 2, np.pi, 100 * np.pi]


def edges(dtype):
    """No subnormal float32 or float64 is among them, since XLA takes those for zero on a CPU."""
    if dtype == np.bool_:
        return np.array([False, True])
    if not is_float(dtype):
        info = jnp.iinfo(dtype)
        ends = [int(info.min), int(info.max), int(info.max) // 2 + 1, info.bits, 2**31, 2**32]
        near = {n + step for n in [0, 2, -2, *ends] for step in (-1, 0, 1)}
        return np.array(sorted(n for n in near if info.min <= n <= info.max), dtype)
    info = jnp.finfo(dtype)
    eps, tiny, largest = (float(x) for x in (info.eps, info.tiny, info.max))
    sizes = [0, 1, 2, 3, 1 - eps, 1 + eps, 1e-3, 1e-8, 1e-20, tiny, largest]
    sizes += [*POWERS, *BORDERS, *TIES_AND_ROOTS]
    return _cast([*sizes, *np.negative(sizes), *(POWERS - 1), *NOT_FINITE], dtype)


def anything(rng, dtype, shape):
    """Edge values, and others of every magnitude."""
    if is_float(dtype):
        largest_power = np.log10(float(jnp.finfo(carrier(dtype)).max)) - 8
        powers = rng.choice([1, 2, largest_power], shape) * rng.uniform(-1, 1, shape)
        others = _cast(rng.choice([-1, 1], shape) * 10**powers, dtype)
    else:
        others = (rng.integers(-(2**63), 2**63, shape) >> rng.integers(0, 64, shape)).astype(dtype)
    return _mix(rng, 0.6, rng.choice(edges(dtype), shape), others)


def tied(rng, dtype, shape):
    """A few values, often repeated, among them both zeros."""
    few = np.concatenate([rng.choice(edges(dtype), 3), _cast([0.0, -0.0], dtype)])
    few = np.concatenate([few, _cast(NOT_FINITE, dtype)]) if is_float(dtype) else few
    return rng.choice(rng.choice(few, rng.integers(1, 6)), shape)


def summable(rng, dtype, shape):
    """Values whose short sums and products are the same in any order."""
    if not is_float(dtype):
        return anything(rng, dtype, shape)
    numbers = rng.choice([-2, -1, -1, -0.0, 0, 1, 1, 1, 2], shape)
    return _cast(_mix(rng, rng.choice([0, 0.04]), rng.choice(NOT_FINITE, shape), numbers), dtype)


def positive(rng, dtype, shape):
    """Rows of one magnitude each, some of them zero, infinite or NaN."""
    sizes = rng.choice([0, 1e-15, 1e-3, 1, 1e15, np.inf, np.nan], shape[0])
    return _cast((rng.uniform(0.5, 1, shape).T * sizes).T, dtype)


def positions(rng, dtype, shape):
    """Small ones that repeat, and ones that are far out of any range."""
    return _mix(rng, 0.2, rng.choice(edges(dtype), shape), rng.integers(-1, 6, shape).astype(dtype))


def assert_same(actual, expected, ulps, has_signed_zeros, label):
    """`actual` has the carrier of JAX's dtype. Floats may be `ulps` apart, relative to size."""
    expected, dtype = np.asarray(expected), expected.dtype
    assert (actual.shape, actual.dtype) == (expected.shape, carrier(dtype)), label
    if not is_float(dtype):
        np.testing.assert_array_equal(actual, expected.astype(actual.dtype), label)
        return
    if dtype.itemsize == 2:  # These compute in float32.
        actual, ulps = _cast(actual, dtype), min(ulps, 4)
    if dtype.itemsize == 8:  # XLA's own float64 functions are some hundreds of places off.
        ulps *= 32
    smallest = float(jnp.finfo(carrier(dtype)).tiny)
    actual, expected = _cast(actual, np.float64), _cast(expected, np.float64)
    error = ulps * float(jnp.finfo(dtype).eps)
    underflow = max(smallest, error * float(jnp.finfo(dtype).tiny)) * (1 + error)
    np.testing.assert_allclose(actual, expected, error, underflow, err_msg=label)
    if has_signed_zeros:
        zeros = (actual == 0) & (expected == 0)
        np.testing.assert_array_equal(np.signbit(actual[zeros]), np.signbit(expected[zeros]), label)


def _mix(rng, share, some, others):
    return np.where(rng.random(np.shape(some)) < share, some, others)


def _cast(values, dtype):
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values).astype(dtype)

"""For each rule, the functions that reach it and the operands that it may meet."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core.primitives import add_jaxvals_p

import jaxquant as jq
from jaxquant.arrays.basis import Basis, _rotate
from jaxquant.arrays.rounding import Grid
from jaxquant.export.onnx.graph import is_float
from jaxquant.kernels.operands import DECODE, Coded
from jaxquant.ops.derivatives import straight_through
from jaxquant.ops.numerics import divide, largest_magnitude
from tests.export.onnx.edge_values import (
    ALL,
    BOOL,
    FLOATS,
    INTEGERS,
    NUMBERS,
    SIGNED,
    SMALL_FLOATS,
    WIDE_FLOATS,
    anything,
    dtypes,
    positions,
    positive,
    summable,
    tied,
)

FLOAT32, FLOAT8, INT32 = dtypes("float32"), SMALL_FLOATS[:2], np.dtype(np.int32)
# One of each group of dtypes that take the same way through a rule which only moves elements.
SOME = dtypes("bool_ int4 int16 uint32 uint64 bfloat16 float32")
BYTES_UP = tuple(dtype for dtype in ALL if dtype.name not in ("int4", "uint4"))
INDICES = dtypes("int8 uint8 int32 uint32 int64 uint64")

# The error of a float32 function that both sides approximate, in units of its precision.
APPROXIMATE = 32


class Operand(NamedTuple):
    """Without a dtype, it takes each of its case's."""

    shape: tuple[int, ...]
    draw: Callable = anything
    dtype: np.dtype | None = None


class Case(NamedTuple):
    """XLA leaves open the sign of a sum of zeros, so those do not have `signed_zeros`."""

    fn: Callable
    dtypes: tuple[np.dtype, ...]
    operands: tuple[Operand, ...]
    ulps: int = 0
    signed_zeros: bool = True
    weights: jq.QArray | None = None

    def __call__(self, weights, operands):
        return self.fn(*operands) if weights is None else self.fn(weights, *operands)


def each(fn, dtypes, count=1, ulps=0):
    """An elementwise function."""
    return Case(fn, dtypes, (Operand((2048,)),) * count, ulps)


def on_block(fn, dtypes=SOME, draw=anything, **options):
    return Case(fn, dtypes, (Operand((4, 3, 5), draw),), **options)


def adding(fn, dtypes, *shapes):
    return Case(fn, dtypes, tuple(Operand(shape, summable) for shape in shapes), signed_zeros=False)


def index(*shape, dtype=INT32):
    return Operand(shape, positions, dtype)


def casts(x):
    """To every dtype, and back to one in which the rounding shows."""
    wide = jax.dtypes.canonicalize_dtype(np.float64)
    targets = [t for t in ALL if t == jax.dtypes.canonicalize_dtype(t)]
    targets += SMALL_FLOATS[:-1] if x.dtype == np.float32 else ()
    # XLA flushes what would be a subnormal float32.
    x = jnp.where(abs(x) < 1e-37, x * 0, x) if x.dtype == np.float64 else x
    ys = {t.name: lax.optimization_barrier(lax.convert_element_type(x, t)) for t in targets}
    return {name: y.astype(wide) if is_float(y.dtype) else y for name, y in ys.items()}


def bitcasts(x):
    """The bits of a NaN are not kept, in ONNX as on a GPU."""
    width = jax.dtypes.itemsize_bits
    sources = [t for t in NUMBERS + FLOAT8 if width(t) == width(x.dtype)]
    ys = {t.name: lax.bitcast_convert_type(x, t) for t in sources}
    return {name: lax.select(x == x, y, jnp.zeros_like(y)) for name, y in ys.items()}


def with_constants(fn, x, y):
    constants = [0.0, -0.0, 1.0, np.nan] if is_float(x.dtype) else [0, 1]
    return [fn(x, y), fn(y[0], x), *(fn(x, np.array(c).astype(x.dtype)) for c in constants)]


def binary(fn):
    return lambda x, y: [fn(x, y), fn(y[0], x)]


APPROXIMATED = "acos acosh asin asinh atan atanh cbrt cos cosh erf exp expm1 log log1p"
APPROXIMATED += " rsqrt sin sinh sqrt tan tanh"

ELEMENTWISE = {
    **{name: each(getattr(lax, name), FLOATS, ulps=APPROXIMATE) for name in APPROXIMATED.split()},
    "logistic": each(lax.logistic, WIDE_FLOATS, ulps=APPROXIMATE),
    # These lose a further digit or two in XLA or here, through an exponent that was rounded.
    "erfc": each(lax.erfc, FLOATS, ulps=8 * APPROXIMATE),
    "exp2": each(lax.exp2, WIDE_FLOATS, ulps=32 * APPROXIMATE),
    "log2": each(jnp.log2, WIDE_FLOATS, ulps=APPROXIMATE),
    "pow": [
        each(lax.pow, FLOATS, 2, APPROXIMATE),
        Case(
            lax.pow, WIDE_FLOATS, (Operand((512,)), index(512, dtype=np.dtype("i1"))), APPROXIMATE
        ),
    ],
    "integer_pow": [
        each(lambda x: [lax.integer_pow(x, n) for n in (0, 1, 2, 5)], INTEGERS),
        each(
            lambda x: [lax.integer_pow(x, n) for n in (0, 3, -1)] + [(x + 1) ** -2],
            WIDE_FLOATS,
            ulps=2,
        ),
    ],
    "abs": each(lax.abs, SIGNED[1:] + FLOATS),
    **{name: each(getattr(lax, name), NUMBERS) for name in ("neg", "sign", "square")},
    **{name: each(getattr(lax, name), FLOATS) for name in ("ceil", "floor", "is_finite")},
    "round": each(lambda x: [lax.round(x, method) for method in lax.RoundingMethod], FLOATS),
    **{name: each(binary(getattr(lax, name)), NUMBERS + FLOAT8, 2) for name in ("add", "sub")},
    "polynomial": adding(lambda x, terms: jnp.polyval(terms, x), WIDE_FLOATS, (99,), (4,)),
    "add_any": each(add_jaxvals_p.bind, FLOAT32, 2),
    "mul": [
        each(binary(lax.mul), NUMBERS + FLOAT8, 2),
        each(partial(lax.mul, out_dtype=np.int32), dtypes("int8 uint16"), 2),
    ],
    **{name: each(getattr(lax, name), NUMBERS, 2) for name in ("div", "rem")},
    "divide": each(lambda x, y: jnp.where(x == x, divide(x, y), x), FLOAT32, 2),
    **{n: each(partial(with_constants, getattr(lax, n)), ALL, 2) for n in ("max", "min")},
    "clamp": [
        each(lax.clamp, NUMBERS, 3),
        each(lambda x: [jax.nn.relu6(x), lax.clamp(0.0, x, -1.0), lax.clamp(0.0, x, 0.0)], FLOAT32),
    ],
    **{name: each(getattr(lax, name), ALL, 2) for name in ("eq", "ne", "ge", "gt", "le", "lt")},
    "select_n": [
        each(lambda x, y: [lax.select(x < y, x, y), lax.select(x != y, x, y)], ALL, 2),
        each(lambda x: [jnp.where(x != 0, 1, x), jnp.where(x > 0, -0.0, x)], FLOAT32),
        Case(lambda x, i: lax.select_n(i % 3, *x), SOME, (Operand((3, 99)), index(99))),
    ],
    **{n: each(getattr(lax, f"bitwise_{n}"), BOOL + INTEGERS, 2) for n in ("and", "or", "xor")},
    "not": each(lax.bitwise_not, BOOL + INTEGERS),
    **{
        name: each(partial(with_constants, getattr(lax, name)), INTEGERS, 2)
        for name in ("shift_left", "shift_right_logical", "shift_right_arithmetic")
    },
    "convert_element_type": [
        each(casts, ALL),
        each(lambda x: x.astype(np.float32), SMALL_FLOATS),
        each(lambda x: x.astype(np.int8), FLOAT8),
        # This format has no NaN, and takes a zero of either sign for it.
        each(lambda x: x.astype(SMALL_FLOATS[-1]), FLOAT32)._replace(signed_zeros=False),
    ],
    "bitcast_convert_type": each(bitcasts, NUMBERS + FLOAT8),
    "largest_magnitude": [
        on_block(lambda x: [largest_magnitude(y, (1,)) for y in (x, x[:, :0])], FLOATS, tied),
    ],
}


def over_axes(reduce):
    return lambda x: [reduce(x, (2,)), reduce(x, (1, 0)), reduce(x, ()), reduce(x[:, :0], (1,))]


def running(scan):
    return lambda x: [scan(x, 2), scan(x, 0, reverse=True)]


def finds(find, x):
    return [find(x, 0, np.int32), find(x, 2, np.uint8)]


def search(side):
    return Case(
        lambda x, y: jnp.searchsorted(jnp.sort(x), y, side, method="compare_all"),
        SOME,
        (Operand((9,), tied), Operand((40,), tied)),
    )


def sorts(x):
    order = lax.broadcasted_iota(np.int32, x.shape[1:], 1)
    return [lax.sort((x[0], order), num_keys=1), lax.sort((x[1], x[2], order), 0, num_keys=2)]


LONG = (Operand((3, 5, 70), tied),)
REDUCTIONS = {
    **{n: Case(over_axes(getattr(lax, n)), ALL, LONG) for n in ("reduce_max", "reduce_min")},
    **{n: on_block(over_axes(getattr(lax, n)), BOOL, tied) for n in ("reduce_and", "reduce_or")},
    **{
        name: adding(over_axes(getattr(lax, name)), NUMBERS, (4, 3, 5))
        for name in ("reduce_prod", "reduce_sum")
    },
    **{n: adding(running(getattr(lax, n)), NUMBERS, (2, 3, 3)) for n in ("cumprod", "cumsum")},
    **{n: on_block(running(getattr(lax, n)), SOME[1:], tied) for n in ("cummax", "cummin")},
    "cumlogsumexp": on_block(
        lambda x: lax.cumlogsumexp(x + 4, 1), WIDE_FLOATS, summable, ulps=APPROXIMATE
    ),
    **{n: Case(partial(finds, getattr(lax, n)), ALL, LONG) for n in ("argmax", "argmin")},
    "top_k": Case(lambda x: [lax.top_k(x, 1), lax.top_k(x, 9), lax.top_k(x, 0)], BYTES_UP, LONG),
    "sort": Case(sorts, ALL, LONG),
    "le_to": search("right"),
    "lt_to": search("left"),
    "call_hi_primitive": search("left"),
}


def pads(x):
    fill = x[0, 0, 0]
    return [
        lax.pad(x, fill, [(1, -1, 0), (-2, 3, 2), (-7, 4, 0)]),
        lax.pad(x[:0], fill, [(1, 1, 1), (0, 0, 0), (0, -1, 0)]),
        lax.pad(fill, fill, []),
    ]


def iotas(x):
    return [lax.broadcasted_iota(x.dtype, (2, n), 1) for n in (0, 7 if x.itemsize == 1 else 600)]


SHAPES = {
    "reshape": on_block(lambda x: [lax.reshape(x, (6, 10), (2, 0, 1)), x[:0].reshape(5, 0)]),
    "squeeze": on_block(lambda x: x[:1].squeeze(0)),
    "transpose": on_block(lambda x: [x.T, x.T.T], SOME + FLOAT8),
    "broadcast_in_dim": on_block(lambda x: lax.broadcast_in_dim(x[:1], (2, 3, 4, 5), (0, 1, 3))),
    "iota": on_block(iotas, NUMBERS),
    "tile": on_block(lambda x: [lax.tile(x, (1, 2, 1)), lax.tile(x, (0, 1, 1))]),
    "concatenate": on_block(lambda x: lax.concatenate([x, x[:, :0], x[:, 1:]], 1)),
    "stack": on_block(lambda x: jnp.stack([x, x[::-1]], 2)),
    "split": on_block(lambda x: lax.split(x, [1, 0, 4], 2)),
    "unstack": on_block(lambda x: jnp.unstack(x, axis=1)),
    "slice": on_block(lambda x: [x[1:, ::2, :4], x[2:2]]),
    "rev": on_block(lambda x: lax.rev(x, (0, 2))),
    "pad": on_block(pads, ALL),
    "copy": on_block(jnp.copy),
    "device_put": on_block(jax.device_put, FLOAT32),
    "name": on_block(lambda x: checkpoint_name(x, "x"), FLOAT32),
    "optimization_barrier": on_block(lambda x: lax.optimization_barrier((x, x[0])), FLOAT32),
    "stop_gradient": on_block(lax.stop_gradient, FLOAT32),
}

# Windows of two rows, which may overlap or lie partly outside.
GATHER = lax.GatherDimensionNumbers((1, 2), (1,), (0, 1))
SCATTER = lax.ScatterDimensionNumbers((1, 2), (1,), (0, 1))


def gathers(x, at):
    gather = partial(lax.gather, x, dimension_numbers=GATHER, slice_sizes=(2, 1, 5))
    # JAX checks the bounds of a 64-bit index by its low half alone.
    return [gather(at, mode="clip"), gather(at >> 32 if at.itemsize == 8 else at, mode="fill")]


def scatters(scatter, dtypes, draw, signed_zeros=True):
    def fn(x, at, new):
        return [
            scatter(x, at, new, SCATTER, mode="drop"),
            scatter(
                x, at[0], new[0], lax.ScatterDimensionNumbers((0, 1), (1,), (0, 1)), mode="clip"
            ),
            scatter(x, at[:0], new[:0], SCATTER),
        ]

    operands = Operand((6, 3, 5), draw), index(12, 2), Operand((12, 2, 5), draw)
    return Case(fn, dtypes, operands, signed_zeros=signed_zeros)


def by_each_index_dtype(fn, *shape):
    return Case(fn, INDICES, (Operand((6, 3, 5), anything, FLOAT32[0]), index(*shape, dtype=None)))


def slices(x, at):
    return [
        lax.dynamic_slice_p.bind(x, *at, slice_sizes=(2, 1, 5)),
        lax.dynamic_slice(x[0, 0, 0], [], []),
    ]


def updates(x, at):
    return [lax.dynamic_update_slice_p.bind(x, new, *at) for new in (x[:2, :1], x[:0], x[::-1])]


BLOCK = Operand((6, 3, 5))
INDEXING = {
    "gather": [
        Case(gathers, SOME, (BLOCK, index(12, 2))),
        by_each_index_dtype(gathers, 12, 2),
        Case(lambda x, i: jnp.take_along_axis(x, i, 1), FLOAT32, (BLOCK, index(6, 4, 5))),
    ],
    "scatter": [
        scatters(lax.scatter, SOME, anything),
        by_each_index_dtype(lambda x, at: lax.scatter(x, at, x[:, :2], SCATTER, mode="drop"), 6, 2),
        Case(jax.vmap(lambda x, i: x.at[i].set(x[0], mode="clip")), FLOAT32, (BLOCK, index(6, 4))),
    ],
    "scatter-add": [
        scatters(lax.scatter_add, NUMBERS, summable, signed_zeros=False),
        adding(
            lambda x: [x.at[...].add(x), x.at[::2].add(1.0), x[0].at[()].add(1.0)], FLOAT32, (5,)
        ),
    ],
    "scatter-mul": scatters(lax.scatter_mul, NUMBERS, summable),
    "scatter-max": scatters(lax.scatter_max, ALL, tied),
    "scatter-min": scatters(lax.scatter_min, ALL, tied),
    "dynamic_slice": [Case(slices, SOME, (BLOCK, index(3))), by_each_index_dtype(slices, 3)],
    "dynamic_update_slice": [
        Case(updates, SOME, (BLOCK, index(3))),
        by_each_index_dtype(updates, 3),
    ],
}


def only_finite(x):
    return jnp.nan_to_num(x, posinf=0, neginf=0)


def dots(x, y):
    stacked = (((2,), (0,)), ((0,), (1,)))
    return [lax.dot_general(x, y, stacked), lax.dot_general(x[..., :0], y[:0], stacked)]


def convolutions(x, w):
    conv = partial(lax.conv_general_dilated, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    # XLA may or may not multiply a weight by the padding, and an input by other groups' zeros.
    w = only_finite(w)
    return [
        conv(x, w, (2, 1), "SAME", rhs_dilation=(1, 2)),
        conv(only_finite(x), w[:, :, :1], (1, 1), ((-1, 2), (0, 1)), (2, 1), feature_group_count=2),
        conv(x[:, :0], w, (1, 1), ((2, 2), (0, 0))),
    ]


def windows(primitive):
    def pool(x, size, strides, padding, spacing=(1, 1, 1), dilation=(1, 1, 1)):
        return primitive.bind(
            x,
            window_dimensions=size,
            window_strides=strides,
            padding=padding,
            base_dilation=spacing,
            window_dilation=dilation,
        )

    none = ((0, 0),) * 3
    return lambda x: [
        pool(x, (1, 2, 3), (1, 1, 2), ((0, 0), (1, 0), (1, 1))),
        pool(x, (2, 2, 1), (1, 1, 1), ((0, 0), (2, -1), (0, 0)), (2, 1, 1), (1, 2, 1)),
        pool(x[..., :1], (1, 1, 2), (1, 1, 1), ((0, 0), (0, 0), (1, 1)), dilation=(1, 1, 2)),
        pool(jnp.pad(x, ((0, 0), (0, 0), (2, 2))), (1, 1, 2), (1, 1, 2), none),
    ]


POOLED = dtypes("int8 uint32 int64 bfloat16 float32 float64")
PRODUCTS = {
    "dot_general": [
        adding(dots, BYTES_UP, (2, 3, 5), (5, 2, 4)),
        adding(
            partial(lax.dot, preferred_element_type=np.int32), dtypes("int8 uint8"), (3, 9), (9,)
        ),
        adding(partial(lax.dot, preferred_element_type=np.float32), FLOAT8, (3, 9), (9,)),
    ],
    "ragged_dot_general": Case(
        lambda x, w, sizes: lax.ragged_dot(x, only_finite(w), sizes % 3),
        dtypes("int32 float32"),
        (Operand((6, 4), summable), Operand((3, 4, 2), summable), index(3)),
        signed_zeros=False,
    ),
    "conv_general_dilated": adding(convolutions, POOLED, (2, 4, 5, 2), (3, 2, 2, 4)),
    "reduce_window_sum": adding(windows(lax.reduce_window_sum_p), POOLED, (4, 3, 5))._replace(
        ulps=2
    ),
    "reduce_window_max": on_block(windows(lax.reduce_window_max_p), POOLED, tied),
    "reduce_window_min": on_block(windows(lax.reduce_window_min_p), POOLED, tied),
}


def loops(x, counts):
    def loop(x, count):
        return lax.while_loop(
            lambda c: c[0] < count, lambda c: (c[0] + 1, jnp.roll(c[1], 1)), (0, x)
        )

    return [loop(x, counts[0] % 4), jax.vmap(loop)(x, counts % 4)]


def scans(x):
    def step(last, row):
        return row, (last, last[:0])

    return [lax.scan(step, x[0], x, reverse=True), lax.scan(step, x[0], x[:0])]


def with_own_derivative(kind):
    fn = kind(lambda x: -x)
    fn.defjvps(None) if kind is jax.custom_jvp else fn.defvjp(lambda x: (-x, ()), lambda _, g: (g,))
    return each(fn, FLOAT32)


CONTROL = {
    "cond": Case(
        lambda x, i: lax.switch(i, [jnp.flip, lambda x: x, jnp.ones_like], x),
        SOME,
        (BLOCK, index()),
    ),
    "while": Case(loops, SOME, (BLOCK, index(6))),
    "scan": on_block(scans),
    "jit": each(jax.jit(lax.neg), FLOAT32),
    "remat2": each(jax.checkpoint(lax.neg), FLOAT32),
    "custom_jvp_call": with_own_derivative(jax.custom_jvp),
    "custom_vjp_call": with_own_derivative(jax.custom_vjp),
}

WEIGHTS = jq.quantize(np.random.default_rng(0).uniform(1, 2, (32, 16)), jq.Spec("int8"))
FILTERS = jq.quantize(
    np.random.default_rng(1).uniform(1, 2, (3, 3, 4, 8)), jq.Spec("int8"), (0, 1, 2)
)


def with_weights(fn, weights, *operands, recipe="w8"):
    """All terms have one sign, so that each sum is as precise as they are."""
    return Case(jq.quantized(fn, recipe), FLOAT32, operands, APPROXIMATE, False, weights)


def convolve(w, x):
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def attend(w, query, keys):
    return jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", matmul(w, query), keys) / 64) @ keys


def matmul(w, x):
    return jnp.matmul(x, w, precision="highest")


OURS = {
    "quantized_product": [
        with_weights(matmul, WEIGHTS, Operand((9, 32), positive)),
        with_weights(convolve, FILTERS, Operand((9, 4, 4, 4), positive), recipe="w8a8"),
    ],
    "quantized_ragged_product": with_weights(
        lambda w, x: lax.ragged_dot(x, w, jnp.array([4, 5]), precision="highest"),
        jq.quantize(
            np.random.default_rng(2).uniform(1, 2, (2, 32, 16)), jq.Spec("int8"), 1, stack_axes=0
        ),
        Operand((9, 32), positive),
    ),
    "quantized_lookup": with_weights(lambda w, i: w.T[i], WEIGHTS, index(40)),
    "dequantize": with_weights(lambda w, i: [w.T[i], w * i], WEIGHTS, index()),
    "attention": with_weights(
        attend, WEIGHTS, Operand((2, 1, 32), positive), Operand((2, 128, 16), positive)
    ),
    "surrogate": each(lambda x: straight_through(-x, x), FLOAT32),
    "claim": with_weights(matmul, WEIGHTS, Operand((9, 32), positive)),
    "hadamard": adding(lambda x: _rotate(x, 4), FLOAT32, (1, 9, 16)),
    # ONNX's quantizer keeps no NaN.
    "round_to_grid": each(
        lambda x: [
            jq.Range(-4.0, 127 / 32, 1.0).fake_quantize(jnp.nan_to_num(x), spec)
            for spec in (jq.Spec("int8", symmetric=False), jq.Spec("int4"), jq.Spec("int16"))
        ],
        FLOAT32,
        ulps=1,
    )._replace(signed_zeros=False),
    "hadamard_down": adding(lambda x: Basis(block=4).from_stored(x), FLOAT32, (1, 16, 9)),
    "decode": Case(
        lambda x, scale: [DECODE(Coded(x, Grid(s, 3.0))) for s in (scale, np.float32(0.25))],
        dtypes("uint8"),
        (Operand((9, 32)), Operand((9,), positive, np.dtype(np.float32))),
    ),
    "fake_quant": each(lambda x: jq.fake_quant(x, -1.0, 2.0, bits=4), FLOAT32, ulps=1),
}

# Primitives that one device's programs do not hold, and a covered one that has the same rule.
SAME_RULE = {
    **dict.fromkeys(("layout_constraint", "pvary", "reshard", "sharding_constraint"), "copy"),
}

GROUPS = (ELEMENTWISE, REDUCTIONS, SHAPES, INDEXING, PRODUCTS, CONTROL, OURS)
CASES = {
    name: cases if isinstance(cases, list) else [cases]
    for group in GROUPS
    for name, cases in group.items()
}

"""Kernels run here on buffers that touch a forbidden page, so a stray access ends the process."""

import ctypes
import mmap

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxquant import Spec
from jaxquant.arrays.basis import Basis
from jaxquant.arrays.rounding import Grid
from jaxquant.kernels.attention import AttentionLayout, Source, Strided
from jaxquant.kernels.cpu import attention, norm, products, winograd
from jaxquant.kernels.operands import After, Before, Operands, Settings
from jaxquant.kernels.program import Program, Step
from jaxquant.kernels.window import Window
from jaxquant.native import ffi
from jaxquant.native.kernel import Kernel
from tests.helpers import normal
from tests.kernels.products import FIRST, quantize

A8, BOTH = Spec("int8", symmetric=False), np.arange(2, dtype="i4")
INPUTS = tuple(Step("input", number=i) for i in range(3))
NORM = Program((*INPUTS[:2], Step("reduce_sum", (0,)), Step("mul", (0, 1)), Step("sub", (3, 2))))
GATE = Program((*INPUTS, Step("mul", (0, 1)), Step("add", (3, 2))))
NO_ERROR = ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: None)


def guarded(array, is_at_end):
    pages = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, pages + 2 * mmap.PAGESIZE), np.uint8)
    for offset in (0, pages + mmap.PAGESIZE):
        address = ctypes.c_void_p(memory.ctypes.data + offset)
        assert ctypes.CDLL(None).mprotect(address, mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (pages - array.nbytes) * is_at_end
    copy = memory[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def run_guarded(kernel, results, operands, is_at_end):
    """Stands in for XLA, with one thread."""
    inputs = [guarded(np.asarray(x), is_at_end) for x in jax.tree.leaves(operands)]
    outputs = [guarded(np.zeros(r.shape, r.dtype), is_at_end) for r in results]
    arrays = inputs + outputs
    dims = [np.array(x.shape, np.int64) for x in arrays]
    buffers = [ffi.Buffer(data=x.ctypes.data, dims=d.ctypes.data) for x, d in zip(arrays, dims)]
    table = np.array([ctypes.addressof(buffer) for buffer in buffers])
    api = ffi.Api(XLA_FFI_ThreadPool_NumThreads=ctypes.cast(NO_ERROR, ctypes.c_void_p))
    frame = ffi.CallFrame(api=ctypes.addressof(api))
    frame.args.args, frame.rets.rets = table.ctypes.data, table[len(inputs) :].ctypes.data
    kernel.link()
    handler = kernel.load()
    ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(handler)(ctypes.byref(frame))
    return outputs


@pytest.fixture(autouse=True)
def guard_pages(monkeypatch):
    called = []

    def call(kernel, results, *operands):
        called.append(kernel)
        low, high = (run_guarded(kernel, results, operands, side) for side in (False, True))
        assert low[0].any() and (low[0] == high[0]).all()
        return list(map(jnp.asarray, low))

    monkeypatch.setattr(Kernel, "call", call)
    yield called
    assert called


def run(operands, settings):
    tuned = (each for each in products.implementations("") if each.accepts(operands, settings))
    next(tuned).run(operands, settings)


@pytest.mark.slow_except("int8-None")
@pytest.mark.parametrize(
    ("spec", "activations"),
    [
        (Spec("int4", group_size=32, search=True), Spec("int8", group_size=32)),
        (Spec("int8"), None),
        (Spec("mxfp8"), None),
    ],
    ids=str,
)
def test_matmul(spec, activations):
    for rows, depth, columns in [(1, 1, 1), (11, 333, 49)]:
        weights = quantize(normal(1, 2, depth, columns), spec)
        run(Operands(normal(0, 2, rows, depth), weights, BOTH), Settings(activations=activations))


@pytest.mark.slow
def test_rotated_matmul():
    x, weights = normal(0, 2, 7, 328), quantize(normal(1, 2, 328, 49), Spec("int8"))
    run(
        Operands(x, weights, BOTH, Before(basis=Basis(block=8))), Settings(activations=Spec("int8"))
    )


def test_matmul_with_all_that_comes_before_and_after():
    x, weights = normal(0, 2, 7, 332), quantize(normal(1, 2, 332, 49), Spec("int8"))
    whole, (scale, shift, term) = normal(2, 2, 7, 49), normal(3, 3, 2, 49)
    before = Before((normal(4, 2, 332),), Basis(normal(5, 2, 332), block=4))
    after = After(scale, shift, whole, (whole,), (term,), Grid(jnp.ones(2), jnp.ones(2)))
    run(Operands(x, weights, BOTH, before, after), Settings(norm=NORM, program=GATE, output=A8))


@pytest.mark.parametrize(("rows", "length"), [(3, 1027), (11, 67)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_attention(rows, length, dtype):
    width, scale = 13, normal(2, 2, length, 1) if dtype == "int8" else None
    queries, cache = normal(0, 2, rows, width), (9 * normal(1, 2, length, width)).astype(dtype)
    sources = [Source(queries), *[Source(cache, scale)] * 2, Source(normal(3, rows, length) > 0)]
    by_row, by_key = (
        Strided(0, (rows * width, width), 0, 1),
        Strided(0, (length * width, 0), width, 1),
    )
    places = by_row, by_key, by_key, Strided(0, (0, length), 1, 0)
    programs = Program((*INPUTS[:2], Step("add", (0, 1)))), Program(INPUTS[:1])
    layout = AttentionLayout((2, rows), length, width, width, places, by_row, *programs)
    attention.attend([], sources, layout, queries)


def test_norm():
    x = normal(0, 3, 37)
    norm.norm(x, x, (normal(1, 1, 37),), NORM)


@pytest.mark.parametrize("size", [(1, 1), (3, 3)])
@pytest.mark.parametrize("is_coded", [False, True])
def test_windows_with_no_padding(size, is_coded):
    weights = quantize(normal(1, 1, 19 * size[0] * size[1], 70), Spec("int8"))
    operands = Operands(normal(0, 1, 2, 5, 7, 19), weights, FIRST)
    run(operands, Settings(Window("conv", size), activations=A8 if is_coded else None))


@pytest.mark.slow
def test_patches_that_overhang_the_image(monkeypatch, guard_pages):
    monkeypatch.setenv("JAXQUANT_KERNEL", "portable")
    weights = quantize(normal(1, 1, 9 * 16, 19), Spec("int8"))
    operands = Operands(normal(0, 1, 2, 7, 8, 16), weights, FIRST, after=After(normal(2, 1, 19)))
    run(operands, Settings(Window("conv", (3, 3), padding=((1, 1), (1, 1))), activations=A8))
    assert isinstance(guard_pages[-1], winograd.Winograd)


@pytest.mark.slow_except("True-conv-1", "False-max-1")
@pytest.mark.parametrize(("operation", "groups"), [("conv", 1), ("conv", 19), ("max", 1)])
@pytest.mark.parametrize("is_coded", [False, True])
def test_layer(operation, groups, is_coded):
    window = Window(operation, (3, 3), (2, 1), padding=((1, 1), (1, 1)), groups=groups)
    weights = (
        quantize(normal(1, 1, 171 // groups, 19), Spec("int8")) if operation == "conv" else None
    )
    operands = Operands(normal(0, 1, 2, 5, 7, 19), weights, FIRST, after=After(normal(2, 1, 19)))
    run(operands, Settings(window, activations=A8 if is_coded else None))

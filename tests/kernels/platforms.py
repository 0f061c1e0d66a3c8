"""Short ways to see what an accelerator would do, on a machine that has none."""

import math
import re
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
from jax import lax

import jaxquant as jq
from jaxquant.kernels import registry
from tests.helpers import normal

WIDTH = 4096


def bfloat16(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def convolve(w, x, padding="SAME", **options):
    names = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, w, (2, 1), padding, dimension_numbers=names, **options)


def matmul(w, x):
    return x @ w


def stored(fn, recipe, platform, w, x):
    """The quantized `fn`, and its weights for a platform. `w` and `x` may be types."""
    apply, ranges = jq.quantized(fn, recipe), None
    if apply.recipe.static:
        small = [normal(0, *(min(n, 8) for n in a.shape), dtype=a.dtype) for a in (w, x)]
        ranges = jq.calibrate(apply, small[0], [small[1]])
    convert = jax.jit(lambda w, x: jq.convert(apply, w, x))
    q = convert(w, x) if isinstance(w, jax.Array) else convert.eval_shape(w, x)
    return lambda q, x: apply(q, x, ranges=ranges), jq.repack(q, platform)


def training_step(preset, gradients):
    apply = jq.quantized(matmul, replace(jq.preset(preset), gradients=jq.Spec(gradients)))
    return jax.grad(lambda w, x: (apply(w, x, rounding_key=jax.random.key(0)) ** 2).sum(), (0, 1))


def run_as(platform, fn, *args, **options):
    """The result and the program, here, with a platform's forms or else the definitions."""
    jitted = jax.jit(lambda *args: fn(*args), **options)
    with mock.patch.dict(registry.FOLDERS, dict.fromkeys(registry.FOLDERS, platform)):
        return jitted(*args), jitted.lower(*args).compile()


def lowered(platform, fn, *args):
    return jax.export.export(jax.jit(fn), platforms=[platform])(*args).mlir_module()


def products(text, operation="dot_general"):
    """For each one in a StableHLO program, its operands' `(shape, dtype)`."""
    signatures = re.findall(rf"{operation}\b.* : \((.*)\) ->", text)
    return [_tensors(signature)[:2] for signature in signatures]


def largest_float32(text):
    return max(math.prod(shape) for shape, dtype in _tensors(text) if dtype == "f32")


def _tensors(text):
    found = re.findall(r"tensor<((?:\d+x)*)(\w+)>", text)
    return [(tuple(map(int, re.findall(r"\d+", shape))), dtype) for shape, dtype in found]

"""Random products and programs. `--hypothesis-profile=thorough` tries many more."""

import jax
import jax.numpy as jnp
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from jax import lax

import jaxquant as jq
from tests.helpers import assert_close, normal

SPECS = st.sampled_from(
    [
        jq.Spec("int4", group_size=32, search=True),
        jq.Spec("int8"),
        jq.Spec("int3", group_size=32),
        jq.Spec("nvfp4"),
    ]
)
DTYPES = st.sampled_from([jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16])


def check(fn, w, x, spec):
    """On the kernels and in training, the transform gives `fn` of the rounded weight."""
    apply = jq.quantized(fn, jq.Recipe(spec))
    stored = jq.convert(apply, w, x)
    expected = jax.jit(fn)(jq.dequantize(stored), x)
    tolerance = max(3e-4, 4 * float(jnp.finfo(x.dtype).eps))
    assert_close(apply(stored, x), expected, tolerance)
    assert_close(apply(w, x), expected, tolerance)


@pytest.mark.slow
@given(st.data(), SPECS, DTYPES, st.booleans())
def test_any_dot_general(data, spec, dtype, is_on_left):
    def some(letters, least=0):
        return letters[: data.draw(st.integers(least, 2))]

    batch, contract, rows, columns = some("ab"), some("cd", 1), some("ef"), some("gh")
    sizes = {
        c: data.draw(st.sampled_from([3, 1, 2, 7, 20] if c in "cg" else [2, 1, 3]))
        for c in "abcdefgh"
    }
    sizes["c"] = max(sizes["c"], 2)  # A product that sums one term has no weight.
    axes = [data.draw(st.permutations(batch + contract + own)) for own in (rows, columns)]
    x, w = (normal(i, *map(sizes.get, own), dtype=dtype) for i, own in enumerate(axes))
    order = -1 if is_on_left else 1
    numbers = [[list(map(own.index, some)) for own in axes[::order]] for some in (contract, batch)]
    check(lambda w, x: lax.dot_general(*(x, w)[::order], numbers), w, x, spec)


@pytest.mark.slow
@given(st.data(), SPECS, st.sampled_from(["H", "HW"]), st.sampled_from([1, 2, 17]))
def test_any_convolution(data, spec, space, groups):
    def each(low, high):
        return [data.draw(st.integers(low, high)) for _ in space]

    names = ["".join(data.draw(st.permutations(own + space))) for own in ("C", "IO", "C")]
    names = "N" + names[0], names[1], "N" + names[2]
    inputs, outputs = (data.draw(st.sampled_from([3, 1, 18])) for _ in range(2))
    sizes = {"N": 2, "C": groups * inputs, "I": inputs, "O": groups * outputs}
    x, w = (
        normal(i, *map((sizes | dict(zip(space, each(*span)))).get, names[i]))
        for i, span in enumerate([(7, 12), (1, 3)])
    )
    window = each(1, 3), list(zip(each(-1, 3), each(0, 2))), None, each(1, 2)
    check(lambda w, x: lax.conv_general_dilated(x, w, *window, names, groups), w, x, spec)


VIEWS = {
    "transpose": lambda w: w.swapaxes(-1, -2),
    "reshape": lambda w: w.reshape(1, -1, w.shape[-1]),
    "slice": lambda w: w[..., w.shape[-1] // 3 :],
    "stride": lambda w: w[:, ::2],
    "reverse": lambda w: w[::-1, ::-1],
    "join": lambda w: jnp.concatenate([w, w[:, :1]], axis=1),
    "stack": lambda w: jnp.stack([w[-1], w[0]]),
}
CONSTRUCTS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "scan": lambda f: lambda w, x: lax.map(lambda layer: f(layer[None], x), w).sum(0),
    "cond": lambda f: lambda w, x: lax.cond(jnp.array(True), f, lambda w, x: -f(w, x), w, x),
    "vmap": lambda f: lambda w, x: jax.vmap(f, (None, 0))(w, jnp.stack([x, 2 * x])).sum(0),
}


@pytest.mark.slow
@given(st.lists(st.sampled_from([*VIEWS, *CONSTRUCTS]), min_size=2, max_size=5), SPECS)
def test_any_program_of_views_and_control_flow(steps, spec):
    def fn(w, x):
        return (x[:, : w.shape[1]] @ w).sum(0)

    for step in steps:
        if step in CONSTRUCTS:
            fn = CONSTRUCTS[step](fn)
        else:
            fn = (lambda f, view: lambda w, x: f(view(w), x))(fn, VIEWS[step])
    try:
        check(fn, normal(0, 2, 36, 20), normal(1, 3, 96), spec)
    except ValueError as error:
        # A cut across merged axes is beyond what the transform follows, and it says so.
        assume("reshape" not in steps or "Found nothing" not in str(error))
        raise

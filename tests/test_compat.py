"""Each assumption that `jaxquant._compat` makes about another library."""

import ctypes
import re
import struct
from pathlib import Path

import flax.linen as nn
import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from flax.core import Scope
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from llvmlite import binding as llvm

from jaxquant import _compat
from jaxquant.native import ffi
from jaxquant.native.kernel import Kernel

X = np.ones(4, np.float32)


def mesh():
    return Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("a", "b"))


def equations(f, *args):
    return jax.make_jaxpr(f)(*args).eqns


def test_every_name_is_used_in_this_file():
    source = Path(_compat.__file__).read_text(encoding="utf-8")
    defined = set(re.findall(r"^(?:def )?([A-Za-z]\w+)(?:\(| = )", source, re.MULTILINE))
    used = set(re.findall(r"_compat\.(\w+)", Path(__file__).read_text(encoding="utf-8")))
    assert defined == used - {"__file__"}


def test_a_jaxpr_can_take_its_constants_as_inputs():
    table = jnp.arange(4.0)
    jaxpr, consts = _compat.without_consts(jax.make_jaxpr(lambda x: x - table)(X))
    assert not jaxpr.constvars and not jaxpr.consts
    np.testing.assert_array_equal(jax.core.eval_jaxpr(jaxpr, [], X, *consts), [X - table])


def test_a_scans_operands_are_its_constants_then_its_carry():
    def f(const, first, second, xs):
        return jax.lax.scan(lambda c, x: ((c[0] + const, c[1] + x), None), (first, second), xs)

    traced = jax.make_jaxpr(f)(X, X, X, X)
    (scan,) = traced.eqns
    assert _compat.scan_counts(scan) == (1, 2)
    assert list(scan.invars) == list(traced.invars)


def test_a_variables_type_has_a_shape_a_dtype_and_a_sharding():
    found = _compat.type_of(equations(jnp.sin, X)[0].outvars[0])
    assert (found.shape, found.dtype, found.sharding.spec) == ((4,), X.dtype, P(None))


def test_only_the_backward_pass_is_named_transpose():
    gradient = jax.value_and_grad(lambda w: jnp.sin(jax.lax.dot(np.ones((2, 4), "f4"), w)).sum())
    products = [e for e in equations(gradient, X) if e.primitive.name == "dot_general"]
    assert ["transpose(" in _compat.scope_names(e) for e in products] == [False, True]


def test_a_named_scope_ends_the_name_and_survives_an_inlined_jit():
    def f(x):
        with jax.named_scope("outer"), jax.named_scope("weight[3] fused"):
            return jax.jit(jax.lax.sin, inline=True)(x)

    (eqn,) = equations(f, X)
    assert eqn.primitive.name == "jit"
    assert _compat.scope_names(eqn) == "outer/weight[3] fused"


def test_an_equation_is_bound_again_with_its_own_settings_and_scopes():
    def trace(is_partitionable):
        with jax.threefry_partitionable(is_partitionable):
            return jax.make_jaxpr(jax.named_call(jax.nn.relu, name="layer"))(X).eqns[0]

    def again(x):
        with jax.named_scope("outer"), _compat.at_source_of(eqn), _compat.under_trace_settings(eqn):
            return eqn.primitive.bind(x, **_compat.bind_params(eqn))

    eqn = trace(False)
    (new,) = jax.make_jaxpr(again)(X).eqns
    assert _compat.scope_names(new) == "outer/layer"
    assert len({_compat.trace_settings(each) for each in (eqn, new)}) == 1
    assert _compat.trace_settings(trace(True)) != _compat.trace_settings(eqn)


def test_a_high_level_primitive_expands_into_ordinary_ones():
    operands = np.arange(4.0, dtype="f4"), np.float32(1.5)
    eqns = jax.make_jaxpr(jnp.searchsorted)(*operands).eqns[0].params["jaxpr"].eqns
    (eqn,) = (eqn for eqn in eqns if eqn.primitive.name == "call_hi_primitive")
    assert list(_compat.expand_equation(eqn, *operands)) == [2]


def test_the_default_device_is_the_one_that_was_set():
    assert _compat.default_device() == jax.default_backend()
    with jax.default_device(device := jax.devices("cpu")[1]):
        assert _compat.default_device() == device


def test_jit_and_scan_stage_but_grad_and_vmap_do_not():
    seen = []

    def f(x):
        seen.append(_compat.is_staging())
        return x.sum()

    for transformed in (f, jax.grad(f), jax.vmap(f), jax.jit(f), lambda x: jax.lax.map(f, x)):
        transformed(X)
    assert seen == [False, False, False, True, True]


def test_a_batching_rule_learns_the_options_of_its_vmap():
    seen, primitive = [], Primitive("probe")

    def rule(axis, operands, dims):
        seen.append(_compat.vmap_options(axis))
        return operands[0], dims[0]

    batching.fancy_primitive_batchers[primitive] = rule
    jax.vmap(primitive.bind, spmd_axis_name="a", axis_name="a")(X)
    jax.vmap(primitive.bind, axis_name="i")(X[:3])
    assert seen == [
        {"axis_name": "a", "axis_size": 4, "spmd_axis_name": ("a",)},
        {"axis_name": "i", "axis_size": 3, "spmd_axis_name": None},
    ]


def test_a_value_varies_over_the_axes_that_split_it():
    def f(x):
        seen.extend(_compat.varying_axes(each) for each in (x, jax.lax.psum(x, "a")))
        return x

    seen = []
    jax.eval_shape(jax.shard_map(f, mesh=mesh(), in_specs=P("a"), out_specs=P("a")), X)
    assert seen == [{"a"}, set()]


def test_standard_promotion_overrides_strict_settings():
    def f():
        return jnp.ones((1, 4), jnp.int32) + jnp.ones(4, jnp.float32)

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        with pytest.raises(ValueError):
            jax.eval_shape(f)
        with _compat.standard_promotion():
            assert jax.eval_shape(f).dtype == jnp.float32


def asked_while_lowering(question, lower):
    """What `question(context)` gives in the lowering rule of a primitive that `lower` is given."""
    answers, primitive = [], Primitive("probe")
    primitive.def_abstract_eval(lambda x: x)

    def rule(context, x):
        answers.append(question(context))
        return [x]

    mlir.register_lowering(primitive, rule)
    lower(lambda x: primitive.bind(x))
    return answers[0]


def split(f):
    return jax.jit(f, in_shardings=NamedSharding(mesh(), P("a"))).lower(X)


def mapped(f, *axes):
    g = jax.shard_map(f, mesh=mesh(), in_specs=P("a"), out_specs=P("a"), axis_names=set(axes))
    return jax.jit(g).lower(X)


@pytest.mark.parametrize(
    ("lower", "exporting", "one_device", "partitions"),
    [
        pytest.param(lambda f: jax.jit(f).lower(X), False, True, True, id="jit"),
        pytest.param(split, False, False, True, id="sharded"),
        pytest.param(lambda f: mapped(f, "a", "b"), False, True, False, id="shard_map"),
        pytest.param(lambda f: mapped(f, "a"), False, False, False, id="partial shard_map"),
        pytest.param(lambda f: jax.export.export(jax.jit(f))(X), True, True, True, id="export"),
    ],
)
def test_the_lowering_context_tells_where_a_program_runs(lower, exporting, one_device, partitions):
    questions = _compat.is_exporting, _compat.is_for_one_device, _compat.can_partition
    answers = asked_while_lowering(lambda context: [ask(context) for ask in questions], lower)
    assert answers == [exporting, one_device, partitions]


def test_a_lowering_context_can_be_given_its_devices():
    def devices(context):
        contexts = context, _compat.with_devices(context)
        return [each.module_context.axis_context.device_assignment for each in contexts]

    before, after = asked_while_lowering(devices, split)
    assert before is None and len(set(after)) == 4


def test_the_installed_ffi_header_is_compatible_with_ours():
    """XLA raises the major version for a break, and the minor one for an addition."""
    major, minor = _compat.installed_ffi_version()
    assert major == _compat.FFI_VERSION[0] and minor >= _compat.FFI_VERSION[1]


def test_the_handshake_answers_our_version_and_not_xlas():
    class Empty(Kernel):
        def write_body(self, call):
            pass

    address = Empty().load()
    api, metadata = (
        ffi.Api(api_version=ffi.Version(major_version=7, minor_version=99)),
        ffi.Metadata(),
    )
    base = ffi.Extension(type=ffi.METADATA_EXTENSION)
    extension = ffi.MetadataExtension(base, ctypes.addressof(metadata))
    frame = ffi.CallFrame(extension_start=ctypes.addressof(extension), api=ctypes.addressof(api))
    error = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address)(ctypes.addressof(frame))
    answer = metadata.api_version
    assert error is None and (answer.major_version, answer.minor_version) == _compat.FFI_VERSION


def test_numpy_lists_arms_dot_product_among_its_features():
    features = _compat.numpy_cpu_features()
    assert isinstance(features["ASIMDDP"], bool) and any(features.values())


def test_launch_bounds_go_between_a_kernels_parameters_and_its_body():
    module = llvm.parse_assembly(
        "define ptx_kernel void @thread(ptr %y, i32 %x) { store i32 %x, ptr %y ret void }"
    )
    target = llvm.Target.from_triple("nvptx64-nvidia-cuda").create_target_machine(cpu="sm_80")
    ptx = _compat.with_launch_bounds(target.emit_assembly(module), 256, 2)
    assert re.search(r"\.entry thread\([^)]*\)\s+\.maxntid 256\s+\.minnctapersm 2\s+\{", ptx)


def test_nnx_records_whether_a_class_is_a_pytree():
    class Opaque(nnx.Module, pytree=False):
        pass

    class Child(Opaque):
        pass

    assert [_compat.is_nnx_pytree(cls) for cls in (nnx.Linear, Opaque, Child)] == [
        True,
        False,
        True,
    ]


def test_linen_lists_its_running_modules_outermost_first():
    class Inner(nn.Module):
        def __call__(self):
            return [type(module) for module in _compat.running_linen_modules() if module]

    class Outer(nn.Module):
        @nn.compact
        def __call__(self):
            return Inner()()

    assert Outer().apply({}) == [Outer, Inner]


def test_a_lifted_method_is_a_function_of_scopes_with_its_own_options():
    class Model(nn.Module):
        def __call__(self, x):
            return x + 1

        def other(self, x):
            return x + 2

    def transform(method, factor):
        return lambda scopes, x: (factor * method(scopes, x), [type(each) for each in scopes])

    lifted = _compat.lift_methods(
        transform, Model, {"__call__": {"factor": 2}, "other": {"factor": 10}}
    )
    assert lifted().apply({}, 1) == (4, [Scope])
    assert lifted().apply({}, 1, method="other") == (30, [Scope])


def test_linen_scopes_come_apart_into_variables_and_take_changes_back():
    def function(make_scopes, changes_of, variables, rngs):
        assert list(variables[0]) == [{"state": {"count": 1}}]
        (inner,) = scopes = make_scopes(variables, rngs)
        inner.flags = {**inner.flags, "initializing": False}
        inner.put_variable("state", "count", 2)
        return inner.get_flag("initializing"), changes_of(scopes)

    scope = Scope({"state": {"count": 1}}, mutable=True, flags={"initializing": True})
    assert _compat.call_with_variables(function, [scope]) is False
    assert scope.get_variable("state", "count") == 2


def gguf_file(path, claimed):
    """No tensors, and one field: an array of three bytes that claims this many."""
    kinds = gguf.GGUFValueType
    header = struct.pack("<4sIQQ", b"GGUF", 3, 0, 1)
    path.write_bytes(
        header + struct.pack("<Q1sIIQ3B", 1, b"k", kinds.ARRAY, kinds.UINT8, claimed, 7, 8, 9)
    )
    return path


def test_a_whole_gguf_file_opens(tmp_path):
    assert _compat.open_gguf(gguf_file(tmp_path / "whole", 3)).fields["k"].contents() == [7, 8, 9]


def test_gguf_reads_through_the_method_that_checks_the_files_end(tmp_path):
    with pytest.raises(ValueError, match="truncated"):
        _compat.open_gguf(gguf_file(tmp_path / "short", 4))


def test_gguf_reads_arrays_through_the_method_that_checks_their_length(tmp_path):
    with pytest.raises(ValueError, match="claims more") as raised:
        _compat.open_gguf(gguf_file(tmp_path / "long", 1000))
    # It was refused before any element was read.
    assert raised.traceback[-2].name == "_get_field_parts"


def test_a_barrier_keeps_a_sharding_from_spreading_forward():
    barrier, split = Primitive("barrier"), NamedSharding(mesh(), P("a"))
    barrier.def_abstract_eval(lambda x: x)
    mlir.register_lowering(barrier, lambda _, x: [_compat.backward_sharding_barrier(x)])
    x = jax.device_put(X, split)
    assert _compat.uses_shardy() and not jax.jit(lambda x: 2 * x)(x).is_fully_replicated
    assert jax.jit(lambda x: 2 * barrier.bind(x))(x).is_fully_replicated


def test_a_symbolic_size_tells_its_names_and_takes_their_values():
    (size,) = jax.export.symbolic_shape("2*a + floordiv(b, 3)")
    assert _compat.size_variables(size) == {"a", "b"} and _compat.size_variables(4) == set()
    assert _compat.evaluate_size(size, {"a": 5, "b": 7}) == 12
    assert jax.jit(lambda n: _compat.evaluate_size(size, {"a": n, "b": n}))(7) == 16

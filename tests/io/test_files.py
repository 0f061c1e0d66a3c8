import dataclasses
import json
import os
from collections import OrderedDict

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx
from flax.core import FrozenDict
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import jaxquant as jq
from jaxquant.arrays import Role, tiles
from jaxquant.arrays.formats import FORMATS
from tests.helpers import normal
from tests.io.trees import RECIPE, arbitrary, assert_identical, with_extras
from tests.strategies import FLOATS, specs


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def round_trip(path, tree, **options):
    jq.save(path, tree)
    return jq.load(path, **options)


def test_every_format_comes_back(path):
    tree = {name: arbitrary(jq.Spec(name), (64, 21)) for name in FORMATS}
    assert_identical(round_trip(path, tree), tree)


def test_every_granularity_and_field_comes_back(path):
    grouped = arbitrary(jq.Spec("int4", group_size=24, symmetric=False), (64, 21))
    tree = [
        grouped,
        jq.quantize(normal(0, 3, 2, 37, dtype=jnp.bfloat16), jq.Spec("int3"), 2, stack_axes=0),
        arbitrary(jq.Spec("int4", per_tensor=True, symmetric=False), (64, 21)),
        with_extras(arbitrary(jq.Spec("int8"), (2, 8, 3, 5), 1, (0, 2))),
        dataclasses.replace(
            grouped,
            scale=grouped.scale.astype(jnp.float16),
            zero_point=grouped.zero_point / 3,
            unsplit=(("a", "b"), None),
            item_layout=dataclasses.replace(grouped.item_layout, taps=4),
        ),
    ]
    assert_identical(round_trip(path, tree), tree)


@st.composite
def weights(draw):
    shape = draw(st.lists(st.sampled_from([21, 1, 2, 3, 16, 37, 64]), min_size=1, max_size=3))
    roles = [draw(st.sampled_from([Role.CONTRACT, Role.OUTPUT, Role.STACK])) for _ in shape]
    axes = [[i for i, own in enumerate(roles) if own == role] for role in Role]
    q = arbitrary(draw(specs()), tuple(shape), axes[Role.CONTRACT], axes[Role.STACK])
    q = dataclasses.replace(q, dtype=jnp.dtype(draw(FLOATS)))
    return with_extras(q) if draw(st.booleans()) else q


@pytest.mark.slow
@given(weights())
def test_any_weight_comes_back(tmp_path_factory, q):
    # Bits past a column's last code are no part of the file.
    depth, bits = q.layout.size(Role.CONTRACT), q.spec.bits
    clear = jax.jit(lambda codes: tiles.pack(tiles.unpack(codes, bits, depth), bits))
    q = dataclasses.replace(q, codes=clear(q.codes))
    assert_identical(round_trip(tmp_path_factory.mktemp("weight") / "file", q), q)


ARRAYS = hnp.arrays(
    hnp.boolean_dtypes() | hnp.integer_dtypes(endianness="=") | hnp.floating_dtypes(endianness="="),
    hnp.array_shapes(min_dims=0, min_side=0),
)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
TREES = st.recursive(
    ARRAYS | SCALARS,
    lambda each: (
        st.lists(each)
        | st.tuples(each, each)
        | st.dictionaries(st.text(), each)
        | st.dictionaries(st.integers(), each)
    ),
)


@pytest.mark.slow
@settings(max_examples=settings().max_examples * 3)
@given(TREES)
def test_any_tree_comes_back(tmp_path_factory, tree):
    assert_identical(round_trip(tmp_path_factory.mktemp("tree") / "file", tree), tree)


def test_a_new_field_of_qarray_is_not_forgotten():
    saved = "codes scale zero_point unit spec item_layout dtype adapter unsplit basis"
    chosen_when_loading = ["packing"]
    names = [field.name for field in dataclasses.fields(jq.QArray)]
    assert names == saved.split() + chosen_when_loading


def test_ordinary_values_come_back(path):
    tree = {
        "ranges": {"a/b:dot": jq.Range(*normal(0, 3)), "w": jq.Range(*normal(1, 4, 2))},
        "settings": (RECIPE, jq.Observer(), jq.ScaleAlgo.KL),
        "scalars": [None, True, 2**70, -0.0, 0.1, float("nan"), -float("inf"), 1j, "é", b"\0"],
        "empty": [{}, [], (), np.zeros((0, 3))],
        "frozen": FrozenDict({"a": {"b": jnp.arange(3)}}),
        "ordered": OrderedDict(z=1, a=2),
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float16(2), np.array(1j), np.array([True])],
        "jax": [
            jnp.full(2, 1.5),
            *jax.device_put([np.ones(3, t) for t in ("int4", "float8_e5m2")]),
        ],
        "keys": [jax.random.key(1), jax.random.key(2, impl="rbg")],
    }
    assert_identical(round_trip(path, tree), tree)


def test_any_keys_keep_their_order_and_their_own_arrays(path):
    keys = [
        "z",
        1,
        "1",
        "",
        "a/b",
        None,
        (1, "x"),
        2.5,
        np.int64(7),
        np.str_("s"),
        "__metadata__",
        "type",
    ]
    tree = {key: np.array(i) for i, key in enumerate(keys)} | {"a": {"b": np.array(-1)}}
    assert list(round_trip(path, tree).items()) == list(tree.items())


def test_a_tied_weight_is_kept_once(path):
    q = arbitrary(jq.Spec("int8"), (64, 21))
    loaded = round_trip(path, {"embed": q, "head": q})
    cast = jq.load_pretrained(path, dtype=jnp.float16)
    assert loaded["embed"] is loaded["head"] and cast["embed"] is cast["head"]
    assert all(name.startswith("embed.") for name in safetensors.numpy.load_file(path))


def test_like_rebuilds_equinox_modules_and_optimizer_states(path):
    model = eqx.nn.MLP(64, 21, 4, 0, key=jax.random.key(0))
    stored = eqx.tree_at(
        lambda m: m.layers[0].weight, model, arbitrary(jq.Spec("int8"), (21, 64), 1)
    )
    state = optax.adam(0.1).init({"w": np.ones(2, np.float32)})
    tree = {"model": stored, "state": state, "step": 3}
    like = {"model": model, "state": state, "step": None}
    assert_identical(round_trip(path, tree, like=like), tree)
    with pytest.raises(ValueError, match=r"'model/activation' was a module's .* like="):
        jq.load(path)


def test_like_rebuilds_nnx_states_and_modules(path):
    model = nnx.Linear(64, 21, rngs=nnx.Rngs(0))
    q = arbitrary(jq.Spec("int8"), (64, 21))
    state = jax.tree.map(lambda x: q if x.ndim == 2 else x, nnx.state(model))
    assert_identical(round_trip(path, state, like=nnx.state(model)), state)
    assert_identical(nnx.state(jq.load(path, like=model)), state)
    assert_identical(jq.load(path), {"kernel": q, "bias": model.bias[...]})


def test_a_new_nnx_wrapper_takes_the_saved_ranges(path):
    used, new = (jq.nnx.quantized(nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "w8a8-static") for _ in "ab")
    used.quant_ranges.set_value({"kernel:matmul": jq.Range(*normal(0, 3))})
    assert_identical(nnx.state(round_trip(path, used, like=new)), nnx.state(used))


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"a": {"w": np.ones(3)}}, r"at 'a/w' it has \(2,\), but like= has \(3,\)"),
        ({"a": {"w": None, "b": 0}}, "it lacks 'a/b'"),
        ({}, "it has 'a', which like= lacks"),
        ({"a": np.ones(2)}, "at 'a' it has dict"),
    ],
)
def test_another_models_file_is_refused(path, like, message):
    with pytest.raises(ValueError, match=f"model.safetensors: {message}"):
        round_trip(path, {"a": {"w": np.ones(2)}}, like=like)


def with_header(data, old, new):
    end = 8 + int.from_bytes(data[:8], "little")
    assert old in data[8:end]
    header = data[8:end].replace(old, new)
    return len(header).to_bytes(8, "little") + header + data[end:]


def as_version1(data, old, new):
    """Without checksums, only the contents can show a change."""
    for key in b"header_crc32", b"tensor_crc32":
        data = with_header(data, b"jaxquant." + key, key)
    return with_header(with_header(data, b'version":"2', b'version":"1'), old, new)


def flipped(data, position, bit):
    data = bytearray(data)
    data[position] ^= 1 << bit
    return data


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data[:40], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: json.dumps({"a": 1}).encode(), "not a safetensors file"),
        (lambda data: (2**60).to_bytes(8, "little") + data[8:], "too large"),
        (lambda data: with_header(data, b"[1,21,64]", b"[1,21,64000000000]"), "shape"),
        (lambda data: with_header(data, b'version":"2', b'version":"3'), "version, 3, is newer"),
        (lambda data: with_header(data, b"int8", b"int7"), "damaged: its header does not match"),
        (lambda data: with_header(data, b"F32", b"I32"), "damaged: its header does not match"),
        (lambda data: with_header(data, b'version":"2', b'version":"1'), "header does not match"),
        (lambda data: flipped(data, -1, 0), "damaged: the tensor 'w.codes.spare' does not match"),
        (lambda data: as_version1(data, b"64,21]", b"64000000000,21]"), "contradicts"),
        (lambda data: as_version1(data, b"int8", b"int4"), "codes should have the shape"),
        (lambda data: as_version1(data, b"Spec", b"Other"), "unknown type 'Other'"),
        (lambda data: as_version1(data, b'"w.scale":', b'"x":'), "'w.scale' is missing"),
        (lambda data: as_version1(data, b'tree":"', b'tree":"' + b"[" * 10**5), "too deeply"),
        (lambda data: safetensors.numpy.save({"w": np.ones(2)}), "did not write it"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, damage, message):
    jq.save(path, {"w": arbitrary(jq.Spec("int8"), (64, 21))})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        jq.load(path)


@pytest.mark.parametrize("load", [jq.load, jq.load_pretrained])
def test_no_byte_can_change_unnoticed(path, load):
    jq.save(path, {"w": arbitrary(jq.Spec("int8"), (4, 2)), "b": np.ones(2, "f4"), "step": 7})
    data = path.read_bytes()
    with path.open("r+b", buffering=0) as file:
        for position in range(len(data)):
            file.seek(0)
            file.write(flipped(data, position, position % 7))
            with pytest.raises(ValueError, match=r"model\.safetensors: "):
                load(path)


def test_a_damaged_tensor_is_not_saved_with_a_new_checksum(path):
    jq.save(path, {"kernel": np.ones((4, 2), "f4"), "steps": np.ones(1, "u1")})
    path.write_bytes(flipped(path.read_bytes(), -1, 0))
    with pytest.raises(ValueError, match="'steps' does not match its checksum"):
        jq.quantize_file(path, path.with_name("stored"), "w8")
    assert os.listdir(path.parent) == [path.name]


def test_checksums_are_those_of_the_bytes_in_the_file(path):
    w = np.arange(6, dtype=">i4").reshape(2, 3).T
    np.testing.assert_array_equal(round_trip(path, w), w)


def test_a_failed_save_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def fill_the_disk(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    jq.save(path, "old")
    with pytest.raises(TypeError, match="the function at 'f'"):
        jq.save(path, {"f": lambda: 0})
    with pytest.raises(TypeError, match="'w': it is traced"):
        jax.eval_shape(lambda w: jq.save(path, {"w": w}), 1.0)
    with pytest.raises(TypeError, match="'w': it has the structured dtype"):
        jq.save(path, {"w": np.zeros(2, "i4,f4")})
    (donated := jnp.ones(2)).delete()
    with pytest.raises(ValueError, match="'w': it has been deleted"):
        jq.save(path, {"w": donated})
    monkeypatch.setattr(safetensors.numpy, "save_file", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*model\.safetensors"):
        jq.save(path, "new")
    assert jq.load(path) == "old"
    assert os.listdir(path.parent) == [path.name]


def test_a_file_has_ordinary_permissions_and_keeps_its_own(path):
    (other := path.with_name("other")).touch()
    jq.save(path, 1)
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    jq.save(path, 2)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_link_is_followed_and_what_is_no_file_is_left_alone(path):
    (link := path.with_name("link")).symlink_to(path)
    jq.save(link, 1)
    assert link.is_symlink() and jq.load(path) == 1
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match=r"pipe: it is .* not a file"):
        jq.save(pipe, 1)
    assert pipe.is_fifo()

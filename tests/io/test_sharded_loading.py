import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxquant as jq
from jaxquant.io import file_weight
from tests.helpers import normal
from tests.io.trees import arbitrary, assert_identical, with_extras


def on_mesh(*spec, kind=AxisType.Auto):
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    return NamedSharding(mesh, P(*spec))


def shard_shape(x):
    return x.addressable_shards[0].data.shape


@pytest.fixture
def saved(tmp_path):
    # One pack of three lines, so that rows split inside it, and a last tile that is not full.
    q = arbitrary(jq.Spec("int3", group_size=32, symmetric=False), (64, 50))
    tree = {"w": with_extras(q), "b": normal(0, 50), "step": 1}
    jq.save(tmp_path / "file", tree)
    return tmp_path / "file", tree


@pytest.mark.parametrize(
    "sharding",
    [
        lambda: on_mesh("x", "y"),
        lambda: {"w": on_mesh("x", "y"), "b": on_mesh(), "step": None},
        lambda: lambda path, leaf: on_mesh("x", "y") if leaf.ndim == 2 else on_mesh(),
    ],
)
def test_each_device_reads_only_its_share(saved, sharding, monkeypatch):
    (path, tree), sizes, tile = saved, [], file_weight._tile
    monkeypatch.setattr(
        file_weight, "_tile", lambda x, *rest: sizes.append(x.size) or tile(x, *rest)
    )
    loaded = jq.load(path, sharding=sharding())
    assert_identical(loaded, tree)
    assert sizes == [tree["w"].codes.size // 4] * 4
    assert shard_shape(loaded["w"].scale) == (1, 2, 1, 16)
    assert loaded["b"].sharding == on_mesh()


def test_a_tree_of_the_parts_own_shardings(saved):
    path, tree = saved
    shardings = jax.tree.map(lambda _: on_mesh(), tree)
    assert_identical(jq.load(path, sharding=shardings), tree)
    with pytest.raises(ValueError, match="file: at 'b'"):
        jq.load(path, sharding=shardings | {"b": on_mesh(("x", "y"))})


def test_a_shard_may_end_inside_a_pack(tmp_path):
    q = arbitrary(jq.Spec("int6"), (2, 32, 5), 1, 0)
    jq.save(tmp_path / "file", q)
    loaded = jq.load(tmp_path / "file", sharding=on_mesh("x", "y"))
    assert_identical(loaded, q)
    q = arbitrary(jq.Spec("int16"), (4, 5))
    jq.save(tmp_path / "file", q)
    loaded = jq.load(tmp_path / "file", sharding=on_mesh("x"))
    assert_identical(loaded, q)
    assert shard_shape(loaded.codes) == (1, 1, 1, 20)


@pytest.mark.parametrize("columns", [32, 6])
def test_explicit_axes_give_what_quantizing_gives(tmp_path, columns):
    sharding = on_mesh("x", "y", kind=AxisType.Explicit)
    q = jq.quantize(jax.device_put(np.asarray(normal(0, 16, columns)), sharding), jq.Spec("int8"))
    jq.save(tmp_path / "file", q)
    loaded = jq.load(tmp_path / "file", sharding=sharding)
    assert_identical(loaded, q)
    assert jax.tree.map(jax.typeof, loaded).codes == jax.typeof(q.codes)

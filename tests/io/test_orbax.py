import jax
import optax
import orbax.checkpoint as ocp

import jaxquant as jq
from tests.helpers import normal
from tests.io.trees import arbitrary, assert_identical, with_extras


def round_trip(folder, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        checkpointer.wait_until_finished()
        abstract = jax.tree.map(ocp.utils.to_shape_dtype_struct, tree)
        return checkpointer.restore(folder / "checkpoint", abstract)


def test_stored_weights_come_back(tmp_path):
    specs = jq.Spec("int4", group_size=24, symmetric=False), jq.Spec("mxfp4"), jq.Spec("nvfp4")
    tree = {spec.format: with_extras(arbitrary(spec, (64, 21))) for spec in specs}
    assert_identical(round_trip(tmp_path, tree), tree)


def test_training_resumes_where_it_stopped(tmp_path):
    apply = jq.observe(jq.quantized(lambda p, x: x @ p["a"]["w"], "w8a8-static"))
    optimizer, x = optax.adam(0.1), normal(0, 2, 8)

    @jax.jit
    def step(state):
        def loss(params):
            y, ranges = apply(params, x, ranges=state["ranges"])
            return (y**2).mean(), ranges

        gradients, ranges = jax.grad(loss, has_aux=True)(state["params"])
        updates, moments = optimizer.update(gradients, state["moments"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "moments": moments, "ranges": ranges}

    params = {"a": {"w": normal(1, 8, 4)}}
    state = step(
        {
            "params": params,
            "moments": optimizer.init(params),
            "ranges": apply(params, x, ranges=None)[1],
        }
    )
    jq.save(tmp_path / "file", state)
    for restored in (round_trip(tmp_path, state), jq.load(tmp_path / "file", like=state)):
        assert_identical(step(restored), step(state))

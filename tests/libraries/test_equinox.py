import equinox as eqx
import numpy as np

import jaxquant as jq


def test_the_pages_model_is_stored_whole_and_survives_a_file(run_section, tmp_path):
    page = run_section("Equinox")
    apply, first = page["apply"], page["first"]
    stored = {row.path for row in jq.report(apply, page["qmodel"], first).rows if row.weights}
    assert stored == {"embed/weight", "cell/weight_ih", "cell/weight_hh", "head/weight"}
    jq.save(tmp_path / "model.safetensors", page["qmodel"])
    loaded = jq.load(tmp_path / "model.safetensors", like=page["model"])
    np.testing.assert_array_equal(eqx.filter_jit(apply)(loaded, first), page["tokens"])

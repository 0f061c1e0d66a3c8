"""The checkpoints in `data` were written by their formats' own tools."""

import json
import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jaxquant as jq
from tests.helpers import normal, relative_error
from tests.io.trees import assert_identical

DATA = Path(__file__).parent / "data"
FORMATS = {
    "autogptq": "int4 g16 asym, int8, int4 g16, int3 g16 asym",
    "gptqmodel_gptq": "int2 g16 asym, int3 g16 asym, int4 g16 asym",
    "gptqmodel_gptq_v2": "int4 g16 asym",
    "autoawq": "int4 g16 asym",
    "compressed_act_order": "int4 g16",
    "compressed": "fp8_e4m3 g32, fp8_e4m3 tensor, fp8_e4m3, mxfp4 g32, mxfp8 g32, nvfp4 g16, "
    "int3 g16 asym, int4 g32, int4 g16 asym, int4 g16, int8, int8",
    "compressed_dense": "int4 g16 asym, int8, fp8_e4m3 tensor",
    "compressed_presets": "fp8_e4m3, int4 g128",
    "fp8": "fp8_e4m3 g32, fp8_e4m3 tensor, fp8_e4m3 g32",
    "mxfp4": "mxfp4 g32",
}


@pytest.mark.parametrize("name", FORMATS)
def test_weights_are_what_their_own_tool_dequantizes(name):
    loaded = jq.load_pretrained(DATA / name)
    with np.load(DATA / name / "expected.npz") as archive:
        expected = dict(archive)
    stored = {key: q for key, q in loaded.items() if isinstance(q, jq.QArray)}
    assert stored.keys() == expected.keys()
    assert ", ".join(str(q.spec) for q in stored.values()) == FORMATS[name]
    for key, values in jax.jit(jq.dequantize_tree)(stored).items():
        np.testing.assert_array_equal(np.asarray(values, np.float32), expected[key], key)


def test_an_act_order_layer_runs_as_a_flax_kernel_and_saves(tmp_path):
    q = jq.load_pretrained(DATA / "autogptq", dtype=jnp.float32)["act_order.weight"]
    kernel, x = jq.io.transpose(q), normal(0, 3, 64)
    apply = jq.quantized(lambda w, x: x @ w, "w4")
    with np.load(DATA / "autogptq" / "expected.npz") as expected:
        assert relative_error(apply(kernel, x), x @ expected["act_order.weight"].T) < 1e-3
    assert "dequantized" not in str(jq.report(apply, kernel, x))
    jq.save(tmp_path / "file", kernel)
    assert_identical(jq.load(tmp_path / "file"), kernel)


def test_gpt_oss_experts_run_without_being_dequantized():
    q = jq.load_pretrained(DATA / "mxfp4", dtype=jnp.float32)["experts.down_proj"]
    apply, x = jq.quantized(lambda w, x: x @ w, "mxfp4"), normal(0, 2, 3, 64)
    assert relative_error(apply(q, x), x @ jq.dequantize(q)) < 1e-3
    assert "dequantized" not in str(jq.report(apply, q, x))


def test_dense_weights_that_are_already_rounded_stay_float(tmp_path):
    copy_checkpoint("compressed_dense", tmp_path, quantization_status="compressed")
    formats = {name: type(x) is jq.QArray for name, x in jq.load_pretrained(tmp_path).items()}
    assert formats == dict.fromkeys(("asym.weight", "channel.weight", "fp8.weight"), False)


@pytest.fixture
def sharded(tmp_path):
    """The AWQ layer, with its tensors spread over two shards, and a float tensor."""
    tensors = load_file(DATA / "autoawq" / "model.safetensors") | {"bias": np.ones(2, "f2")}
    index = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(index.values()):
        save_file({n: x for n, x in tensors.items() if index[n] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    shutil.copy(DATA / "autoawq" / "config.json", tmp_path)
    return tmp_path


def test_shards_load_with_an_index_or_without(sharded):
    expected = jq.load_pretrained(DATA / "autoawq") | {"bias": jnp.ones(2, jnp.float16)}
    index = sharded / "model.safetensors.index.json"
    assert_identical(jq.load_pretrained(sharded), expected)
    assert_identical(jq.load_pretrained(index), expected)
    index.unlink()
    (sharded / "._part-0.safetensors").write_bytes(b"What macOS knows of the file.")
    assert_identical(jq.load_pretrained(sharded), expected)
    shutil.copy(sharded / "part-0.safetensors", sharded / "copy.safetensors")
    with pytest.raises(ValueError, match="another file has"):
        jq.load_pretrained(sharded)


def write_files(folder, *stems):
    for stem in stems:
        save_file({stem: np.ones(2, "f4")}, folder / f"{stem}.safetensors")


@pytest.mark.parametrize(
    "stems",
    ["m-1-of-2 m-2-of-2", "m-0-of-2 m-1-of-2", "m-0-of-1 m-1-of-1", "m-1 m-2", "gpt2", "t5 vae"],
)
def test_a_whole_folder_needs_no_index(tmp_path, stems):
    write_files(tmp_path, *stems.split())
    assert list(jq.load_pretrained(tmp_path)) == stems.split()


@pytest.mark.parametrize(
    ("stems", "message"),
    [
        ("model-00001-of-00003 model-00003-of-00003", "lacks shard 2"),
        ("model-00001-of-00003 model-00002-of-00003", "lacks shard 3"),
        ("model-00002-of-00002.fp16", "lacks shard 1"),
        ("m-0-of-3 m-1-of-3", "lacks shard 2"),
        ("part-0 part-2", "lacks shard 1"),
        ("m-1-of-1 m-1-of-2 m-2-of-2", "m-1-of-2.safetensors is no part"),
        ("m-1-of-2 m-2-of-2 consolidated", "consolidated.safetensors is no part"),
        ("model adapter_model", "adapter_model.safetensors is no part"),
    ],
)
def test_a_folder_must_be_one_whole_checkpoint(tmp_path, stems, message):
    write_files(tmp_path, *stems.split())
    with pytest.raises(ValueError, match=message):
        jq.load_pretrained(tmp_path)


def test_an_index_may_not_contradict_the_file_that_it_is_named_for(sharded):
    write_files(sharded, "consolidated")
    assert "consolidated" not in jq.load_pretrained(sharded)
    write_files(sharded, "model")
    with pytest.raises(ValueError, match=r"it has model\.safetensors, and .* lists other files"):
        jq.load_pretrained(sharded)


def write_layer(folder, tensors):
    """Takes `NAME:DTYPE` for each tensor."""
    dtypes = dict(tensor.split(":") for tensor in tensors.replace("fp8", "float8_e4m3fn").split())
    arrays = {f"l.{name}": np.ones((4, 4), dtype) for name, dtype in dtypes.items()}
    save_file(arrays, folder / "model.safetensors")
    return arrays


@pytest.mark.parametrize("config", [None, "autoawq"])
@pytest.mark.parametrize(
    "tensors",
    [
        "weight:fp8 weight_scale_inv:f4",
        "weight:f2 scale_weight:f4",
        "weight:fp8 scale:u1",
        "weight:fp8 dequant_scale:f4",
        "weight:fp8 weight_quantizer._scale:f4",
        "weight:u4 scales:f2 biases:f2",  # MLX
        "weight:f2 weight.absmax:f4",  # bitsandbytes may keep codes in any dtype.
        "weight:i1 SCB:f4",
        "weight:u1",
        "weight._data:i1 weight._scale:f4",  # quanto
        "weight._data._data:u1 weight._scale:f4",
        "_weight_qdata:fp8 _weight_scale:f4",  # torchao
        "W_q:u1 scale:f2 zero:f2",  # HQQ
        "q_weight:i4 q_scale:i4",  # ExLlama
        "codes:i2 codebooks:f2",  # AQLM
        "up_proj_blocks:u1 up_proj_scales:u1",  # gpt-oss
        "up_proj:fp8 up_proj_scale_inv:f4",
        "kernel/qvalue:i1 kernel/scale:f4",
        "qzeros:i4 scales:f2",
    ],
)
def test_codes_never_load_as_numbers(tmp_path, tensors, config):
    write_layer(tmp_path, tensors)
    if config:
        shutil.copy(DATA / config / "config.json", tmp_path)
    with pytest.raises(ValueError, match=r"'l\..*so it is quantized"):
        jq.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    "tensors",
    [
        "weight:fp8 norm.scale:fp8",
        "q.weight:fp8 scale:f4",
        "kernel:f4 W_q:f4 scale:f4",
        "position_index:i4 logit_scale:f4",
        "mask:u1 scale:f4",
        "scale_shift_table:fp8",
    ],
)
def test_float_checkpoints_may_hold_fp8_integers_and_scales(tmp_path, tensors):
    arrays = write_layer(tmp_path, tensors)
    assert_identical(jq.load_pretrained(tmp_path), jax.device_put(arrays))


def test_mlx_is_named(tmp_path):
    write_layer(tmp_path, "weight:u4 scales:f2")
    (tmp_path / "config.json").write_text('{"quantization": {"bits": 4, "group_size": 64}}')
    with pytest.raises(ValueError, match="'mlx' is not supported"):
        jq.load_pretrained(tmp_path)


def copy_checkpoint(name, folder, edit=None, **changes):
    file = shutil.copy(DATA / name / "model.safetensors", folder)
    if edit:
        save_file(edit(load_file(DATA / name / "model.safetensors")), file)
    config = json.loads((DATA / name / "config.json").read_text())
    config["quantization_config"] |= changes
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture
def load_old_gptqmodel(tmp_path):
    """Loads the 3-bit layer with other zero points, less the words that GPTQModel 6 subtracts."""

    def load(zeros, offsets, model_bits):
        digits = (zeros[..., None] >> np.arange(3) & 1).astype("u1").reshape(len(zeros), -1)
        words = np.packbits(digits, -1, "little").view("u4") - np.array(offsets, "u4")

        def edit(tensors):
            layer = {name: x for name, x in tensors.items() if name.startswith("int3.")}
            return layer | {"int3.qzeros": words.view("i4")}

        meta = {"quantizer": ["optimum:7.1", "gptqmodel:6.0.3"]}
        copy_checkpoint("gptqmodel_gptq", tmp_path, edit, bits=model_bits, meta=meta)
        zero_point = jq.load_pretrained(tmp_path)["int3.weight"].zero_point
        return zero_point if zero_point is None else np.hstack(zero_point[0])

    return load


def test_three_bit_zero_points_of_gptqmodel_before_version_7(load_old_gptqmodel):
    zeros = np.random.default_rng(0).integers(8, size=(4, 32))
    offsets = [int(digits * 11, 2) >> 1 for digits in ("001", "100", "010")]
    np.testing.assert_array_equal(load_old_gptqmodel(zeros, offsets, 3), zeros)


def test_a_layer_that_got_the_offsets_of_the_models_bits(load_old_gptqmodel):
    assert load_old_gptqmodel(np.full((4, 32), 4), 0x11111111, 4) is None
    with pytest.raises(ValueError, match="3 bits in a model of 4"):
        load_old_gptqmodel(np.full((4, 32), 3), 0x11111111, 4)


def test_the_quantizers_own_config_fills_in_config_json(tmp_path):
    own = tmp_path / "quantize_config.json"
    copy_checkpoint("gptqmodel_gptq_v2", tmp_path, format=None, checkpoint_format=None)
    own.write_text('{"checkpoint_format": "gptq_v2"}')
    assert_identical(jq.load_pretrained(tmp_path), jq.load_pretrained(DATA / "gptqmodel_gptq_v2"))
    copy_checkpoint("gptqmodel_gptq", tmp_path)
    with pytest.raises(ValueError, match="disagree on the format"):
        jq.load_pretrained(tmp_path)
    own.write_text('{"rotation": "random"}')
    with pytest.raises(ValueError, match="'rotation' is not supported"):
        jq.load_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "message"),
    [
        ("gptqmodel_gptq", "g_idx", "no g_idx"),
        ("gptqmodel_gptq", "qweight", "not as gptq stores a whole layer"),
        ("mxfp4", "scales", "'experts.down_proj_scales' is missing"),
        ("compressed_act_order", "g_idx", "fit no supported scheme"),
        ("compressed_act_order", "weight_scale", "not as compressed-tensors stores"),
    ],
)
def test_a_layer_that_lacks_a_part_is_refused(tmp_path, name, part, message):
    def edit(tensors):
        return {name: x for name, x in tensors.items() if not name.endswith(part)}

    copy_checkpoint(name, tmp_path, edit, desc_act=True)
    with pytest.raises(ValueError, match=message):
        jq.load_pretrained(tmp_path)


def test_a_layer_with_an_unknown_part_is_refused(tmp_path):
    extra = {f"layer.{part}": np.ones(64, "f2") for part in ("bias", "pre_quant_scale")}
    copy_checkpoint("autoawq", tmp_path, lambda tensors: tensors | extra)
    with pytest.raises(ValueError, match=r"'layer\.pre_quant_scale' is an unknown part"):
        jq.load_pretrained(tmp_path)


def test_a_config_may_be_spelled_otherwise(tmp_path):
    shutil.copy(DATA / "autoawq" / "model.safetensors", tmp_path)
    config = {"quantization_config": {"quant_method": "AWQ", "bits": 4.0, "group_size": 16.0}}
    (tmp_path / "config.json").write_text(json.dumps(config), "utf-8-sig")
    assert_identical(jq.load_pretrained(tmp_path), jq.load_pretrained(DATA / "autoawq"))


def test_a_bad_shard_is_named(sharded):
    shard = sharded / "part-1.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"part-1\.safetensors: it is truncated"):
        jq.load_pretrained(sharded)
    save_file({}, shard)
    with pytest.raises(ValueError, match=r"the index lists 'bias', which no shard has"):
        jq.load_pretrained(sharded)
    shard.unlink()
    with pytest.raises(FileNotFoundError, match=r"part-1\.safetensors"):
        jq.load_pretrained(sharded)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("autoawq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("autoawq", {"version": "GEMV"}, "'gemv' with 4 bits is not supported"),
        ("autoawq", {"group_size": 8}, "'layer.weight': scale should have the shape"),
        ("autoawq", {"quant_method": "gptq"}, "qweight should be int32"),
        ("autoawq", {"backend": "llm-awq"}, "'llm-awq' with 4 bits is not supported"),
        ("autoawq", {"rotation": "hadamard"}, "'rotation' is not supported"),
        ("gptqmodel_gptq", {"rotation": "hadamard"}, "'rotation' is not supported"),
        ("gptqmodel_gptq", {"adapter": {"rank": 8}}, "'adapter' is not supported"),
        ("compressed", {"config_groups": {"a": {"weights": {"type": "codebook"}}}}, "'codebook'"),
        ("autoawq", None, "no config.json"),
        ("gptqmodel_gptq", {"checkpoint_format": "marlin"}, "'marlin' format is not supported"),
        ("compressed", {"format": "marlin-24"}, "'marlin-24' format is not supported"),
        ("compressed", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("compressed", {"transform_config": {"config_groups": {}}}, "transforms"),
        ("compressed", {"config_groups": {"a": {"weights": {"num_bits": "4"}}}}, "bits .* got '4'"),
        ("compressed", {"config_groups": {}}, "fit no supported scheme"),
        ("compressed", {"config_groups": {"LUTB": ["Linear"]}}, "preset 'LUTB' is not supported"),
        ("fp8", {"weight_block_size": [2, 32]}, r"'block.weight': its scales should .* \(4, 2\)"),
        ("fp8", {"weight_block_size": 128}, "two positive integers, got 128"),
    ],
)
def test_another_scheme_is_named(tmp_path, name, changes, message):
    copy_checkpoint(name, tmp_path, **changes or {})
    if not changes:
        (tmp_path / "config.json").unlink()
    with pytest.raises(ValueError, match=f"{tmp_path.name}: .*{message}"):
        jq.load_pretrained(tmp_path)

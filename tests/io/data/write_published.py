"""Writes the published checkpoints beside this file, each with its format's own tool.

Each folder also gets `expected.npz`: the weights as that tool dequantizes them. The tools are not
dependencies of the tests. Run `python write_published.py NAME...` where they are installed:

    autogptq     auto-gptq 0.7.1
    gptqmodel    gptqmodel 7.7.0
    autoawq      autoawq 0.2.9
    compressed   compressed-tensors 0.21.0
    act_order    compressed-tensors 0.11.0, since later versions dropped g_idx
    dense        compressed-tensors 0.21.0
    presets      compressed-tensors 0.21.0
    fp8          transformers 5.27.1
    mxfp4        transformers 5.27.1
"""

import copy
import importlib.util
import json
import sys
from pathlib import Path

import numpy as np

INPUTS, OUTPUTS, GROUP = 64, 32, 16


def linear(inputs=INPUTS, outputs=OUTPUTS):
    return torch.nn.Linear(inputs, outputs, bias=False).half().requires_grad_(False)


def write(name, layers, expected, config=None, config_file="config.json"):
    folder = Path(__file__).parent / name
    folder.mkdir(exist_ok=True)
    state = {n: t.contiguous() for n, t in torch.nn.ModuleDict(layers).state_dict().items()}
    save_file(state, folder / "model.safetensors")
    weights = {f"{n}.weight": w.float().numpy() for n, w in expected.items()}
    np.savez_compressed(folder / "expected.npz", **weights)
    if config:
        whole = {"quantization_config": config} if config_file == "config.json" else config
        (folder / config_file).write_text(json.dumps(whole, indent=1) + "\n")
    return folder


def skip_init(package):
    """Its `__init__` imports models that transformers 5 cannot load."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def autogptq():
    skip_init("auto_gptq")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization import GPTQ

    torch.cuda.synchronize = lambda: None
    layers, expected = {}, {}
    for name, bits, group, sym, order in [
        ("act_order", 4, GROUP, False, True),
        ("symmetric", 4, GROUP, True, False),
        ("three", 3, GROUP, False, True),
        ("channels", 8, -1, True, False),
    ]:
        solver = GPTQ(layer := linear().float())
        solver.quantizer.configure(bits, perchannel=True, sym=sym)
        solver.add_batch(torch.randn(1, 256, INPUTS) * torch.rand(INPUTS), None)
        scale, zero, groups = solver.fasterquant(group_size=group, actorder=order)
        layers[name] = QuantLinear(bits, group, INPUTS, OUTPUTS, False)
        layers[name].pack(layer.half(), scale, zero, groups)
        expected[name] = layers[name](torch.eye(INPUTS).half()).T
    config = {"bits": 4, "group_size": GROUP, "desc_act": True}
    write("autogptq", layers, expected, config, "quantize_config.json")


def gptqmodel():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    for layout, widths in (("gptq", (2, 3, 4)), ("gptq_v2", (4,))):
        config = QuantizeConfig(bits=4, group_size=GROUP, sym=False, format=layout)
        config.meta_set_versionable("quantizer", ["gptqmodel:7.7.0"])
        layers, expected = {}, {}
        for bits in widths:
            # Some zero points are zero, which the first format holds awkwardly.
            zero = torch.randint(2**bits, (OUTPUTS, INPUTS // GROUP)).float()
            scale = torch.randint(1, 4, zero.shape) / 64
            groups = torch.randperm(INPUTS).int() // GROUP
            codes = torch.randint(2**bits, (OUTPUTS, INPUTS))
            (layer := linear()).weight.data = (codes - zero[:, groups]) * scale[:, groups]
            packed = layers[f"int{bits}"] = TorchLinear(bits, GROUP, False, True, INPUTS, OUTPUTS)
            packed.pack(layer, scale, zero, groups)
            packed.post_init()
            expected[f"int{bits}"] = packed.dequantize_weight().T.clone()
            assert torch.equal(expected[f"int{bits}"].float(), layer.weight)
            if layout == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, config)
        settings = config.to_dict()
        del settings["meta"]["offload_to_disk_path"]
        write(f"gptqmodel_{layout}", layers, expected, settings)


def autoawq():
    skip_init("awq")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    zero = torch.randint(16, (INPUTS // GROUP, OUTPUTS)).half()
    scale = (torch.randint(1, 4, zero.shape) / 64).half()
    steps = torch.randint(16, (INPUTS, OUTPUTS)) - zero.repeat_interleave(GROUP, 0)
    (layer := linear()).weight.data = (steps * scale.repeat_interleave(GROUP, 0)).T
    q = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scale, zeros=zero)
    expected = dequantize_gemm(q.qweight, q.qzeros, q.scales, 4, GROUP).T
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}
    write("autoawq", {"layer": q}, {"layer": expected}, config)


def compress(name, schemes, format=None):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = torch.nn.ModuleDict({n: linear(outputs=6).bfloat16() for n in schemes})
    groups = {n: scheme | {"targets": [n]} for n, scheme in schemes.items()}
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups=groups))
    for layer in model.values():
        w, options = layer.weight.float(), {}
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = torch.randperm(INPUTS).int() // GROUP
            w = w[:, layer.weight_g_idx.argsort()]
        if hasattr(layer, "weight_global_scale"):
            options["global_scale"] = generate_gparam(w.min(), w.max())
            layer.weight_global_scale.data = options["global_scale"]
        rows, count = (1, *layer.weight_scale.shape)[-2:]
        blocks = w.reshape(rows, -1, count, INPUTS // count)
        bounds = blocks.amin((1, 3)), blocks.amax((1, 3))
        scale, zero = calculate_qparams(*bounds, layer.quantization_scheme.weights, **options)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).bfloat16()
        layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
        layer.quantization_status = ct.QuantizationStatus.FROZEN
    compressor = ModelCompressor.from_pretrained_model(model, quantization_format=format)
    compressor.compress_model(model)
    layers = {n: torch.nn.ParameterDict(dict(m.named_parameters())) for n, m in model.items()}
    layers = copy.deepcopy(layers)
    compressor.decompress_model(model)
    folder = write(name, layers, {n: layer.weight.detach() for n, layer in model.items()})
    (folder / "config.json").write_text("{}")
    compressor.update_config(folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()))
    )


def compressed():
    from compressed_tensors.quantization import preset_name_to_scheme

    def preset(name, **changes):
        scheme = preset_name_to_scheme(name, []).model_dump()
        return scheme | {"weights": scheme["weights"] | changes}

    schemes = {name.lower(): preset(name) for name in ("W8A8", "FP8", "FP8_DYNAMIC")}
    schemes |= {name.lower(): preset(name) for name in ("NVFP4A16", "MXFP4A16", "MXFP8")}
    schemes["w8"] = preset("W8A16", strategy="channel", group_size=None)
    schemes["w4"] = preset("W4A16", group_size=32)
    schemes["w4_asym"] = preset("W4A16_ASYM", group_size=GROUP)
    schemes["w3_asym"] = preset("W4A16_ASYM", group_size=GROUP, num_bits=3)
    schemes["w4a8"] = preset("W4A8", group_size=GROUP)
    schemes["block"] = preset("FP8_BLOCK", block_structure=[3, 32])
    compress("compressed", schemes)


def act_order():
    weights = {"num_bits": 4, "strategy": "group", "group_size": GROUP, "actorder": "group"}
    compress("compressed_act_order", {"layer": {"weights": weights}}, "pack-quantized")


def calibrated(groups, inputs):
    """Layers whose grids clip their weights a little, and the weights that their calls use."""
    from compressed_tensors import quantization as ct
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.ModuleDict({n: linear(size, 6).bfloat16() for n, size in inputs.items()})
    config = ct.QuantizationConfig(config_groups=copy.deepcopy(groups))
    ct.apply_quantization_config(model, config)
    expected = {}
    for name, layer in model.items():
        if (weights := layer.quantization_scheme.weights) is None:
            continue
        blocks = layer.weight.reshape(*layer.weight_scale.shape, -1) * 0.9
        scale, zero = calculate_qparams(blocks.amin(-1), blocks.amax(-1), weights)
        layer.weight_scale.data, layer.weight_zero_point.data = scale.bfloat16(), zero
        expected[name] = ct.forward_quantize(layer, layer.weight, "weight", weights).detach()
    return model, expected, {"quant_method": "compressed-tensors", "config_groups": groups}


def dense():
    schemes = {
        "asym": {"num_bits": 4, "strategy": "group", "group_size": GROUP, "symmetric": False},
        "channel": {"num_bits": 8, "strategy": "channel"},
        "fp8": {"num_bits": 8, "strategy": "tensor", "type": "float"},
    }
    usual = {"type": "int", "symmetric": True}
    groups = {n: {"targets": [n], "weights": usual | scheme} for n, scheme in schemes.items()}
    model, expected, config = calibrated(groups, dict.fromkeys(groups, INPUTS))
    config |= {"format": "dense", "quantization_status": "frozen"}
    write("compressed_dense", dict(model), expected, config)


def presets():
    from compressed_tensors.compressors import compress_module

    groups = {"W4A16": ["int4"], "FP8_DYNAMIC": ["fp8"], "UNQUANTIZED": ["plain"]}
    model, expected, config = calibrated(groups, {"int4": 256, "fp8": INPUTS, "plain": 8})
    for name in expected:
        compress_module(model[name])
    config |= {"format": "mixed-precision", "quantization_status": "compressed"}
    write("compressed_presets", dict(model), expected, config)


def parameters(**tensors):
    return torch.nn.ParameterDict({n: torch.nn.Parameter(t, False) for n, t in tensors.items()})


def fp8():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    layers, expected = {}, {}
    exponents = torch.randint(115, 130, (2, 2), dtype=torch.uint8)
    for name, scale in (("block", torch.rand(2, 2)), ("power", exponents), ("one", torch.rand(()))):
        codes = (torch.randn(8, INPUTS) * 100).to(torch.float8_e4m3fn)
        layers[name] = parameters(weight=codes, weight_scale_inv=scale)
        expected[name] = Fp8Dequantize(None)._dequantize_one(codes, scale, torch.float32)
    write("fp8", layers, expected, {"quant_method": "fp8", "weight_block_size": [4, 32]})


def mxfp4():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (2, 5, 2, 16), dtype=torch.uint8)
    scales = torch.randint(115, 130, (2, 5, 2), dtype=torch.uint8)
    layers = {"experts": parameters(down_proj_blocks=blocks, down_proj_scales=scales)}
    folder = write("mxfp4", layers, {}, {"quant_method": "mxfp4"})
    values = convert_moe_packed_tensors(blocks, scales).float().numpy()
    np.savez_compressed(folder / "expected.npz", **{"experts.down_proj": values})


if __name__ == "__main__":
    import torch
    from safetensors.torch import save_file

    for name in sys.argv[1:]:
        torch.manual_seed(0)
        globals()[name]()

"""ResNet, MobileNetV2 and ViT in Flax NNX, loaded from their PyTorch checkpoints. All are float.

Each layer is built from the checkpoint's tensors, so one class serves every depth and width.
"""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from jax import Array
from PIL import Image, ImageOps
from safetensors.numpy import load_file

DEFAULT_MODEL = "timm/resnet50.a1_in1k"
SIDE = 224
IMAGE_SUFFIXES = (".avif", ".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")


class Tensors:
    """The part of a checkpoint under one prefix."""

    def __init__(self, tensors: dict[str, np.ndarray], prefix: str = "") -> None:
        self.tensors, self.prefix = tensors, prefix

    def __truediv__(self, name: str | int) -> "Tensors":
        return Tensors(self.tensors, f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Array:
        return jnp.asarray(self.tensors[self.prefix + name], jnp.float32)

    def __bool__(self) -> bool:
        return any(name.startswith(self.prefix) for name in self.tensors)

    def numbered(self) -> list["Tensors"]:
        return [self / i for i in range(100) if self / i]


def filled(layer: Any, **values: Array) -> Any:
    for name, value in values.items():
        getattr(layer, name).set_value(value)
    return layer


def linear(t: Tensors) -> nnx.Linear:
    layer = nnx.Linear(*t["weight"].T.shape, kernel_init=nnx.initializers.zeros, rngs=nnx.Rngs(0))
    return filled(layer, kernel=t["weight"].T, bias=t["bias"])


def conv(t: Tensors, stride: int, depthwise: bool = False, **options: Any) -> nnx.Conv:
    kernel = t["weight"].transpose(2, 3, 1, 0)
    size, _, inputs, outputs = kernel.shape
    groups = outputs if depthwise else 1
    options = {"padding": size // 2, "use_bias": False, "feature_group_count": groups} | options
    options |= {"kernel_init": nnx.initializers.zeros, "rngs": nnx.Rngs(0)}
    return filled(
        nnx.Conv(inputs * groups, outputs, (size, size), stride, **options), kernel=kernel
    )


class ConvNorm(nnx.Module):
    def __init__(self, t: Tensors, norm: Tensors, stride: int = 1, depthwise: bool = False) -> None:
        self.conv = conv(t, stride, depthwise)
        layer = nnx.BatchNorm(len(norm["bias"]), use_running_average=True, rngs=nnx.Rngs(0))
        statistics = {"mean": norm["running_mean"], "var": norm["running_var"]}
        self.norm = filled(layer, scale=norm["weight"], bias=norm["bias"], **statistics)

    def __call__(self, x: Array) -> Array:
        return self.norm(self.conv(x))


class ResidualBlock(nnx.Module):
    def __init__(self, t: Tensors, stride: int) -> None:
        strides = (1, stride, 1) if t / "conv3" else (stride, 1)
        layers = [ConvNorm(t / f"conv{i}", t / f"bn{i}", s) for i, s in enumerate(strides, 1)]
        self.layers, side = nnx.List(layers), t / "downsample"
        self.shortcut = ConvNorm(side / 0, side / 1, stride) if side else None

    def __call__(self, x: Array) -> Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nnx.relu(y))
        return nnx.relu(y + (self.shortcut(x) if self.shortcut else x))


class ResNet(nnx.Module):
    def __init__(self, t: Tensors) -> None:
        self.stem, self.head = ConvNorm(t / "conv1", t / "bn1", 2), linear(t / "fc")
        self.blocks = nnx.List(
            ResidualBlock(block, 2 if stage > 1 and i == 0 else 1)
            for stage in (1, 2, 3, 4)
            for i, block in enumerate((t / f"layer{stage}").numbered())
        )

    def __call__(self, x: Array) -> Array:
        x = nnx.max_pool(nnx.relu(self.stem(x)), (3, 3), (2, 2), ((1, 1), (1, 1)))
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((1, 2)))


class InvertedBlock(nnx.Module):
    def __init__(self, t: Tensors, stride: int) -> None:
        names = ("conv_pw", "conv_dw", "conv_pwl") if t / "conv_pwl" else ("conv_dw", "conv_pw")
        self.layers = nnx.List(
            ConvNorm(t / name, t / f"bn{i}", stride if name == "conv_dw" else 1, name == "conv_dw")
            for i, name in enumerate(names, 1)
        )

    def __call__(self, x: Array) -> Array:
        y = self.layers[0](x)
        for layer in self.layers[1:]:
            y = layer(nnx.relu6(y))
        return x + y if x.shape == y.shape else y


class MobileNetV2(nnx.Module):
    def __init__(self, t: Tensors) -> None:
        self.stem = ConvNorm(t / "conv_stem", t / "bn1", 2)
        self.blocks = nnx.List(
            InvertedBlock(block, stride if i == 0 else 1)
            for stage, stride in zip((t / "blocks").numbered(), (1, 2, 2, 2, 1, 2, 1))
            for i, block in enumerate(stage.numbered())
        )
        self.last, self.head = ConvNorm(t / "conv_head", t / "bn2"), linear(t / "classifier")

    def __call__(self, x: Array) -> Array:
        x = nnx.relu6(self.stem(x))
        for block in self.blocks:
            x = block(x)
        return self.head(nnx.relu6(self.last(x)).mean((1, 2)))


def layer_norm(t: Tensors) -> nnx.LayerNorm:
    layer = nnx.LayerNorm(len(t["bias"]), epsilon=1e-12, rngs=nnx.Rngs(0))
    return filled(layer, scale=t["weight"], bias=t["bias"])


class EncoderBlock(nnx.Module):
    def __init__(self, t: Tensors, heads: int) -> None:
        attention = t / "attention.attention"
        self.qkv = nnx.List(linear(attention / name) for name in ("query", "key", "value"))
        self.out, self.heads = linear(t / "attention.output.dense"), heads
        self.up, self.down = linear(t / "intermediate.dense"), linear(t / "output.dense")
        self.norms = nnx.List(layer_norm(t / f"layernorm_{when}") for when in ("before", "after"))

    def __call__(self, x: Array) -> Array:
        y = self.norms[0](x)
        q, k, v = (layer(y).reshape(*x.shape[:2], self.heads, -1) for layer in self.qkv)
        x += self.out(nnx.dot_product_attention(q, k, v).reshape(x.shape))
        return x + self.down(jax.nn.gelu(self.up(self.norms[1](x)), approximate=False))


class ViT(nnx.Module):
    def __init__(self, t: Tensors, heads: int) -> None:
        start, patches = t / "vit.embeddings", t / "vit.embeddings.patch_embeddings.projection"
        layer = conv(patches, patches["weight"].shape[-1], padding=0, use_bias=True)
        self.patches = filled(layer, bias=patches["bias"])
        self.token, self.positions = (
            nnx.Param(start["cls_token"]),
            nnx.Param(start["position_embeddings"]),
        )
        self.blocks = nnx.List(EncoderBlock(b, heads) for b in (t / "vit.encoder.layer").numbered())
        self.norm, self.head = layer_norm(t / "vit.layernorm"), linear(t / "classifier")

    def __call__(self, x: Array) -> Array:
        x = jax.lax.collapse(self.patches(x), 1, 3)
        x = (
            jnp.concatenate([jnp.repeat(self.token[...], x.shape[0], axis=0), x], axis=1)
            + self.positions[...]
        )
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x[:, 0]))


def load(name: str) -> tuple[nnx.Module, Any]:
    """A model from a folder or Hugging Face, and the mean and deviation that its inputs need."""
    patterns = ["config.json", "model.safetensors"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=patterns))
    config = json.loads((folder / "config.json").read_bytes())
    tensors = Tensors(load_file(folder / "model.safetensors"))
    kind = config.get("architecture") or config.get("model_type", "")
    if kind == "vit":
        return ViT(tensors, config["num_attention_heads"]), (0.5, 0.5)
    is_resnet = kind.removeprefix("resnet").isdigit()
    if not is_resnet and not kind.startswith("mobilenetv2"):
        raise ValueError(
            f"Expected timm's ResNet or MobileNetV2, or a ViT, but {name} is {kind!r}."
        )
    statistics = config["pretrained_cfg"]["mean"], config["pretrained_cfg"]["std"]
    return (ResNet if is_resnet else MobileNetV2)(tensors), statistics


def list_photos(folder: Path) -> list[Path]:
    """The images in a folder and below it, without hidden files."""
    files = sorted(f for f in folder.rglob("[!.]*") if f.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise FileNotFoundError(f"There are no images in {folder}.")
    return files


def read_photos(files: list[Path], statistics: Any) -> np.ndarray:
    """The upright central squares, normalized."""
    upright = (ImageOps.exif_transpose(Image.open(file)).convert("RGB") for file in files)
    pixels = np.stack([ImageOps.fit(image, (SIDE, SIDE)) for image in upright])
    return ((pixels / 255 - statistics[0]) / statistics[1]).astype(np.float32)

"""How llama.cpp's converter renames and reorders the tensors of a Hugging Face checkpoint."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import gguf
import numpy as np

from jaxquant.io.published.outgoing import Outgoing

# For each `model_type`, its architecture. The converters of others may change the values too.
ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
HEAD = "output.weight"
TABLE = "token_embd.weight"
# The converter computes these from the config.
DERIVED = ("rope_freqs.weight",)


class Model(NamedTuple):
    """What the converter needs to know of a model to rename and reorder its tensors."""

    architecture: str
    layers: int
    heads: int
    kv_heads: int

    def gguf_names(self, names: Collection[str]) -> dict[str, str]:
        """Maps Hugging Face names to GGUF's, and leaves out those that have none."""
        known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.architecture.upper()], self.layers)
        return {name: own for name in names if (own := known.get_name(name, (".weight", ".bias")))}

    def row_order(self, name: str, rows: int) -> np.ndarray | None:
        """The order in which GGUF holds the rows of a Hugging Face tensor, or None if the same.

        A Llama's rotary embedding pairs the two halves of each head in a Hugging Face folder, and
        neighbouring rows in GGUF.
        """
        match = re.search(r"\.([qk])_proj\.\w+$", name)
        if not match or self.architecture != "llama":
            return None
        heads = self.heads if match[1] == "q" else self.kv_heads
        return np.arange(rows).reshape(heads, 2, -1).mT.ravel()


def to_gguf(weights: Mapping[str, Outgoing], reader: gguf.GGUFReader) -> dict[str, Outgoing]:
    """Gives weights the names and row order of a GGUF file. Unknown names stay as they are."""
    present = {tensor.name for tensor in reader.tensors}
    if not (foreign := weights.keys() - present):
        return dict(weights)
    architecture = _value(reader, "general.architecture")
    if architecture not in ARCHITECTURES.values():
        raise ValueError(
            f"like= has no tensor {min(foreign)!r}. For the architecture {architecture!r}, use the "
            "names that load_pretrained gives for that file."
        )
    layers, heads, kv_heads = (
        _value(reader, f"{architecture}.{key}")
        for key in ("block_count", "attention.head_count", "attention.head_count_kv")
    )
    model = Model(architecture, layers or 0, heads, kv_heads or heads)
    names, renamed = model.gguf_names(foreign), dict[str, Outgoing]()
    for name, w in weights.items():
        if (new := names.get(name, name)) in renamed:
            raise ValueError(f"{renamed[new].name!r} and {name!r} are both the tensor {new!r}.")
        renamed[new] = w.reordered(model.row_order(name, w.shape[0]))
    has_spare_head = {HEAD, TABLE} <= renamed.keys() and HEAD not in present
    if has_spare_head and not renamed.pop(HEAD).equals(renamed[TABLE]):
        raise ValueError("like= ties the output head to the embedding, but the two differ.")
    return renamed


def from_gguf(
    weights: Mapping[str, Outgoing], present: Collection[str], config: Mapping[str, Any]
) -> dict[str, Outgoing]:
    """Gives GGUF's weights the row order of a folder, and the names that are `present` in it."""
    if (family := config.get("model_type")) not in ARCHITECTURES:
        raise ValueError(f"GGUF's names are known for {', '.join(ARCHITECTURES)}, not {family!r}.")
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    model = Model(ARCHITECTURES[family], config["num_hidden_layers"], heads, kv_heads)
    names, renamed = {own: name for name, own in model.gguf_names(present).items()}, {}
    for own, w in weights.items():
        if own not in DERIVED:
            name = names.get(own, own)
            order = model.row_order(name, w.shape[0])
            renamed[name] = w.reordered(None if order is None else np.argsort(order))
    return renamed


def _value(reader: gguf.GGUFReader, key: str) -> Any:
    field = reader.get_field(key)
    return field and field.contents()

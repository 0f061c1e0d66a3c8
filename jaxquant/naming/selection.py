"""Tells weights from the other matrices of a tree."""

import enum
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxquant.naming.names import TABLE_NAME, Name, Shape, Shapes
from jaxquant.recipe import matches


class Kind(enum.Enum):
    WEIGHT = "a weight"
    VECTORS = "a bias, a scale or another vector"
    OTHER = "not a weight, by its name"
    UNKNOWN = "an unknown name"


def _any_word(words: str) -> re.Pattern[str]:
    """Finds one of the words, alone or between underscores and digits."""
    return re.compile(f"(?<![a-z])({'|'.join(words.split())})(?![a-z])")


# Leaves with these words hold vectors, but have two axes when they are stacked by layer or by head.
VECTOR_NAME = _any_word(
    "bias(es)? scales? offset gain gamma beta mean var variance norm ln weight_g"
)
# But `w_mean` and `scale_proj` may be weights.
AMBIGUOUS_NAME = re.compile(r"^w_|_(proj|kernel)$")
NORM_LAYER = re.compile(r"(norm|normalization|(?<![a-z])[lb]n)_?(\d+|f)?$")
# Whatever comes before these words, as in `pos_proj`, the leaf is a weight.
WEIGHT_ENDING = re.compile(r"(kernel|weight|proj|einsum)$")
# Matrices that are added, exponentiated or updated, and whose rounding can ruin a model.
OTHER_NAME = _any_word(
    "decay log lambda nu theta pos(emb|embed)? position(s|al)? wpe rel relative alibi cls class "
    "(?<!embed_)tokens?$ mask freqs? cos sin cached? state codebook lora"
)
STATE_SPACE_LAYER = _any_word("ssm mamba mixer s4d? s5 lru")
WEIGHT_NAME = re.compile(rf"(w(\d+|[qkvoi]+)?|weights?)(_.*)?|linear|{TABLE_NAME.pattern}")


def select_weights(
    matrices: Mapping[str, Shape], shapes: Shapes, patterns: Sequence[str]
) -> dict[str, Kind]:
    """The kind of each float leaf that has two or more axes.

    Args:
        matrices: Those leaves' shapes, by path.
        shapes: The shapes of all the tree's arrays.
        patterns: Each makes weights of the unknown names that it matches. One that matches only
            other kinds must mean those, so it makes weights of them.
    """
    by_name = {path: _kind(Name.of(path), shape, shapes) for path, shape in matrices.items()}
    kinds = dict(by_name)
    for pattern in patterns:
        matched = [path for path in matrices if matches(pattern, path)]
        likely = [path for path in matched if by_name[path] in (Kind.WEIGHT, Kind.UNKNOWN)]
        kinds |= dict.fromkeys(likely or matched, Kind.WEIGHT)
    return kinds


def describe(kinds: Mapping[str, Kind]) -> list[str]:
    """A line for each leaf, or for the first of those whose paths differ only in numbers."""
    alike = defaultdict[tuple[str, Kind], list[str]](list)
    for path, kind in kinds.items():
        alike[re.sub(r"\d+(?=[/.])", "", path), kind].append(path)
    return [
        f"{first}{f' and {len(rest)} like it' if rest else ''}: {kind.value}"
        for (_, kind), (first, *rest) in alike.items()
    ]


def _kind(name: Name, shape: Shape, shapes: Shapes) -> Kind:
    if _holds_vectors(name, shape, shapes):
        return Kind.UNKNOWN if AMBIGUOUS_NAME.search(name.leaf) else Kind.VECTORS
    if WEIGHT_ENDING.search(name.leaf) or name.leaf in ("w", "embedding"):
        return Kind.WEIGHT
    if sum(size > 1 for size in shape) < 2:
        is_column = WEIGHT_NAME.fullmatch(name.leaf) and len(shape) == 2
        return Kind.WEIGHT if is_column else Kind.VECTORS
    is_recurrence = name.leaf in ("a", "d") and STATE_SPACE_LAYER.search(name.layer)
    if OTHER_NAME.search(name.leaf) or is_recurrence or name.layer == "codebook":
        return Kind.OTHER
    if WEIGHT_NAME.fullmatch(name.leaf) or "experts" in name.layer + name.leaf:
        return Kind.WEIGHT
    # A framework gives its layers' weights fixed names, so any other leaf is the model's own.
    return Kind.UNKNOWN if shapes.has_flax_names or shapes.has_torch_names else Kind.WEIGHT


def _holds_vectors(name: Name, shape: Shape, shapes: Shapes) -> bool:
    if name.leaf in ("weight", "w"):  # Norms call their scales so too.
        bias = shapes.bias(name)
        if bias is None:
            return bool(NORM_LAYER.search(name.layer))
        return bias == shape and shape[-1] > 1
    is_short_for_bias = name.leaf.startswith("b") and shapes.beside(name, f"w{name.leaf[1:]}")
    return bool(VECTOR_NAME.search(name.leaf) or is_short_for_bias)

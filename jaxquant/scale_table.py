"""Which operands of which operations get a scale, and how it is found.

The names and entries are those of Paddle's MKL-DNN quantizer.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxquant._errors import unknown


class ScaleAlgo(enum.Enum):
    """How the scale of one operand is found, in a `ScaleTable`.

    Attributes:
        NONE: It has no scale of its own.
        MAX: One scale, from the largest magnitude.
        MAX_CH: One for each output channel of a convolution's filter.
        MAX_CH_T: One for each column of a matrix.
        KL: One scale, of least KL divergence.

    Examples:
        >>> import jaxquant as jq
        >>> jq.scale_algo("conv2d", "Filter") is jq.ScaleAlgo.MAX_CH
        True
    """

    NONE = "no scale of its own"
    MAX = "one scale, from the largest magnitude"
    MAX_CH = "one for each output channel of a filter"
    MAX_CH_T = "one for each column of a matrix"
    KL = "one scale, of least KL divergence"


_LSTM_STATE = (
    "H0 C0 Bias WeightX WeightH XX Cell BatchedInput BatchedHidden BatchedCell BatchedGate "
    "BatchedCellPreAct ReorderedH0 ReorderedC0 CheckedCell"
)
_ROWS = {
    "conv2d": {"KL": "Input ResidualData Output", "MAX_CH": "Filter", "NONE": "Bias"},
    "pool2d": {"KL": "X Out"},
    "concat": {"KL": "X Out"},
    "prior_box": {"KL": "Input", "NONE": "Image Boxes Variances"},
    "transpose2": {"KL": "X", "NONE": "Out"},
    "slice": {"KL": "Input", "NONE": "Out"},
    "fc": {"KL": "Input Out", "MAX_CH_T": "W", "NONE": "Bias"},
    "matmul": {"KL": "X Y Out"},
    "elementwise_add": {"KL": "X Y Out"},
    "elementwise_mul": {"KL": "X Y Out"},
    "reshape2": {"KL": "X", "NONE": "Shape ShapeTensor XShape Out"},
    "fusion_gru": {
        "KL": "X Hidden",
        "NONE": "H0 Bias WeightX WeightH ReorderedH0 XX BatchedInput BatchedOut",
    },
    "multi_gru": {"KL": "X Hidden", "NONE": "Bias WeightX WeightH Scale_weights"},
    "fusion_lstm": {"KL": "X Hidden", "NONE": _LSTM_STATE},
}
_ENTRIES = {
    (op, operand): ScaleAlgo[algo]
    for op, row in _ROWS.items()
    for algo, operands in row.items()
    for operand in operands.split()
}


@dataclass(frozen=True)
class ScaleTable:
    """Says which values between layers are quantized, and how their scales are found.

    The names of operations and operands are those of Paddle's MKL-DNN quantizer.

    Attributes:
        overrides: Entries that replace built-in ones: a mapping from `(operation, operand)` to a
            `ScaleAlgo` or its name.
        default: The algorithm for pairs that the table does not list.

    Examples:
        >>> import jaxquant as jq
        >>> jq.scale_algo("fc", "Out", jq.ScaleTable({("fc", "Out"): "NONE"})).name
        'NONE'
    """

    overrides: Any = ()
    default: Any = ScaleAlgo.MAX

    def __post_init__(self) -> None:
        pairs = self.overrides.items() if isinstance(self.overrides, Mapping) else self.overrides
        overrides = tuple((_as_entry(key), _as_algo(algo)) for key, algo in pairs)
        object.__setattr__(self, "overrides", overrides)
        object.__setattr__(self, "default", _as_algo(self.default))


def scale_algo(op: str, operand: str, table: ScaleTable | None = None) -> ScaleAlgo:
    """Looks up how the scale of one operand of an operation is found.

    Args:
        op: The operation, such as `"conv2d"` or `"fc"`.
        operand: Its input or output, such as `"Input"`.
        table: The table to look in. By default, the built-in one.

    Returns:
        The table's entry, or its default if it has none.

    Examples:
        >>> import jaxquant as jq
        >>> jq.scale_algo("conv2d", "Input").name
        'KL'
    """
    table = table or ScaleTable()
    return (_ENTRIES | dict(table.overrides)).get((op, operand), table.default)


def _as_entry(key: Any) -> tuple[str, str]:
    """Checks an override's key. No model looks up an unlisted pair, so it would have no effect."""
    if not isinstance(key, tuple | list) or len(key) != 2:
        raise TypeError(f"An override's key must be (operation, operand), got {key!r}.")
    op, operand = key
    if op not in _ROWS:
        raise unknown("operation", op, _ROWS)
    if (op, operand) not in _ENTRIES:
        raise unknown(f"operand of {op}", operand, " ".join(_ROWS[op].values()).split())
    return op, operand


def _as_algo(algo: ScaleAlgo | str) -> ScaleAlgo:
    if not isinstance(algo, ScaleAlgo) and algo not in ScaleAlgo.__members__:
        raise unknown("scale algorithm", algo, ScaleAlgo.__members__)
    return algo if isinstance(algo, ScaleAlgo) else ScaleAlgo[algo]

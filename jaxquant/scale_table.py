"""Which operands of which operations get a scale, and how it is found.

The names and entries are those of Paddle's MKL-DNN quantizer.
"""

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxquant._errors import unknown


class ScaleAlgo(enum.Enum):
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
    """The built-in table, with some entries or the default for unlisted pairs replaced.

    >>> scale_algo("fc", "Out", ScaleTable({("fc", "Out"): "NONE"})).name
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
    """How one operand of an operation is scaled."""
    table = table or ScaleTable()
    return (_ENTRIES | dict(table.overrides)).get((op, operand), table.default)


def _as_entry(key: Any) -> tuple[str, str]:
    """No model looks an unlisted pair up, so an override of one would do nothing."""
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

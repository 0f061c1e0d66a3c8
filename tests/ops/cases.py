"""The reference cases in `data`, which were computed by running TensorFlow and Paddle."""

import json
from pathlib import Path

import numpy as np

DATA = Path(__file__).parent / "data"
ROWS, CHANNELS = 128, 32
WHOLE = {"x", "y", "g", "dx", "codes", "acc"}


def vectors(operator):
    """One operator's cases, each as its name, its parameters and its tensors."""
    for line in (DATA / f"{operator}.jsonl").read_text().splitlines():
        case = json.loads(line)
        tensors = {
            name: np.array(t["data"], t["dtype"]).reshape(t["shape"])
            for name, t in (case["inputs"] | case["outputs"]).items()
        }
        yield case["name"], case["params"], tensors


def in_one_shape(tensors, channel_axis):
    """Repeats the values to fill `[ROWS, CHANNELS]`, with any channels last.

    Run eagerly, each operation is compiled for each shape, which is slow.
    """

    def fill(name, x):
        if name not in WHOLE:
            return np.pad(x, (0, CHANNELS - len(x)), "wrap") if x.ndim else x
        # More of a gradient would change its sums.
        mode = "constant" if name in ("g", "dx") else "wrap"
        if channel_axis is None:
            return np.pad(x.ravel(), (0, ROWS * CHANNELS - x.size), mode).reshape(ROWS, CHANNELS)
        rows = np.moveaxis(x, channel_axis, -1).reshape(-1, x.shape[channel_axis])
        rows = np.pad(rows, [(0, 0), (0, CHANNELS - rows.shape[1])], "wrap")
        return np.pad(rows, [(0, ROWS - len(rows)), (0, 0)], mode)

    return {name: fill(name, x) for name, x in tensors.items()}

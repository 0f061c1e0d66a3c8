"""The reference cases, each of which has a shape of its own, brought to one shape."""

import numpy as np

ROWS, CHANNELS = 128, 32
WHOLE = {"x", "y", "g", "dx", "codes", "acc"}


def in_one_shape(tensors, channel_axis):
    """Repeats the values to fill `[ROWS, CHANNELS]`, with any channels last.

    Run eagerly, each operation is compiled for each shape, which would take minutes.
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

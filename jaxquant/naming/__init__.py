"""What names and shapes alone tell of a tree's weights, for calls that have no model to trace."""

from jaxquant.naming.layouts import guess_layout, is_convolution, layout_of
from jaxquant.naming.names import Name, Shapes
from jaxquant.naming.selection import Kind, describe, select_weights

__all__ = [
    "Kind",
    "Name",
    "Shapes",
    "describe",
    "guess_layout",
    "is_convolution",
    "layout_of",
    "select_weights",
]

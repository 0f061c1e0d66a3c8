"""The operations that run in low precision: how to recognize each, and how to run it."""

from jaxquant.transform.sites.base import Context, Site, Weight
from jaxquant.transform.sites.convolution import Convolution
from jaxquant.transform.sites.lookup import Lookup
from jaxquant.transform.sites.matmul import Matmul
from jaxquant.transform.sites.ragged import Ragged

__all__ = ["KINDS", "Context", "Convolution", "Lookup", "Matmul", "Site", "Weight"]

KINDS: dict[str, type[Site]] = {
    "conv_general_dilated": Convolution,
    "dot_general": Matmul,
    "dynamic_slice": Lookup,
    "gather": Lookup,
    "ragged_dot_general": Ragged,
}

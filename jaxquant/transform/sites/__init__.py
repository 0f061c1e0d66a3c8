"""The operations that run in low precision: how to recognize each, and how to run it."""

from jaxquant.transform.sites.base import Context, Site, Weight
from jaxquant.transform.sites.convolution import ConvolutionSite
from jaxquant.transform.sites.lookup import LookupSite
from jaxquant.transform.sites.matmul import MatmulSite
from jaxquant.transform.sites.ragged import RaggedSite

__all__ = ["KINDS", "Context", "Convolution", "Lookup", "Matmul", "Site", "Weight"]

KINDS: dict[str, type[Site]] = {
    "conv_general_dilated": ConvolutionSite,
    "dot_general": MatmulSite,
    "dynamic_slice": LookupSite,
    "gather": LookupSite,
    "ragged_dot_general": RaggedSite,
}

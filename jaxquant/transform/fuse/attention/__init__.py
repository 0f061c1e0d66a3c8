"""Finds attention however a model writes it, so that one kernel can run it."""

from jaxquant.transform.fuse.attention.regions import Attention, find_attentions, may_attend

__all__ = ["Attention", "find_attentions", "may_attend"]

"""Ranges that are kept between calls: how they round, and how they are observed and learned."""

from jaxquant.ranges.observers import Observer, Seen
from jaxquant.ranges.optimizer import with_range_optimizer
from jaxquant.ranges.range import Range, Ranges

__all__ = ["Observer", "Range", "Ranges", "Seen", "with_range_optimizer"]

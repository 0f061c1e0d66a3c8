"""Quantizing with the help of data."""

from jaxquant.tuning.batches import Batch
from jaxquant.tuning.calibrate import calibrate
from jaxquant.tuning.reporting import report
from jaxquant.tuning.search import search
from jaxquant.tuning.tune import tune

__all__ = ["Batch", "calibrate", "report", "search", "tune"]

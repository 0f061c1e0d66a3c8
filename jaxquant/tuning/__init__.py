"""Quantizing with the help of data."""

from jaxquant.tuning.calibrate import calibrate
from jaxquant.tuning.tune import tune

__all__ = ["calibrate", "tune"]

"""Quantizing with the help of data."""

from jaxquant.tuning.calibrate import calibrate

__all__ = ["calibrate"]

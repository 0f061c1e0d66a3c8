"""Files: our own, and the checkpoints that others publish."""

from jaxquant.io.files import load, save

__all__ = ["load", "save"]

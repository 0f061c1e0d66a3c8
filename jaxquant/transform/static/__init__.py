"""Static recipes: which values keep a range, and which runs of equations become one kernel."""

from jaxquant.transform.static.flow import Flow, Static
from jaxquant.transform.static.planner import Planner

__all__ = ["Flow", "Planner", "Static"]

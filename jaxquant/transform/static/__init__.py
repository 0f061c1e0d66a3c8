"""Static recipes: which values keep a range."""

from jaxquant.transform.static.planner import Planner
from jaxquant.transform.static.points import Points, StaticRange

__all__ = ["Planner", "Points", "StaticRange"]

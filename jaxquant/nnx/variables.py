"""The variable that holds ranges, and what it holds before there are any."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jaxquant.ranges.range import as_range


class QuantRanges(nnx.Variable):
    """The NNX variable that holds quantization ranges, by which filters can select them.

    Its value is a wrapper's `Range`s by site name, or a `FakeQuant`'s one `Range`.

    Examples:
        >>> from flax import nnx
        >>> import jaxquant as jq
        >>> list(nnx.state(jq.nnx.FakeQuant(), jq.nnx.QuantRanges))
        ['quant_ranges']
    """

    def get_value(self, **options: Any) -> Any:
        """Gets the value, as `nnx.Variable` does.

        Args:
            **options: Passed on to `nnx.Variable.get_value`.

        Returns:
            The ranges. Those of a new wrapper are a plain empty dict, which any serializer takes.
        """
        value = super().get_value(**options)
        return {} if isinstance(value, NoRanges) else value

    def set_raw_value(self, value: Any, **options: Any) -> None:
        """Sets the value, as `nnx.Variable` does, but keeps it a `Range` or a dict of them.

        Args:
            value: The new ranges.
            **options: Passed on to `nnx.Variable.set_raw_value`.
        """
        # An optimizer's update arrives as a `State`, and a checkpoint that was restored without a
        # template as nested dicts. Both are other kinds of pytree.
        if isinstance(value, Mapping) and value:
            is_one = "lower" in value and not isinstance(value["lower"], Mapping | tuple)
            value = as_range(value) if is_one else {k: as_range(v) for k, v in value.items()}
        super().set_raw_value(value, **options)


class _Explained(type):
    def __repr__(cls) -> str:
        return (
            "<a jaxquant wrapper that has no ranges yet: call it once, or use jq.nnx.calibrate, "
            "before you restore into it or give it to an optimizer>"
        )


class NoRanges(dict, metaclass=_Explained):
    """A new wrapper's ranges. Only a call can tell which it needs.

    Orbax and Optax compare trees before any code of ours runs, and print the types that differ. So
    this type's `repr` is the error message.
    """


jax.tree_util.register_pytree_node(NoRanges, lambda _: ((), None), lambda *_: NoRanges())

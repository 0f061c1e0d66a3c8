"""How numbers are quantized: a format, and which of them share a scale."""

import numbers
from dataclasses import KW_ONLY, dataclass
from typing import Any

import jax.numpy as jnp

from jaxquant._errors import unknown
from jaxquant.arrays.formats import FORMATS, Blocked, Format, Integer
from jaxquant.arrays.tiles import pack_depth


@dataclass(frozen=True)
class Spec:
    """A number format and its granularity.

    By default there is one scale for each output channel of a weight, or row of an activation.

    Examples:
        >>> import jaxquant as jq
        >>> print(jq.Spec("int4", group_size=32, symmetric=False))
        int4 g32 asym

    Attributes:
        format: `"int2"` to `"int8"`, `"int16"`, `"fp8_e4m3"`, `"fp8_e5m2"` or `"nf4"`; or
            `"mxfp8"`, `"mxfp4"` or `"nvfp4"`, which bring their own group size; or GGUF's
            `"q4_0"`, `"q5_0"`, `"q8_0"`, `"q4_k"`, `"q5_k"` or `"iq4_nl"`, which fix all the rest.
        group_size: Gives each run of this many values along the contracted axes its own scale.
            The last run may be shorter.
        symmetric: If false, a zero point fits the levels to a lopsided range.
        per_tensor: One scale for a whole matrix.
        portable: Keeps a weight to its codes and scales, which are all that another runtime's
            file can hold, so that `tune` gives it no basis. GGUF's formats always do.
        search: Tries several scales and keeps the one of least error, using every code. If false,
            the scale is the smallest that clips nothing.
        learn: Trains the range, which then lives in `ranges`: `"range"` by `fake_quant`'s
            gradients to its bounds, `"step"` by those of learned step size quantization (LSQ).
        rotate: Stores a matmul's weight in a basis where it and its inputs have fewer outliers:
            its rows are scaled to one size, then mixed by Hadamard rotations. The basis comes from
            the weight alone, and takes 16 bits a row. Convolutions keep their own.
    """

    format: str
    _: KW_ONLY
    group_size: int | None = None
    symmetric: bool = True
    per_tensor: bool = False
    portable: bool = False
    search: bool = False
    learn: str | None = None
    rotate: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise unknown("format", self.format, FORMATS)
        if self.learn not in (None, "range", "step"):
            raise unknown("value of learn", self.learn, ("range", "step"))
        if not isinstance(self.levels, Integer) and (
            self.search or self.learn or not self.symmetric
        ):
            raise ValueError(f"{self.format} takes none of search, learn and symmetric=False.")
        object.__setattr__(self, "portable", self.portable or self.levels.portable)
        if (search := self.levels.search) is not None:
            symmetric = not isinstance(self.levels, Blocked)
            if self.learn or (self.search and not search) or (symmetric and not self.symmetric):
                raise ValueError(f"{self.format} fixes search, learn and symmetric itself.")
            object.__setattr__(self, "search", search)
            object.__setattr__(self, "symmetric", symmetric)
        if self.search and self.learn:
            raise ValueError(f"search=True contradicts learn={self.learn!r}.")
        if self.rotate and self.portable:
            raise ValueError(
                f"rotate=True needs a basis, which a portable {self.format} cannot have."
            )
        if self.rotate and self.learn:
            raise ValueError(f"rotate=True moves the range that learn={self.learn!r} trains.")
        if fixed := self.levels.group_size:
            if self.group_size not in (None, fixed):
                raise ValueError(f"{self.format} has groups of {fixed}, got {self.group_size!r}.")
            object.__setattr__(self, "group_size", fixed)
        if self.group_size is None:
            return
        if not isinstance(self.group_size, numbers.Integral) or self.group_size < 1:
            raise ValueError(f"group_size must be a positive int or None, got {self.group_size!r}.")
        object.__setattr__(self, "group_size", int(self.group_size))
        if self.per_tensor:
            raise ValueError(f"per_tensor=True contradicts group_size={self.group_size}.")

    @property
    def levels(self) -> Format:
        """The number format: the values that its codes stand for."""
        return FORMATS[self.format]

    @property
    def bits(self) -> int:
        """The width of one code."""
        return self.levels.bits

    @property
    def scale_dtype(self) -> Any:
        """How a weight's scales are stored."""
        return self.levels.scale_dtype or (jnp.bfloat16 if self.group_size else jnp.float32)

    @property
    def lowest_code(self) -> int:
        """The lowest code in use. Symmetric levels skip code 0, except with a search or LSQ."""
        return int(self.symmetric and not self.search and self.learn != "step")

    @property
    def has_whole_packs(self) -> bool:
        """Whether no pack of a weight's codes holds parts of two groups."""
        return (self.group_size or 0) % pack_depth(self.bits) == 0

    def at_depth(self, depth: int) -> "Spec":
        """Gives the format in which a weight of some depth is stored.

        Args:
            depth: How many values the weight's product sums over.

        Returns:
            This spec, unless it is `q4_k` or `q5_k` and `depth` is no multiple of 256. Those give
            way to `q5_0` and `q8_0`.
        """
        levels = self.levels
        if isinstance(levels, Blocked) and depth % (levels.groups * (self.group_size or 1)):
            return Spec(levels.otherwise)
        return self

    def group_length(self, depth: int) -> int:
        """Counts the values that share a scale.

        Args:
            depth: The number of values that a product sums over.

        Returns:
            The group size, or `depth` if that is smaller or there are no groups.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Spec("int4", group_size=32).group_length(100)
            32
        """
        return min(self.group_size or depth, depth)

    def is_grouped(self, depth: int) -> bool:
        """Tells whether one output channel has several scales.

        Args:
            depth: The number of values that a product sums over.

        Returns:
            True if they make more than one group.

        Examples:
            >>> import jaxquant as jq
            >>> jq.Spec("int4", group_size=32).is_grouped(32)
            False
        """
        return self.group_length(depth) < depth

    def __str__(self) -> str:
        shared = f"g{self.group_size}" if self.group_size else "tensor" if self.per_tensor else ""
        return " ".join(filter(None, (self.format, shared, "" if self.symmetric else "asym")))

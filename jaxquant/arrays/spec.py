"""How numbers are quantized: a format, and which of them share a scale."""

from dataclasses import KW_ONLY, dataclass

from jaxquant._errors import unknown

FORMAT_BITS = {f"int{bits}": bits for bits in (2, 3, 4, 5, 6, 7, 8, 16)}


@dataclass(frozen=True)
class Spec:
    """A number format and its granularity.

    By default there is one scale for each output channel of a weight, or row of an activation.

    Attributes:
        format: `"int2"` to `"int8"`, or `"int16"`.
        group_size: Gives each run of this many values along the contracted axes its own scale.
            The last run may be shorter.
        symmetric: If false, a zero point fits the levels to a lopsided range.
        per_tensor: One scale for a whole matrix.
        search: Tries several scales and keeps the one of least error, using every code. If false,
            the scale is the smallest that clips nothing, and symmetric codes skip the lowest.
    """

    format: str
    _: KW_ONLY
    group_size: int | None = None
    symmetric: bool = True
    per_tensor: bool = False
    search: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMAT_BITS:
            raise unknown("format", self.format, FORMAT_BITS)
        if self.group_size is None:
            return
        if not isinstance(self.group_size, int) or self.group_size < 1:
            raise ValueError(f"group_size must be a positive int or None, got {self.group_size!r}.")
        if self.per_tensor:
            raise ValueError(f"per_tensor=True contradicts group_size={self.group_size}.")

    @property
    def bits(self) -> int:
        return FORMAT_BITS[self.format]

    @property
    def midpoint(self) -> int:
        """The code of zero when symmetric. Codes are unsigned, from 0 to `2^bits - 1`."""
        return 2 ** (self.bits - 1)

    def group_length(self, depth: int) -> int:
        """How many of `depth` contracted values share a scale."""
        return min(self.group_size or depth, depth)

    def __str__(self) -> str:
        shared = f"g{self.group_size}" if self.group_size else "tensor" if self.per_tensor else ""
        return " ".join(filter(None, (self.format, shared, "" if self.symmetric else "asym")))

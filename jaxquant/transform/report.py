"""What a report holds, and how it reads in a terminal or a notebook."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from jaxquant.arrays import Spec

Table = list[tuple[str, ...]]


@dataclass(frozen=True)
class Row:
    """What a report says of one float or stored leaf.

    Attributes:
        path: The leaf's path.
        shape: Its shape.
        size: Its number of elements.
        nbytes: The bytes that it takes once converted.
        weights: Its format, or None if it stays float.
        activations: The format of the inputs that it multiplies, or None for floats.
        note: How it is used, or why it stays float.
        plain: Why it is only plainly rounded, in a report that was given `stored` weights.
    """

    path: str
    shape: tuple[int, ...]
    size: int
    nbytes: int
    weights: Spec | None
    activations: Spec | None
    note: str
    plain: str | None = None


@dataclass(frozen=True)
class RangeRow:
    """What a report says of one static or learned range.

    Attributes:
        name: Its key in `ranges`.
        spec: The format of the values that it rounds.
        algorithm: The scale table's entry for it, or `"calibrated"`.
        bounds: The widest over a stack of layers, or None if the report got no ranges.
        note: Why the range is not used, if it is not.
    """

    name: str
    spec: Spec
    algorithm: str
    bounds: tuple[float, float] | None
    note: str = ""


@dataclass(frozen=True)
class SiteRow:
    """The error that quantizing one site makes, on the float model's inputs.

    Attributes:
        name: Its weight's path, its layer in any stack, and its kind.
        position: Its place in the order of running.
        weights: The format of its weight.
        activations: The format of its inputs.
        nbytes: The bytes that its weight takes.
        snr: The signal-to-noise ratio of its result, in decibels.
        clipped_weights: The share of its weights that lie beyond the outermost levels.
        clipped_inputs: The share of its inputs that lie outside a static range.
        effect: An estimate of the report's `divergence` if only this site were quantized.
        histogram: The values that its inputs take, to within 1%, and how often.
        bounds: The inputs' range, if it is static.
    """

    name: str
    position: int
    weights: Spec | None
    activations: Spec | None
    nbytes: int
    snr: float
    clipped_weights: float
    clipped_inputs: float
    effect: float
    histogram: tuple[np.ndarray, np.ndarray] | None = field(repr=False, compare=False)
    bounds: tuple[float, float] | None


@dataclass(frozen=True, repr=False)
class Report:
    """The formats, sizes and errors of a quantized model. It prints as tables.

    Attributes:
        rows: For each float or stored leaf, its path, shape, formats, size and use.
        ranges: For each static or learned range, its name, format and bounds.
        float_products: Messages about the matmuls that have no weight to quantize.
        sites: If it was made with data, each layer's measured error, the worst first.
        divergence: If it was made with data, the whole output's error.
        metric: What that error is: `"KL divergence"` or `"relative squared error"`.
        notes: Messages about what a scale table leaves float.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply = jq.quantized(lambda w, x: x @ w, jq.Recipe(jq.Spec("int8")))
        >>> jq.report(apply, jnp.ones((64, 32)), jnp.ones((2, 64))).bits_per_weight
        8.5
    """

    rows: tuple[Row, ...]
    ranges: tuple[RangeRow, ...]
    float_products: tuple[str, ...]
    sites: tuple[SiteRow, ...] = ()
    divergence: float | None = None
    notes: tuple[str, ...] = ()
    metric: str | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that the model's leaves take once it is converted."""
        return sum(row.nbytes for row in self.rows)

    @property
    def bits_per_weight(self) -> float:
        """The mean bits per element of the float and stored leaves, with scales and padding."""
        return 8 * self.nbytes / sum(row.size for row in self.rows)

    def __repr__(self) -> str:
        tables, notes = self._content()
        return "\n\n".join([*map(_as_text, tables), "\n".join(notes)])

    def _repr_html_(self) -> str:
        tables, notes = self._content()
        return "\n".join([*map(_as_html, tables), *(_element("p", note) for note in notes)])

    def _content(self) -> tuple[list[Table], list[str]]:
        shown = [row for row in self.rows if row.weights or row.activations or len(row.shape) > 1]
        measures = ("SNR", "clipped weights", "clipped inputs", "effect")
        tables: list[Table] = [
            [("site", "format", "inputs", "bytes", *measures), *map(_site_cells, self.sites)],
            [("weight", "shape", "format", "inputs", "bytes", "use"), *map(_weight_cells, shown)],
            [("range", "format", "algorithm", "bounds"), *map(_range_cells, self.ranges)],
        ]
        count = sum(row.weights is not None for row in self.rows)
        notes = [
            f"{count} quantized and {len(self.rows) - count} float leaves, of which "
            f"{len(self.rows) - len(shown)} vectors are not listed: "
            f"{self.nbytes:,} bytes, {self.bits_per_weight:.2f} bits a weight."
        ]
        if self.divergence is not None:
            notes.append(f"The output's {self.metric} from float is {self.divergence:.3g}.")
        notes += [*self.notes, *self.float_products]
        return [table for table in tables if len(table) > 1], notes


def _formats(row: Row | SiteRow) -> tuple[str, ...]:
    return str(row.weights or "float"), str(row.activations or "float"), f"{row.nbytes:,}"


def _site_cells(row: SiteRow) -> tuple[str, ...]:
    clipped = (f"{share:.3%}" for share in (row.clipped_weights, row.clipped_inputs))
    return row.name, *_formats(row), f"{row.snr:.1f} dB", *clipped, f"{row.effect:.2e}"


def _weight_cells(row: Row) -> tuple[str, ...]:
    use = "; ".join(filter(None, (row.note, row.plain)))
    return row.path, "x".join(map(str, row.shape)), *_formats(row), use


def _range_cells(row: RangeRow) -> tuple[str, ...]:
    bounds = "{:.4g} to {:.4g}".format(*row.bounds) if row.bounds else "not given"
    return row.name, str(row.spec), row.algorithm, row.note or bounds


def _as_text(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table)]
    return "\n".join("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)


def _as_html(table: Table) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(_element(tag, cell) for cell in cells)}</tr>"

    body = "\n".join(line("td", cells) for cells in table[1:])
    return f"<table><thead>{line('th', table[0])}</thead><tbody>{body}</tbody></table>"


def _element(tag: str, text: str) -> str:
    return f'<{tag} style="text-align: left">{html.escape(text)}</{tag}>'

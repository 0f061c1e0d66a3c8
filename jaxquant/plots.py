"""Pictures of reports that were made with data. They need Matplotlib, the `plots` extra."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxquant._errors import suggestion
from jaxquant.transform import Report

__all__ = ["errors", "histogram", "sizes"]

LABELLED_SITES = 5


def errors(report: Report) -> Figure:
    """Plots each layer's effect on the output and its signal-to-noise ratio, in the model's order.

    Args:
        report: From `jq.report` with `batches=`.

    Returns:
        A Matplotlib figure of two plots, with the worst layers labelled.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply, w = jq.quantized(lambda w, x: x @ w, "w8"), jnp.arange(32.0).reshape(8, 4) / 50
        >>> report = jq.report(apply, w, batches=[jnp.ones((2, 8))])
        >>> len(jq.plots.errors(report).axes)
        2
    """
    _check_measured(report)
    figure = Figure((10, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    positions = [site.position for site in report.sites]
    above.bar(positions, [site.effect for site in report.sites], color="silver")
    for site in report.sites[:LABELLED_SITES]:
        above.bar(site.position, site.effect, label=f"{site.position}: {site.name}")
    for text in figure.legend(loc="outside upper left", ncols=2, fontsize="small").texts:
        text.set_parse_math(False)
    above.set(yscale="log", ylabel="Effect on the output")
    below.plot(positions, [site.snr for site in report.sites], ".")
    below.set(xlabel="Site, in the order in which they run", ylabel="Signal to noise (dB)")
    below.locator_params(axis="x", integer=True)
    return figure


def histogram(report: Report, name: str) -> Figure:
    """Plots a histogram of one layer's inputs, with their static range if they have one.

    Args:
        report: From `jq.report` with `batches=`.
        name: The name of one of `report.sites`.

    Returns:
        A Matplotlib figure.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply, w = jq.quantized(lambda w, x: x @ w, "w8"), jnp.arange(32.0).reshape(8, 4) / 50
        >>> report = jq.report(apply, w, batches=[jnp.ones((2, 8))])
        >>> jq.plots.histogram(report, report.sites[0].name).axes[0].get_ylabel()
        'Count'
    """
    _check_measured(report)
    sites = {site.name: (site, site.histogram) for site in report.sites if site.histogram}
    if name not in sites:
        raise ValueError(f"No site with inputs is called {name!r}.{suggestion(name, sites)}")
    (site, (values, counts)), (figure, axes) = sites[name], _one_plot()
    axes.hist(values, 100, weights=counts, log=True)
    if site.bounds:
        label = f"Range, which clips {site.clipped_inputs:.3%}"
        axes.axvspan(*site.bounds, color="tab:green", alpha=0.15, label=label)
        axes.legend()
    axes.set_title(name, parse_math=False)
    axes.set(xlabel="Input, other than zero", ylabel="Count")
    return figure


def sizes(reports: Mapping[str, Report]) -> Figure:
    """Plots size against error for several quantizations of a model.

    Args:
        reports: Reports from `jq.report` with `batches=`, by the label to give each.

    Returns:
        A Matplotlib figure with a point for each report.

    Examples:
        >>> import jax.numpy as jnp
        >>> import jaxquant as jq
        >>> apply, w = jq.quantized(lambda w, x: x @ w, "w8"), jnp.arange(32.0).reshape(8, 4) / 50
        >>> report = jq.report(apply, w, batches=[jnp.ones((2, 8))])
        >>> jq.plots.sizes({"8 bits": report}).axes[0].get_xlabel()
        'Bits a weight'
    """
    figure, axes = _one_plot()
    for name, report in reports.items():
        _check_measured(report)
        point = report.bits_per_weight, float(report.divergence or np.nan)
        axes.plot(*point, "o", color="tab:blue")
        axes.annotate(name, point, (6, 4), textcoords="offset points", parse_math=False)
    axes.margins(0.15)
    axes.set(yscale="log", xlabel="Bits a weight", ylabel="Divergence from float")
    return figure


def _one_plot() -> tuple[Figure, Axes]:
    figure = Figure((7, 4), layout="constrained")
    return figure, figure.add_subplot()


def _check_measured(report: Report) -> None:
    if report.divergence is None:
        raise ValueError("This report has no measurements. Make it with batches=.")

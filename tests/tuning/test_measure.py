import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxquant as jq
from jaxquant import plots, report
from tests.helpers import normal, relative_error

NAME = "<b>$\\first$"
X = normal(0, 200, 32)
PARAMS = {
    NAME: normal(1, 32, 32) / 6,
    "quiet": normal(2, 32, 32) / 60,
    "stack": normal(3, 2, 32, 32) / 6,
}


def model(p, x):
    x = x @ p[NAME] + x @ p["quiet"]
    return jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, p["stack"])[0]


@pytest.fixture(scope="module")
def static():
    apply = jq.quantized(model, "w8a8-static")
    ranges = jq.calibrate(apply, PARAMS, [X], method="percentile", percentile=99)
    return report(apply, PARAMS, batches=[X], ranges=ranges)


@pytest.mark.slow
@pytest.mark.parametrize("outputs", ["logits", "values"])
def test_sites_come_worst_first_with_their_own_error_and_effect(outputs):
    apply = jq.quantized(model, "w4")
    measured = report(apply, PARAMS, batches=[X[:100], X[100:]], outputs=outputs)
    sites = {site.name: site for site in measured.sites}
    assert list(sites)[-1] == "quiet:matmul"
    assert 2 * sites["stack[1]:matmul"].nbytes == jq.convert(apply, PARAMS, X)["stack"].nbytes

    w = jq.dequantize(jq.convert(apply, PARAMS, X)[NAME])
    snr = 20 * np.log10(jnp.linalg.norm(X @ PARAMS[NAME]) / jnp.linalg.norm(X @ (w - PARAMS[NAME])))
    assert sites[f"{NAME}:matmul"].snr == pytest.approx(snr, abs=0.01)
    assert sum(site.effect for site in measured.sites) == pytest.approx(
        measured.divergence, rel=0.3
    )


def test_clipped_inputs_are_counted(static):
    assert [site.clipped_inputs for site in static.sites] == pytest.approx([0.01] * 4, abs=0.003)


def test_names_stay_text_in_a_notebook(static):
    page = static._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page and page.count("<table>") == 3


def test_plots_draw_any_name(static):
    figures = (
        plots.errors(static),
        plots.histogram(static, f"{NAME}:matmul"),
        plots.sizes({NAME: static}),
    )
    for figure in figures:
        figure.savefig(io.BytesIO(), format="png", dpi=20)
    assert sum(bar.get_height() for bar in figures[1].axes[0].containers[0]) == X.size


def test_stored_weights_in_the_place_of_floats_are_an_error():
    apply = jq.quantized(model, "w4")
    with pytest.raises(ValueError, match="stored="):
        report(apply, jq.convert(apply, PARAMS, X), batches=[X])


@pytest.mark.slow_except("log_softmax-*")
@pytest.mark.parametrize(
    ("head", "metric"),
    [
        (lambda y: y + 1, "KL divergence"),
        (jax.nn.log_softmax, "KL divergence"),
        (lambda y: y / jnp.linalg.norm(y, axis=1, keepdims=True), "relative squared error"),
        (jax.nn.standardize, "relative squared error"),
        (jnp.tanh, "relative squared error"),
    ],
)
def test_embeddings_are_not_read_as_logits(head, metric):
    apply, w = jq.quantized(lambda w, x: head(x @ w), "w4"), PARAMS[NAME]
    measured = report(apply, w, batches=[X])
    assert measured.metric == metric and f"output's {metric} from float" in str(measured)
    if metric != "KL divergence":
        error = relative_error(apply(w, X), head(X @ w))
        assert measured.divergence == pytest.approx(error**2, rel=0.01)

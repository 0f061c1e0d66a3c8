import jax
import pytest
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jaxquant as jq
from examples import digits, qlora


def with_whole_biases(stored):
    """LiteRT keeps a bias in steps of its layer's sums, which at two bits are coarse."""
    spec, layers = jq.Spec("int2", symmetric=False, learn="step"), {}
    for name, layer in stored["params"].items():
        (kept,) = (r for site, r in stored["quant_ranges"].items() if f"{name}/kernel:" in site)
        scales = layer["kernel"].matrices().grid().scale.ravel()
        step = kept.grid(spec).scale * scales
        layers[name] = {**layer, "bias": (layer["bias"] / step).round() * step}
    return {**stored, "params": layers}


@pytest.mark.slow
def test_digits_training_beats_rounding(capsys, monkeypatch):
    expected, in_litert = [], digits.predict_in_litert
    _, labels = train_test_split(load_digits().target, test_size=0.3, random_state=0)

    def compared(model, stored, images):
        ours = jax.jit(model.apply)(with_whole_biases(stored), images).argmax(-1)
        expected.append(100 * float((ours == labels).mean()))
        return in_litert(model, stored, images)

    monkeypatch.setattr(digits, "predict_in_litert", compared)
    digits.main(["--bits=2", "--steps=100"])
    scores = capsys.readouterr().out.replace("%", "").split()[-4:]
    in_float, rounded, trained, shipped = map(float, scores)
    assert in_float > 85 and min(trained, shipped) > rounded
    assert abs(shipped - expected[0]) < 1


@pytest.mark.slow
def test_qlora_lowers_the_loss(checkpoint, capsys):
    (text := checkpoint / "text.txt").write_text("ABCDEF" * 8)
    qlora.main([f"--model={checkpoint}", f"--text={text}", "--steps=30"])
    before, *after = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines()[-4:])
    assert max(after) < 0.7 * before

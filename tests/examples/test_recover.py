import numpy as np
import pytest
from flax import nnx
from PIL import Image

from examples import recover, vision


class Tiny(nnx.Module):
    def __init__(self, rngs):
        self.stem = nnx.Conv(3, 128, (1, 1), rngs=rngs)
        self.body, self.head = nnx.Linear(128, 128, rngs=rngs), nnx.Linear(128, 5, rngs=rngs)

    def __call__(self, x):
        return 4 * self.head(self.body(self.stem(x).mean((1, 2))))


@pytest.mark.slow
def test_training_lowers_the_divergence_on_held_out_photos(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(vision, "load", lambda name: (Tiny(nnx.Rngs(0)), (0.5, 0.25)))
    monkeypatch.setattr(vision, "SIDE", 8)
    for number, colour in enumerate(np.random.default_rng(0).integers(0, 256, (32, 3))):
        Image.new("RGB", (8, 8), tuple(colour)).save(tmp_path / f"{number}.png")

    recover.main([str(tmp_path), "--bits=3"])
    rounded, trained = (
        float(line.split()[2]) for line in capsys.readouterr().out.splitlines()[-2:]
    )
    assert trained < rounded / 2

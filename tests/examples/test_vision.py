import json

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from examples import classify, vision


@pytest.mark.slow
def test_classify_reads_ordinary_photos_and_agrees_with_float(tmp_path, capsys):
    rng = np.random.default_rng(0)
    shapes = {
        "conv1": (8, 3, 7, 7),
        "layer1.0.conv1": (8, 8, 3, 3),
        "layer1.0.conv2": (8, 8, 3, 3),
        "fc": (5, 8),
    }
    tensors = {f"{name}.weight": rng.normal(0, 0.1, shape) for name, shape in shapes.items()}
    for norm in ("bn1", "layer1.0.bn1", "layer1.0.bn2"):
        tensors |= {
            f"{norm}.{part}": rng.random(8) + 0.5
            for part in ("weight", "bias", "running_mean", "running_var")
        }
    save_file({**tensors, "fc.bias": np.zeros(5)}, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.2] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (photos := tmp_path / "photos").mkdir()
    for name, mode in {"a.JPG": "CMYK", "b.png": "RGBA", "c.jpeg": "L", "d é.webp": "RGB"}.items():
        Image.fromarray(rng.integers(0, 256, (30, 50, 3), np.uint8)).convert(mode).save(
            photos / name
        )
    for junk in ("._a.JPG", "notes.txt", "manual.pdf"):
        (photos / junk).write_text("not an image")

    classify.main([str(photos), f"--model={tmp_path}"])
    name, _, kl, agreement, _ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, agreement) == ("w8a8-static", "100.0%") and float(kl) < 1e-3


def test_a_photo_is_read_upright(tmp_path):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8))
    image.save(tmp_path / "upright.png")
    (exif := Image.Exif())[0x0112] = 3
    image.rotate(180).save(tmp_path / "turned.png", exif=exif)
    np.testing.assert_array_equal(*vision.read_photos(vision.list_photos(tmp_path), (0, 1)))

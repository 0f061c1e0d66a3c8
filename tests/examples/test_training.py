import pytest

from examples import digits, qlora


@pytest.mark.slow
def test_digits_training_beats_rounding(capsys):
    digits.main(["--bits=2", "--steps=100"])
    in_float, rounded, trained, in_litert = map(
        float, capsys.readouterr().out.replace("%", "").split()[-4:]
    )
    assert in_float > 85 and trained > rounded and abs(in_litert - trained) < 1


@pytest.mark.slow
def test_qlora_lowers_the_loss(checkpoint, capsys):
    (text := checkpoint / "text.txt").write_text("ABCDEF" * 8)
    qlora.main([f"--model={checkpoint}", f"--text={text}", "--steps=30"])
    before, *after = (float(x.split()[-1]) for x in capsys.readouterr().out.splitlines()[-4:])
    assert max(after) < 0.7 * before

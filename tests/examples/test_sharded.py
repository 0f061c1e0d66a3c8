import re

from examples import sharded


def test_the_loss_falls_and_each_device_holds_a_quarter_of_the_codes(capsys):
    sharded.main(["--width=32", "--steps=3", "--recipe=w8", "--backend=cpu"])
    out = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss (\S+)", out))
    assert last < first
    # Two weights' codes, a quarter of the first one's scales, and all of the second's.
    assert f"w8: {2 * 32 * 128 // 4 + 128 + 32 * 4:,} bytes on each of 4 devices" in out

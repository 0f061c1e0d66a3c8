import numpy as np


def assert_nearly_greedy(tokens, float_logits, prompt_length):
    """Each new token is the float model's choice or a near tie, which rounding may turn."""
    new, logits = (
        np.asarray(tokens)[prompt_length:],
        np.asarray(float_logits)[prompt_length - 1 : -1],
    )
    assert len(new) >= 10
    np.testing.assert_array_less(logits.max(-1) - logits[np.arange(len(new)), new], 0.5)

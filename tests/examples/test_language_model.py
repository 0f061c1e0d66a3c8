import numpy as np

from examples import generate, llama


def test_decoding_with_the_cache_matches_a_full_pass(checkpoint):
    model, params = llama.load(checkpoint)
    prompt = [3, 1, 4]
    answer = list(llama.Decoder(model.apply, model.config).generate(params, prompt, 6))
    logits, _ = model.apply(params, np.array([prompt + answer]))
    assert logits[0, 2:-1].argmax(-1).tolist() == answer
    decoder = llama.Decoder(model.apply, model.config, int8_cache=True)
    assert list(decoder.generate(params, prompt, 6)) == answer


def test_generate_prints_size_and_divergence(checkpoint, capsys):
    generate.main(["--model", str(checkpoint), "--recipe=w8a8", "--prompt=HELLO", "--tokens=4"])
    name, _, kl, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert name == "w8a8" and 0 < float(kl) < 0.01

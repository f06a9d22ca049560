"""What the default math of a GPU costs a trained model over a long text."""

from pathlib import Path

import numpy as np
import pytest

from harness.logits import kl_divergence

TOKENS = 7000
PIECES = 28  # In which the rows are compared, to bound the memory.


@pytest.mark.full
def test_fast_math_stays_close_to_exact_in_steps_of_every_size(tandem, smollm2, tmp_path, dies):
    if dies.startswith("cpu"):
        pytest.skip("CPU dies round activations to 8 bits, and are held to llama.cpp's error instead")
    model = tmp_path / "m.gguf"
    tandem("convert", smollm2, model, "--type", "Q8_0")
    pages = sorted((Path(__file__).parents[2] / "docs").glob("*.md"))
    ids = tandem.tokenize(model, b"".join(page.read_bytes() for page in pages))[:TOKENS]
    assert len(ids) == TOKENS

    def logits(*flags):
        return np.split(tandem.logits(model, ids, "--dies", dies, "--scheme", "single", *flags), PIECES)

    exact = logits("--math", "exact", "--prefill", TOKENS)
    for prefill, chunk in [(TOKENS, 2048), (TOKENS - 500, 48), (TOKENS, 12), (TOKENS, 2)]:
        fast = logits("--prefill", prefill, "--chunk", chunk)
        mean = np.mean([kl_divergence(*pair) for pair in zip(exact, fast, strict=True)])
        print(f"--prefill {prefill} --chunk {chunk}: KL {mean:.2g}")
        assert mean < 1e-4

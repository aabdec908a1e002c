import re
import unicodedata
from pathlib import Path

import numpy as np
import pytest

from models.exports import write_export
from models.optimum import FEATURES
from onnx_opt import Generator

pytest.importorskip("tokenizers")


def test_it_prints_the_text_and_then_the_speed(cli):
    write_export("genai-llama", Path("llm"))
    result = cli("generate llm --chat --prompt Hi --max-new-tokens 60 --temperature 2 --seed 1")
    (expected,) = Generator("llm").generate(
        [[{"role": "user", "content": "Hi"}]], max_new_tokens=60, temperature=2, seed=1
    )
    controls = {char for char in expected.text if unicodedata.category(char) == "Cc"} - set("\n\t")
    assert controls
    assert result.out == "".join(repr(char)[1:-1] if char in controls else char for char in expected.text) + "\n"
    assert re.fullmatch(rf"{len(expected.tokens)} tokens, ended by .*, then [0-9.]+ tokens a second\n", result.err)


def test_an_encoder_reads_a_file(cli):
    write_export("optimum-whisper", Path("whisper"))
    np.savez("speech.npz", input_features=np.ones((1, *FEATURES), np.float32))
    facts = cli("generate whisper --prompt <start> --encoder-inputs speech.npz --max-new-tokens 3 --json").json
    assert (len(facts["tokens"]), facts["finish_reason"]) == (3, "length")
    assert "encoder_inputs" in cli("generate whisper --prompt Hi", code=1).err


def test_failures_are_one_line(cli):
    assert "no decoder" in cli("generate model.onnx --prompt Hi", code=1).err
    assert "top_p is 2" in cli("generate missing --prompt Hi --top-p 2", code=1).err

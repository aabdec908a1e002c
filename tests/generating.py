"""ONNX Runtime as the judge of generated text: one text at a time, through the export's own files."""

import numpy as np

from models.exports import START
from tests.judge import onnxruntime_session

HEAD_WIDTH = 16


def run(session, values):
    feed = {each.name: values[each.name] for each in session.get_inputs()}
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


class Judge:
    def __init__(self, folder):
        self.sessions = {path.stem: onnxruntime_session(path) for path in folder.glob("*.onnx")}
        self.later = next(self.sessions[stem] for stem in DECODERS if stem in self.sessions)
        self.first = self.sessions.get("decoder_model", self.later)

    def logits(self, prompt, continuation, source=None):
        """The log-probabilities before each token of the continuation. T5's prompt is its source."""
        values = {}
        if encoder := self.sessions.get("encoder_model"):
            if source is None:
                source = {"input_ids": np.array([prompt]), "attention_mask": np.ones((1, len(prompt)), np.int64)}
                prompt = [START]
            values["encoder_hidden_states"] = encoder.run(None, source)[0]
            values["encoder_attention_mask"] = source.get("attention_mask")
        prefix = "past_key_values" if any("key_values" in each.name for each in self.later.get_inputs()) else "past"
        for each in self.later.get_inputs():
            if each.name.startswith("past"):
                values[each.name] = np.zeros((1, each.shape[1], 0, HEAD_WIDTH), np.float32)
        rows, past = [], 0
        for tokens in [prompt, *([token] for token in continuation[:-1])]:
            total = past + len(tokens)
            values["input_ids"] = np.array([tokens])
            values["attention_mask"] = np.ones((1, total), np.int64)
            values["position_ids"] = np.arange(past, total)[None]
            values["use_cache_branch"] = np.array([past > 0])
            results = run(self.later if past else self.first, values)
            rows.append(results["logits"][0, -1].astype(np.float64))
            values |= {name.replace("present", prefix): x for name, x in results.items() if len(x)}
            past = total
        return np.array(rows) - np.logaddexp.reduce(rows, axis=1, keepdims=True)

    def assert_greedy(self, prompt, completion, source=None, *, rounding=0.0):
        """Each token is ONNX Runtime's best, and has its log-probability. With `rounding`, nearly so."""
        scores = self.logits(prompt, completion.tokens, source)
        chosen = scores[np.arange(len(scores)), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, chosen, atol=rounding or 1e-4)
        assert (scores.max(axis=1) - chosen).max() <= 2 * rounding


DECODERS = ("model", "decoder_model_merged", "decoder_with_past_model")

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from models.exports import END
from onnx_opt import Generator, OnnxOptError
from onnx_opt.generation.text import Text, TextStream

pytest.importorskip("tokenizers")

USER, MODEL = 258, 259
QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def generator(export):
    return Generator(export("pytorch-llama"))


@pytest.fixture
def folder(export, tmp_path):
    return shutil.copytree(export("pytorch-llama"), tmp_path / "copy")


def test_texts_and_conversations_become_their_tokens(generator):
    by_text = generator.generate(["né", QUESTION], max_new_tokens=9)
    assert by_text == generator.generate([list("né".encode()), [USER, *b"Hi", END, MODEL]], max_new_tokens=9)
    assert by_text[0].text == bytes(token for token in by_text[0].tokens if token < END).decode(errors="replace")


def test_streams_can_be_interleaved_and_left(generator, export, device):
    expected = [each.text for each in generator.generate(["a", "b"], max_new_tokens=12)]
    streaming = Generator(export("pytorch-llama"), device=device, max_length=16)
    first, second, left = (streaming.stream(prompt, max_new_tokens=12) for prompt in "abc")
    starts = next(first), next(second), next(left)
    left.close()
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == expected
    assert "".join(streaming.stream("b", max_new_tokens=12)) == expected[1]


def test_a_stream_checks_its_input_at_once(generator):
    with pytest.raises(OnnxOptError, match="empty"):
        generator.stream("")
    with pytest.raises(OnnxOptError, match="not valid text"):
        generator.stream("\udc80")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.text(max_size=2).map(lambda text: list(text.encode())) | st.lists(st.integers(0, 259), max_size=2)))
def test_the_pieces_of_a_stream_join_to_the_text(export, runs):
    text = Text(export("pytorch-llama"))
    stream = TextStream(text)
    tokens = [token for run in runs for token in run]
    assert "".join(map(stream.push, tokens)) + stream.rest() == text.decode(tokens)


def test_a_stream_keeps_the_spaces_that_a_tokenizer_drops_at_the_start(tmp_path):
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    model = {"type": "Unigram", "unk_id": 0, "vocab": [["?", 0.0], ["▁a", -1.0], ["b", -1.0]]}
    truncation = {"direction": "Right", "max_length": 1, "strategy": "LongestFirst", "stride": 0}
    content = {"version": "1.0", "pre_tokenizer": spaces, "decoder": spaces, "model": model, "truncation": truncation}
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    text = Text(tmp_path)
    assert list(map(TextStream(text).push, text.encode("a ab a", add_special_tokens=True))) == ["a", " a", "b", " a"]


def test_a_template_has_what_transformers_gives_it(folder):
    source = "{% for m in messages %}\n  {% generation %}{{ m | tojson }}{% endgeneration %}{% break %}{% endfor %}"
    (folder / "chat_template.jinja").write_text(source + "{{ strftime_now('%%') }}", "utf-8-sig", newline="\r\n")
    assert Text(folder).render_chat([{"role": "é<"}, {}]) == '{"role": "é<"}%'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "template failed"),
    ],
)
def test_a_template_is_confined_and_its_failures_are_named(folder, source, message):
    (folder / "chat_template.jinja").write_text(source)
    with pytest.raises(OnnxOptError, match=message):
        Text(folder).render_chat(QUESTION)


def test_the_tokenizer_files_stand_in_for_a_configuration(folder):
    config = {"eos_token": {"content": "<end>"}, "chat_template": [{"name": "default", "template": "{{ eos_token }}"}]}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert (Text(folder).stop_tokens(), Text(folder).render_chat(QUESTION)) == ((END,), "<end>")
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(OnnxOptError, match="no chat template"):
        Text(folder).render_chat(QUESTION)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(OnnxOptError, match="is no tokenizer"):
        Text(folder).require()

"""Calibration from photos, text and token ids."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnx_opt
from models.llama import SMALL, llama, step_feed
from onnx_opt import ImageFolder, OnnxOptError, TextFile
from onnx_opt.quantization.data.feeds import checked_feeds
from tests.quantizing import build

MEAN, STD = (0.4, 0.5, 0.6), (0.2, 0.25, 0.3)


def feeds(source, model):
    return [feed.arrays for feed in checked_feeds(source, onnx_opt.load(model))]


def taking(declaration):
    return build(f"({declaration} x) => (int64[4] y) {{ y = Shape(x) }}")


@pytest.fixture
def image():
    return pytest.importorskip("PIL.Image")


@pytest.fixture
def pixels(image, tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (8, 12, 3), np.uint8)
    image.fromarray(values).save(tmp_path / "a.png")
    return values


def test_a_photo_is_cropped_and_normalized(pixels, tmp_path):
    (feed,) = feeds(ImageFolder(tmp_path, mean=MEAN, std=STD), taking("float[N,3,8,8]"))
    np.testing.assert_allclose(feed["x"][0], ((pixels[:, 2:10] / 255 - MEAN) / STD).transpose(2, 0, 1), atol=1e-6)


def test_layout_channel_order_and_type_follow_the_model(pixels, tmp_path):
    (feed,) = feeds(ImageFolder(tmp_path, size=(8, 12), bgr=True), taking("uint8[2,H,W,3]"))
    np.testing.assert_array_equal(feed["x"], np.stack([pixels[..., ::-1]] * 2), strict=True)
    (feed,) = feeds(ImageFolder(tmp_path, size=4, pixel_range=255, mean=128, layout="nchw"), taking("float[N,1,H,W]"))
    assert feed["x"].shape == (1, 1, 4, 4)
    assert -128 < feed["x"].min() < 0 < feed["x"].max() < 128


@pytest.mark.parametrize(
    ("config", "scaled", "crop"),
    [
        ({"size": {"height": 6, "width": 4}}, (4, 6), (0, 0, 4, 6)),
        ({"size": 4}, (4, 4), (0, 0, 4, 4)),
        ({"size": {"shortest_edge": 16}, "crop_size": {"height": 10, "width": 10}}, (24, 16), (7, 3, 17, 13)),
        ({"size": 12, "crop_pct": 0.75}, (24, 16), (6, 2, 18, 14)),
        ({"size": {"shortest_edge": 4}}, (6, 4), (0, 0, 6, 4)),
    ],
)
def test_a_preprocessor_config_is_found_and_followed(config, scaled, crop, image, pixels, tmp_path):
    text = json.dumps(config | {"image_mean": MEAN, "image_std": STD, "resample": 2})
    (tmp_path / "preprocessor_config.json").write_text(text, "utf-8-sig")
    (feed,) = feeds(tmp_path, taking("float[N,3,H,W]"))
    expected = np.asarray(image.fromarray(pixels).resize(scaled, 2).crop(crop))
    np.testing.assert_allclose((feed["x"][0].transpose(1, 2, 0) * STD + MEAN) * 255, expected, atol=1.01)


def test_rotated_grey_and_transparent_photos_look_as_they_are_shown(image, pixels, tmp_path):
    (tmp_path / "more").mkdir()
    exif = image.Exif()
    exif[0x0112] = 6  # turn clockwise to show
    image.fromarray(np.rot90(pixels)).save(tmp_path / "more" / "b.PNG", exif=exif)
    image.fromarray(pixels).convert("RGBA").save(tmp_path / "more" / "c.png")
    image.fromarray(pixels[..., 0]).save(tmp_path / "more" / "d.png")
    image.fromarray(pixels[..., 0].astype(np.uint16) * 257).save(tmp_path / "more" / "e.png")
    found = [feed["x"][0] for feed in feeds(tmp_path, taking("uint8[N,8,12,3]"))]
    np.testing.assert_array_equal(found, [pixels] * 3 + [pixels[..., [0, 0, 0]]] * 2)


def test_a_file_that_is_no_image_is_named_and_skipped(pixels, tmp_path):
    (tmp_path / "notes.txt").write_text("hello")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:100])
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    with pytest.warns(UserWarning, match=r"as an image: 'cut.png', 'notes.txt'$"):
        assert len(feeds(tmp_path, taking("uint8[N,8,12,3]"))) == 1
    (tmp_path / "a.png").unlink()
    with pytest.raises(OnnxOptError, match="no photo that can be read"):
        feeds(tmp_path, taking("uint8[N,8,12,3]"))


@pytest.mark.parametrize(
    ("options", "declaration", "message"),
    [
        ({}, "float[N,3,8,8]", "pass --mean and --std"),
        ({"mean": 0.5}, "float[N,3,H,W]", "pass --image-size"),
        ({"mean": 0.5, "size": 8}, "float[N,C,H,W]", "pass --layout"),
        ({"mean": 0.5}, "float[N,64]", "one input of four axes"),
        ({"mean": (0.5, 0.5)}, "float[N,3,8,8]", "each of 3 channels"),
        ({"mean": (123, 117, 104)}, "float[N,3,8,8]", "--pixel-range 255"),
        ({"std": 0}, "float[N,3,8,8]", "must be positive"),
        ({"mean": 0.5, "size": 0}, "float[N,3,H,W]", "between 1 and"),
        ({"mean": 0.5, "size": 4}, "float[N,3,8,8]", "has shape"),
        ({"layout": "chw"}, "float[N,3,8,8]", "unknown layout"),
        ({"config": __file__}, "float[N,3,8,8]", "not an image model's"),
    ],
)
def test_what_cannot_be_known_or_right_is_refused(options, declaration, message, pixels, tmp_path):
    with pytest.raises(OnnxOptError, match=message):
        feeds(ImageFolder(tmp_path, **options), taking(declaration))


def test_the_command_takes_photos(image, tmp_path):
    (tmp_path / "photos").mkdir()
    for seed in range(12):
        values = np.random.default_rng(seed).integers(0, 256, (20, 24, 3), np.uint8)
        image.fromarray(values).save(tmp_path / "photos" / f"{seed}.jpg")
    (tmp_path / "photos" / "labels.csv").write_text("a,b")
    body = "c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) f = Flatten(p) logits = MatMul(f, v)"
    onnx.save(
        build(f"(float[N,3,H,W] x) => (float[N,5] logits) {{ {body} }}", w=(8, 3, 3, 3), v=(8, 5)), tmp_path / "m.onnx"
    )
    flags = "quantize m.onnx -o q.onnx --calibration photos --image-size 16x18 --mean 0.4,0.5,0.6 --std 0.25"
    command = [sys.executable, "-c", "from onnx_opt.cli import main; main()", *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "'labels.csv'" in done.stderr
    assert "Top-1 agreement: 100.0% on 2 samples of logits\n" in done.stdout


@pytest.fixture
def text(tmp_path):
    """Writes a file of the words w0 to w49, and a tokenizer that gives word i the id i + 3."""
    pytest.importorskip("tokenizers")

    def write(content, template="$A"):
        vocabulary = {"[PAD]": 0, "<s>": 1, "</s>": 2} | {f"w{i}": i + 3 for i in range(50)} | {"a": 53}
        pieces = [
            {"Sequence": {"id": "A", "type_id": 0}} if word == "$A" else {"SpecialToken": {"id": word, "type_id": 0}}
            for word in template.split()
        ]
        markers = {word: {"id": word, "ids": [vocabulary[word]], "tokens": [word]} for word in ("<s>", "</s>")}
        pair = [*pieces, {"Sequence": {"id": "B", "type_id": 1}}]
        definition = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Whitespace"},
            "post_processor": {"type": "TemplateProcessing", "single": pieces, "pair": pair, "special_tokens": markers},
            "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "a"},
        }
        (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
        (tmp_path / "text.txt").write_text(content, "utf-8-sig")
        return tmp_path / "text.txt"

    return write


@pytest.mark.parametrize(("template", "first"), [("$A", [3, 4, 5, 6]), ("<s> $A", [1, 3, 4, 5])])
def test_a_decoder_reads_text_in_windows_with_an_empty_cache(template, first, text):
    path = text("\r\n".join(f"w{i}" for i in range(13)), template)
    found = feeds(TextFile(path, length=4), llama(SMALL).model)
    assert len(found) == (3 if template == "$A" else 4)
    np.testing.assert_equal(found[0], step_feed(SMALL, np.array([first])))


def test_an_encoder_reads_padded_lines(text):
    inputs = "int64[N,L] input_ids, int64[N,L] attention_mask, int32[N,L] token_type_ids"
    model = build(f"({inputs}) => (int64[2] y) {{ y = Shape(input_ids) }}")
    (feed,) = feeds(TextFile(text("w0 w1 w2 w3 w4\n\nw7\n", "<s> $A </s>"), length=5), model)
    np.testing.assert_array_equal(feed["input_ids"], [[1, 3, 4, 5, 2], [1, 10, 2, 0, 0]])
    np.testing.assert_array_equal(feed["attention_mask"], feed["input_ids"] > 0)
    assert not feed["token_type_ids"].any()


def test_text_is_enough_to_quantize_a_decoder(text):
    path = text(" ".join(f"w{i}" for i in np.random.default_rng(0).integers(0, 50, 1100)))
    report = onnx_opt.quantize(llama(SMALL).model, scheme="int4", calibration=path).report
    assert (report.calibration_feeds, report.task_metrics[0].samples) == (3, 256)


def test_bad_text_is_refused(text, tmp_path):
    path, model = text(" \n"), llama(SMALL).model
    with pytest.raises(OnnxOptError, match="holds no text"):
        feeds(path, model)
    path.write_text("w1 w2", "utf-16")
    with pytest.raises(OnnxOptError, match="save it as UTF-8"):
        feeds(path, model)
    path.write_text("w1 w2")
    with pytest.raises(OnnxOptError, match="no single input of token ids"):
        feeds(path, taking("float[N,3,8,8]"))
    with pytest.raises(OnnxOptError, match="is not a tokenizer"):
        feeds(TextFile(path, tokenizer=path), model)
    (tmp_path / "tokenizer.json").unlink()
    with pytest.raises(OnnxOptError, match="pass --tokenizer"):
        feeds(path, model)


def test_bare_token_ids_get_masks_positions_and_caches(tmp_path):
    rows, model = np.random.default_rng(0).integers(0, 90, (3, 256)), llama(SMALL).model
    np.save(tmp_path / "rows.npy", rows)
    np.save(tmp_path / "run.npy", rows.ravel().astype(np.uint16))
    named = [{"input_ids": row[None]} for row in rows]
    for source in (rows, rows.tolist(), rows.ravel().tolist(), named, tmp_path / "rows.npy", tmp_path / "run.npy"):
        np.testing.assert_equal(feeds(source, model), [step_feed(SMALL, row[None]) for row in rows])


def test_an_input_that_token_ids_do_not_give_is_named():
    model = build("(int64[N,L] ids, float[N,L,8] memory) => (int64[2] y) { y = Shape(ids) }")
    with pytest.raises(OnnxOptError, match="'memory' cannot be made from token ids"):
        feeds([[1, 2, 3]], model)
    with pytest.raises(OnnxOptError, match="whole numbers"):
        feeds([[1.5, 2]], model)

import numpy as np
import pytest
from onnx import numpy_helper

from onnx_opt import NotVerifiedError, load, verify
from onnx_opt.verification.feeds import generate_feeds
from tests.small_models import parse


def test_a_decoder_gets_ids_positions_lengths_and_a_mask_that_covers_its_cache():
    model = parse("""g (int64[B,S] ids, int64[B,T] attention_mask, int64[B,S] position_ids, float[B,2,P,4] past,
        int32[B] lengths) => (float[B,S,4] y) { flat = Cast<to=6>(ids)  y = Gather(table, flat) }""")
    model.graph.initializer.append(numpy_helper.from_array(np.zeros((500, 4), np.float32), "table"))
    feed = next(generate_feeds(load(model), batch=5))
    batch, length = feed["ids"].shape
    assert feed["attention_mask"].shape == (batch, length + feed["past"].shape[2])
    assert feed["attention_mask"][0].all() and not feed["attention_mask"][-1, -1]
    assert 250 < feed["ids"].max() < 500
    assert feed["position_ids"][1].tolist() == list(range(length))
    assert feed["lengths"].tolist() == [length] * batch


@pytest.mark.parametrize(
    "text",
    [
        "g (float[?,?] a, float[-1,-1] b) => (float[?,?] y) { y = Add(a, b) }",
        "g (float[N,1,H,W] x) => (float[N,1,?,?] y) { y = SpaceToDepth<blocksize=32>(x) }",
        "g (int64[N] a, int64[N] b) => (int64[N] y) <int64[2] t = {0,1}> { c = Gather(t, a)  y = Mul(c, b) }",
        "g (float[N] x) => (float[N] y) { least = ReduceMin(x)  y = Log(least) }",
        "g (seq(float[N]) s, string[N] words) => (float[?] y, string[N] z)"
        "{ y = ConcatFromSequence<axis=0>(s)  z = Identity(words) }",
    ],
    ids=["unnamed equal sizes", "large images", "indices", "positive values", "sequences and strings"],
)
def test_models_that_refuse_the_first_guess(text):
    assert sum(feed.informative for feed in verify(parse(text), parse(text)).feeds) >= 2


def test_when_no_guess_fits_the_user_is_asked():
    model = parse("g (float[N] x) => (float[17] y) <int64[1] s = {17}> { y = Reshape(x, s) }")
    with pytest.raises(NotVerifiedError, match="give inputs or their shapes"):
        verify(model, model)
    assert verify(model, model, input_shapes={"x": [17]})

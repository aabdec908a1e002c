"""Random chains of operators on tensors whose sizes depend on data, against the CPU runtime."""

import os

import numpy as np
import pytest

from onnx_opt import Session
from onnx_opt.rewriter.errors import OnnxOptError
from tests.judge import assert_same
from tests.runtime.cuda.plans import for_any_size, parse

FIRST = int(os.environ.get("ONNX_OPT_FIRST_SEED", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("ONNX_OPT_FUZZED", "24")))
CONSTANTS = (
    "float z = {0}, int64 first = {0}, int64 step = {1}, int64[1] zero = {0}, int64[1] one = {1}, int64[1] three = {3},"
    "int64[1] last = {-1}, int64[1] back = {-2}, int64[1] end = {9223372036854775807}, int64[2] fours = {-1,4},"
    "int64[2] twos = {-1,2}, int64[1] two = {2}, float[1] half = {0.1}, int64[4] edges = {1,0,2,0}"
)
# Each makes a matrix of four columns, `@`, from two such, `A` and `B`. Names that end in `@` are its own.
MASK = "c@ = Gather<axis=1>(A, first) m@ = Greater(c@, z)"
STEPS = (
    f"{MASK} @ = Compress<axis=0>(A, m@)",
    f"{MASK} n@ = NonZero(m@) t@ = Transpose(n@) @ = GatherND(A, t@)",
    f"{MASK} n@ = NonZero(m@) t@ = Transpose(n@) g@ = GatherND(A, t@) e@ = Neg(g@) @ = ScatterND(A, t@, e@)",
    "m@ = Less(A, z) n@ = NonZero(m@) t@ = Transpose(n@) g@ = GatherND(A, t@) u@ = Unsqueeze(g@, one) @ = Mul(u@, row)",
    "@ = Concat<axis=0>(A, B)",
    "@ = Concat<axis=0>(B, A, B)",
    "@ = Slice(A, one, last)",
    "@ = Slice(A, back, end)",
    "@ = Slice(A, one, end, zero, two)",
    "n@ = Shape<end=1>(B) @ = Slice(A, zero, n@)",
    "n@ = Shape<end=1>(B) @ = Slice(A, n@, end)",
    "n@ = Shape<end=1>(A) k@ = Min(n@, three) @, i@ = TopK<axis=0>(A, k@)",
    "n@ = Shape<end=1>(A) k@ = Div(n@, two) @, i@ = TopK<axis=0, largest=0>(A, k@)",
    "s@ = ReduceSum(B, zero) @ = Sub(A, s@)",
    "c@ = Concat<axis=0>(B, row) s@ = ReduceMax(c@, zero) @ = Sub(A, s@)",
    "r@ = Reshape(A, twos) c@ = Concat<axis=1>(r@, r@) @ = Reshape(c@, fours)",
    "@ = Pad(A, edges)",
    "@ = CumSum(A, first)",
    "n@ = Shape<end=1>(B) k@ = Concat<axis=0>(n@, one) t@ = Tile(row, k@) @ = Concat<axis=0>(t@, A)",
    "n@ = Shape<end=1>(A) k@ = Squeeze(n@) r@ = Range(k@, first, minus) i@ = Sub(r@, step) @ = Gather(A, i@)",
    "b@ = Unsqueeze(A, zero) t@ = Transpose<perm=[0,2,1]>(b@) r@ = NonMaxSuppression(b@, t@, three, half)"
    " f@ = Flatten<axis=2>(r@) c@ = Cast<to=1>(f@) @ = Add(c@, row)",
    "n@ = Shape<end=1>(A) c@ = Greater(n@, three) @ = If<then_branch = p@ () => (float[?,4] t@)"
    " { g@ = Gather(A, three) t@ = Add(B, g@) }, else_branch = q@ () => (float[?,4] e@) { e@ = Neg(A) }>(c@)",
    "@ = Add(A, B)",
)


def random_model(rng, rows):
    names = ["x"]
    nodes = []
    for number in range(6):
        template = STEPS[rng.integers(len(STEPS) if number else 2)]
        operands = {"A": names[-1], "B": str(rng.choice(names))}
        words = template.replace("(", "( ").replace(",", " ,").replace(")", " )").split(" ")
        nodes.append(" ".join(operands.get(word, word) for word in words).replace("@", f"v{number}"))
        names.append(f"v{number}")
    constants = f"{CONSTANTS}, int64 minus = {{-1}}, float[1,4] row = {{1,-2,3,-4}}"
    return parse(f"g (float[{rows},4] x) => ({names[3]}, {names[-1]}) <{constants}> {{ {' '.join(nodes)} }}", 18)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_gives_what_the_cpu_does(seed, gpu):
    """The values are small integers, so sums are exact and every comparison falls alike."""
    rng = np.random.default_rng(seed)
    is_fixed = seed % 3 > 0
    model = random_model(rng, 7 if is_fixed else "N")
    session = for_any_size(Session(model, device=gpu))
    judge = Session(model)
    for least, most in (-9, 10), (-9, 0), (1, 10), (-9, 3):
        feed = {"x": rng.integers(least, most, (7 if is_fixed else rng.integers(1, 9), 4)).astype(np.float32)}
        try:
            expected = judge.run(None, feed)
        except OnnxOptError:  # sizes that do not broadcast
            with pytest.raises(OnnxOptError):
                session.run(None, feed)
        else:
            assert_same(session.run(None, feed), expected, 0)

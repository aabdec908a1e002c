import numpy as np
import pytest

from onnx_opt import OnnxOptError, Session, register_operator
from tests.rewriter.ops.differential import parse


def test_a_registered_operator_gets_its_inputs_and_attributes():
    @register_operator("DivMod", domain="my")
    def div_mod(xp, x, *, by=2):
        return xp.divmod(x, by)

    session = Session(parse("g (int64[2] x) => (int64[2] q, int64[2] y) { q, r = my.DivMod<by=4>(x) y = Neg(r) }"))
    assert [y.tolist() for y in session.run(None, {"x": np.array([7, 9])})] == [[1, 2], [-3, -1]]
    with pytest.raises(OnnxOptError, match="DivMod with attribute base"):
        Session(parse("g (int64[2] x) => (int64[2] q) { q = my.DivMod<base=4>(x) }"))
    with pytest.raises(OnnxOptError, match="gives 2 outputs"):
        Session(parse("g (int64[1] x) => (int64[1] z) { q, r, z = my.DivMod(x) }")).run(None, {"x": [1]})


def test_a_built_in_operator_cannot_be_replaced():
    with pytest.raises(OnnxOptError, match="built in"):
        register_operator("Relu", domain="ai.onnx")

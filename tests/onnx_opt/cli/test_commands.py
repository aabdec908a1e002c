import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.small_models import operators, parse, save_external, stored_fill, weighted

WRONG_RULE = """
from onnx_opt.rewriter import Op, rule

@rule(Op("Relu", "x"))
def relu_is_abs(rw, x):
    return rw.op("Abs", x)
"""
SCRIPTS = """
def leaky(graph):
    graph.nodes[-1].op = "LeakyRelu"

def negated(graph):
    graph.nodes[-1].op = "Neg"

if __name__ == "__main__":
    raise SystemExit("not run as a script")
"""


def test_optimize_shows_before_and_after(cli):
    result = cli("optimize model.onnx --verify -o", "petit modèle.onnx")
    assert operators("petit modèle.onnx") == ["Add", "Relu"]
    assert ["Nodes", "3", "2"] in [line.split() for line in result.out.splitlines()]
    assert "Verified with onnxruntime on 7 feed(s)" in result.out
    assert not result.err


def test_optimize_as_json(cli):
    facts = cli("optimize model.onnx -o out.onnx --verify --inputs feed.npz --opset 23 --json").json
    assert (facts["version"], facts["before"]["nodes"], facts["after"]["nodes"]) == (1, 3, 2)
    assert facts["after"]["opset"] == 23
    assert sum(row["nodes_removed"] for row in facts["passes"]) == 1
    assert facts["verification"]["feeds"][0]["shapes"] == {"x": [2, 2]}


@pytest.mark.parametrize("flag", ["--input-shape x:5,2", "--input-shape x:[5,2]", "--input-shape x:5x2", "--dim N=5"])
def test_ways_to_fix_a_size(cli, flag):
    cli(f"optimize model.onnx -o out.onnx {flag}")
    assert cli("inspect out.onnx --json").json["outputs"][0]["shape"] == [5, 2]


@pytest.mark.parametrize(("flag", "dtype"), [("", "float32"), ("--convert-io-types", "float16")])
def test_precision_is_verified_at_its_own_tolerance(cli, flag, dtype):
    onnx.save(weighted(0.1), "big.onnx")
    facts = cli(f"optimize big.onnx -o out.onnx --precision fp16 --verify --json {flag}").json
    assert (facts["after"]["weight_bytes"], facts["verification"]["tolerance"]) == (2048, 1e-2)
    assert cli("inspect out.onnx --json").json["outputs"][0]["type"] == dtype


def test_cut_keep_and_explain(cli):
    result = cli("optimize model.onnx -o out.onnx --cut-inputs sum --keep copy --explain")
    assert operators("out.onnx") == ["Identity", "Relu"]
    assert "Identity 'copy'" in result.out


def test_external_data_flags_and_output_over_the_input(cli):
    save_external(weighted(4), "big.onnx")
    for flag in ("", "", "--no-external-data"):
        cli(f"optimize big.onnx -o big.onnx {flag}")
        assert stored_fill("big.onnx") == 4
        assert (Path("big.onnx").stat().st_size > 4096) == bool(flag)
    cli("optimize big.onnx -o other.onnx --external-data")
    assert Path("other.onnx.data").stat().st_size == 4096


def test_overridable_initializers_get_a_warning(cli):
    onnx.save(parse("g (float[2] x, float[2] w = {1,2}) => (float[2] y) { y = Add(x, w) }"), "old.onnx")
    assert cli("optimize old.onnx -o out.onnx").err.startswith("warning: 1 initializer(s)")
    assert not cli("optimize old.onnx -o out.onnx --freeze-initializers").err


def test_a_wrong_rule_is_named_and_nothing_is_written(cli):
    Path("passes.py").write_text(WRONG_RULE)
    Path("out.onnx").write_text("earlier")
    result = cli("optimize model.onnx -o out.onnx --passes default,passes.py --verify --inputs feed.npz", code=3)
    assert "pass 'relu-is-abs' went wrong, first at the tensor 'y'" in result.err
    assert Path("out.onnx").read_text() == "earlier"


def test_a_model_that_cannot_run_is_optimized_but_not_verified(cli):
    onnx.save(parse("g (float[2] x) => (float[2] y) { t = Identity(x)  y = c.Plugin(t) }"), "plugin.onnx")
    assert "not verified" in cli("optimize plugin.onnx -o out.onnx --verify", code=4).err
    assert cli("verify plugin.onnx plugin.onnx --json", code=4).json["status"] == "not verified"
    cli("optimize plugin.onnx -o out.onnx")
    assert operators("out.onnx") == ["Plugin"]


def test_functions_from_a_file(cli):
    Path("edits.py").write_text(SCRIPTS)
    cli("optimize model.onnx -o out.onnx --passes edits.py:leaky")
    assert operators("out.onnx") == ["Add", "Identity", "LeakyRelu"]
    assert "name one, as in edits.py:leaky" in cli("optimize model.onnx -o out.onnx --passes edits.py", code=1).err
    assert "it has leaky, negated" in cli("optimize model.onnx -o out.onnx --passes edits.py:leak", code=1).err
    Path("broken.py").write_text("\nimport absent_module")
    assert "'broken.py', line 2" in cli("optimize model.onnx -o out.onnx --passes broken.py", code=1).err


def test_a_pass_from_an_entry_point(cli, tmp_path, monkeypatch):
    Path("acme_passes.py").write_text(WRONG_RULE)
    Path("acme-1.0.dist-info").mkdir()
    Path("acme-1.0.dist-info/METADATA").write_text("Name: acme\nVersion: 1.0\n")
    Path("acme-1.0.dist-info/entry_points.txt").write_text("[onnx_opt.passes]\nacme-abs = acme_passes:relu_is_abs\n")
    monkeypatch.syspath_prepend(tmp_path)
    cli("optimize model.onnx -o out.onnx --passes acme-abs")
    assert operators("out.onnx")[-1] == "Abs"
    assert "acme-abs" in cli("passes").out


def test_passes_lists_the_targets(cli):
    targets = {row["name"]: row["targets"] for row in cli("passes --json").json["passes"]}
    assert (targets["fold-range"], targets["precompute-resize"]) == (["portable", "cuda"], ["cuda"])


def test_verify(cli):
    onnx.save(parse("g (float[N,2] x) => (float[N,2] y) { y = Relu(x) }"), "other.onnx")
    assert "Verified with builtin" in cli("verify model.onnx model.onnx --engine builtin").out
    assert cli("verify model.onnx model.onnx --inputs feed.npz --json").json["status"] == "verified"
    assert "output 'y'" in cli("verify model.onnx other.onnx", code=3).err


def test_run(cli, device):
    np.save("wide.npy", np.float64([[1, -5], [2, 3]]))
    for feed in ("feed.npz", "wide.npy"):
        (output,) = cli(f"run model.onnx --inputs {feed} -o out.npz --device {device} --json").json["outputs"]
        assert (output["name"], output["shape"], output["max"]) == ("y", [2, 2], 5)
        assert np.load("out.npz")["y"].tolist() == [[2, 0], [3, 5]]
    result = cli("run model.onnx --dim N=7")
    assert "generated inputs: x[7, 2]" in result.err
    assert "[7, 2]" in result.out


def test_bench(cli, device):
    facts = cli(f"bench model.onnx --runs 3 --device {device} --json").json
    assert facts["runs"] == 3
    assert 0 < facts["latency_ms"]["min"] <= facts["latency_ms"]["median"] <= facts["latency_ms"]["p90"]
    assert "Roofline" in cli(f"bench model.onnx --inputs feed.npz --runs 1 --device {device} --profile").out
    events = json.loads(Path("model.trace.json").read_text())["traceEvents"]
    assert "relu" in [node for event in events for node in event["args"]["nodes"]]
    assert all(event["ph"] == "X" and event["dur"] >= 0 for event in events)


def test_inspect_and_its_difference(cli):
    assert "float32[N, 2]" in cli("inspect model.onnx").out
    assert "are the same" in cli("inspect model.onnx model.onnx").out
    cli("optimize model.onnx -o out.onnx --dim N=1")
    differences = cli("inspect model.onnx out.onnx --json").json["differences"]
    assert differences["operator"] == {"Identity": [1, 0]}
    assert differences["input"] == {"x": ["float32[N, 2]", "float32[1, 2]"]}
    assert "Relu" not in cli("inspect model.onnx out.onnx").out


@pytest.mark.parametrize("command", ["inspect", "run", "bench --runs 1 --profile", "verify odd.onnx"])
def test_names_stay_text_in_the_terminal(cli, command):
    model = parse()
    model.graph.input[0].name = model.graph.node[0].input[0] = model.graph.node[0].name = "[red]\x1b[2J\n"
    onnx.save(model, "odd.onnx")
    result = cli(f"{command} odd.onnx")
    assert "[red]\\x1b[2J\\n" in result.out + result.err
    assert "\x1b" not in result.out + result.err


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("optimize feed.npz -o out.onnx", "is not an ONNX model"),
        ("optimize absent.onnx -o out.onnx", "No such file"),
        ("optimize model.onnx -o absent/out.onnx", "folder does not exist"),
        ("optimize model.onnx -o out.onnx --report model.onnx", "would destroy"),
        ("optimize model.onnx -o out.onnx --passes fold-rang", "did you mean 'fold-range'"),
        ("optimize model.onnx -o out.onnx --opset 2", "cannot convert to opset 2"),
        ("optimize model.onnx -o out.onnx --precision int3", "int3"),
        ("run model.onnx --inputs typo.npz", "'typo.npz': the model has no input 'xx'; did you mean 'x'?"),
        ("run model.onnx --inputs feed.npz -o feed.npz", "would destroy"),
        ("run model.onnx --inputs model.onnx", "cannot read the feed"),
        ("run model.onnx --device gpu", "choose cpu, cuda"),
        ("bench model.onnx --inputs feed.npz --dim N=1", "for generated inputs"),
        ("verify model.onnx model.onnx --engine tvm", "choose onnxruntime or builtin"),
    ],
)
def test_failures_are_one_line_and_change_nothing(cli, command, message):
    np.savez("typo.npz", xx=np.ones((1, 2)))
    Path("out.onnx").write_text("earlier")
    files = {path: path.read_bytes() for path in Path().iterdir()}
    result = cli(command, code=1)
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert message in result.err
    assert not result.out
    assert {path: path.read_bytes() for path in Path().iterdir()} == files


@pytest.mark.parametrize(
    "command",
    ["optimize model.onnx", "optimise", "run model.onnx --dim 3", "run model.onnx --input-shape 1,2"],
)
def test_wrong_usage(cli, command):
    assert "Usage:" in cli(command, code=2).err

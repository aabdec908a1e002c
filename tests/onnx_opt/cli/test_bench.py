from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def feeds(cli):
    Path("feeds").mkdir()
    for rows in (3, 1, 7):
        np.savez(f"feeds/{rows}.npz", x=np.ones((rows, 2), np.float32))


def test_a_folder_of_feeds_is_replayed(cli, feeds, device):
    facts = cli(f"bench model.onnx --inputs feeds --device {device} --warm-up N=1:8 --json").json
    latency = facts["latency_ms"]
    assert facts["runs"] == 3
    assert 0 < latency["min"] <= min(latency["mean"], latency["median"])
    assert latency["median"] <= latency["p99"]
    assert cli(f"bench model.onnx --inputs feeds --device {device} --runs 7 --json").json["runs"] == 7


def test_a_feed_that_does_not_fit_is_named(cli, feeds):
    np.savez("feeds/9.npz", x=np.ones((2, 3), np.float32))
    assert "9.npz" in cli("bench model.onnx --inputs feeds", code=1).err


def test_the_program_is_printed(cli, gpu):
    printed = cli(f"bench model.onnx --device {gpu} --runs 1 --program").out
    assert "(N)" in printed
    assert "'relu'" in printed
    assert "steps" in cli(f"bench model.onnx --device {gpu} --runs 1 --program --json").json["programs"]


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("--program", 2, "--device cuda"),
        ("--warm-up N", 2, "NAME=LOW:HIGH"),
        ("--warm-up N=-1:4", 2, "NAME=LOW:HIGH"),
        ("--warm-up M=1:4", 1, "no dimension 'M'"),
        ("--warm-up N=4:1", 1, "the least and the greatest"),
    ],
)
def test_bad_flags_are_named(cli, flags, code, message):
    assert message in cli(f"bench model.onnx {flags}", code=code).err

"""Tensor, sequence, expert, data and pipeline parallelism, on the CPU whatever the machine has."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.uninterpreted

HERE = Path(__file__).parent


@pytest.mark.skipif(importlib.util.find_spec("megatron") is None, reason="needs megatron-core")
def test_two_ranks_step_as_one_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(HERE.parent), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    command = [sys.executable, "-m", "steadfuse", "run", HERE / "mcore_ranks.py", tmp_path]
    log = tmp_path / "log"
    with log.open("a") as out:
        ranks = [subprocess.Popen([*command, rank], stdout=out, stderr=out) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0], log.read_text()
    finally:
        for rank in ranks:
            rank.kill()

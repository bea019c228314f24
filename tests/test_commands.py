import json
import re

import pytest
import torch
from rich.console import Console
from support import DEVICE

from steadfuse import doctor
from steadfuse.bench import measure
from steadfuse.bench import run as bench
from steadfuse.bench.case import OURS, Case, Work, peer, relative_error
from steadfuse.cli import main
from steadfuse.demo import text, training
from steadfuse.demo.model import Size
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.runtime.selection import describe_path

pytestmark = pytest.mark.uninterpreted


def test_doctor(capsys):
    assert main(["doctor"]) == 0
    words = " ".join(capsys.readouterr().out.split())
    for fact in (torch.__version__, describe_path(DEVICE), "Executor", "Self-test passed"):
        assert fact in words


@pytest.mark.parametrize("broken", [lambda x, *_, **__: x * torch.nan, lambda *_, **__: 1 / 0])
def test_doctor_reports_a_broken_op(broken, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "softmax", broken)
    assert main(["doctor"]) == 1
    assert "FAILED" in capsys.readouterr().out


def test_the_fused_model_learns_as_its_twin_does():
    size = Size(layers=2, width=32, heads=2, context=40, window=8, batch=8)
    fused, *others = training.train(text.load(None), 60, size, DEVICE, Console(quiet=True))
    assert fused.losses[-1] < 0.7 * fused.losses[0]
    for other in others:
        assert fused.losses == pytest.approx(other.losses, rel=0.01)


def test_the_model_learns_under_each_recipe():
    size = Size(layers=2, width=32, heads=2, context=40, window=8, batch=8)
    runs = training.train(text.load(None), 60, size, DEVICE, Console(quiet=True), list(NAMED))
    plain, *others = (sum(run.losses[-10:]) for run in runs)
    assert plain not in others
    assert others == pytest.approx([plain] * len(NAMED), rel=0.02)


def test_demo_with_a_recipe(capsys):
    assert main(["demo", "--recipe", "mxfp8", "--steps", "2"]) == 0
    assert re.search(r"change\W+[+-]0\.\d\d%", capsys.readouterr().out)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_demo_on_a_short_file(encoding, tmp_path, capsys):
    path = tmp_path / "café [1].txt"
    path.write_text("Déjà vu, all over again.\r\n" * 3, encoding=encoding)
    assert main(["demo", str(path), "--steps", "2"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"tokens/s\W+[\d,]+\W+[\d,]+", out)
    assert describe_path(DEVICE) in " ".join(out.split())


@pytest.mark.parametrize(
    ("size", "message"), [(None, "No such file"), (0, "has 0 bytes"), (2**29, "limit of 256 MiB")]
)
def test_demo_refuses(size, message, tmp_path, capsys):
    path = tmp_path / "text"
    if size is not None:
        with path.open("wb") as file:
            file.truncate(size)
    assert main(["demo", str(path)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("family", bench.FAMILIES)
def test_every_benchmark_case_is_right(family):
    cpu = torch.device("cpu")  # Its cases are small.
    for case in bench.FAMILIES[family](cpu):
        work = case.prepare()
        for name in {OURS, "torch"} & set(work.contenders):
            assert work.error(work.contenders[name]()()) < 0.01, (case.name, name)


def run_bench(monkeypatch, folder, contenders):
    x = torch.ones(4)
    work = Work(contenders, lambda result: relative_error(result, x))
    monkeypatch.setitem(bench.FAMILIES, "toy", lambda _: [Case("ones", lambda: work, bytes=16)])
    return main(["bench", "toy", "--out", str(folder)])


def recorded_entries(folder):
    (record,) = folder.glob("toy-*.json")
    return json.loads(record.read_text())["cases"][0]["entries"]


def test_bench_times_only_what_is_installed_and_right(monkeypatch, tmp_path):
    contenders = {
        OURS: lambda: lambda: torch.ones(4),
        "wrong": lambda: lambda: torch.full((4,), torch.nan),
        "refuses": lambda: lambda: 1 / 0,
        "absent": lambda: peer("no_such_peer"),
    }
    assert run_bench(monkeypatch, tmp_path, contenders) == 0
    entries = recorded_entries(tmp_path)
    assert {name: e["microseconds"] is not None for name, e in entries.items()} == {
        OURS: True,
        "wrong": False,
        "refuses": False,
    }
    assert "ZeroDivisionError" in entries["refuses"]["failure"]
    assert next(tmp_path.glob("toy-*.png")).read_bytes().startswith(b"\x89PNG")


def test_bench_fails_when_we_are_wrong(monkeypatch, tmp_path, capsys):
    assert run_bench(monkeypatch, tmp_path, {OURS: lambda: lambda: torch.zeros(4)}) == 1
    assert "wrong result" in recorded_entries(tmp_path)[OURS]["failure"]
    assert "wrong result" in capsys.readouterr().out


def test_bench_names_a_contender_that_breaks_the_gpu(monkeypatch, tmp_path, capsys):
    def illegal(*_):
        raise RuntimeError("misaligned address")

    def faulting():
        monkeypatch.setattr(measure, "synchronize", illegal)
        illegal()

    assert run_bench(monkeypatch, tmp_path, {"careless": lambda: faulting}) == 2
    assert "careless on ones left the GPU unusable" in capsys.readouterr().err

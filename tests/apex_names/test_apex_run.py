"""`steadfuse run` and `install`, in processes of their own."""

import importlib.util
import os
import subprocess
import sys
import types

import pytest
from test_docs import run_example

from steadfuse.cli import main
from steadfuse.integrations.apex import install, search_path
from steadfuse.optim import FusedAdam

pytestmark = pytest.mark.uninterpreted

# Finding a module takes no import of PyTorch, which would be most of each test's time.
WHERE = "import importlib.util as u; print(u.find_spec('amp_C').origin, flush=True)"
OURS = str(search_path.FOLDER / "amp_C.py")
SCRIPT = """\
import sys
print(__name__, __file__, sys.argv, sys.path[0], sys.flags.optimize, sys.stdout.write_through)
print(input())
1 / 0
"""
FAMILY = f"""\
import multiprocessing, subprocess, sys
def where():
    {WHERE}
if __name__ == "__main__":
    where()
    child = multiprocessing.get_context("spawn").Process(target=where)
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", {WHERE!r}])
    sys.exit(7)
"""


def python(*arguments):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, input="typed\n", timeout=300)
    return done.returncode, done.stdout, done.stderr


@pytest.fixture
def process(monkeypatch):
    """This one, with what `install` changes put back afterwards."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PYTHONPATH", os.environ.get("PYTHONPATH", ""))
    for name in ("megatron.core", *search_path.names()):
        monkeypatch.delitem(sys.modules, name, raising=False)
    return monkeypatch


def test_a_script_runs_as_under_python(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    call = [script, "--help", "--", "-m", "a b", "--version"]
    expected = python("-u", "-O", *call)
    assert expected[0] == 1
    assert "ZeroDivisionError" in expected[2]
    assert python("-u", "-O", "-m", "steadfuse", "run", *call) == expected


def test_a_module_and_its_children_get_the_names_before_a_real_apex(tmp_path, monkeypatch):
    (tmp_path / "family.py").write_text(FAMILY)
    (tmp_path / "amp_C.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    assert python("-m", "steadfuse", "run", "-m", "family") == (7, f"{OURS}\n" * 3, "")


def test_under_torchrun(tmp_path):
    (script := tmp_path / "script.py").write_text(f"import os; os.environ['RANK']; {WHERE}")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    code, out, errors = python(*torchrun, "-m", "steadfuse", "run", script)
    assert (code, out) == (0, f"{OURS}\n"), errors


@pytest.mark.parametrize(("arguments", "code"), [([], 2), (["--help"], 0)])
def test_usage(arguments, code, capsys):
    with pytest.raises(SystemExit, match=str(code)):
        main(["run", *arguments])
    assert "steadfuse run (SCRIPT | -m MODULE)" in "".join(capsys.readouterr())


def test_install_is_opt_in_and_reaches_children(process):
    assert getattr(importlib.util.find_spec("amp_C"), "origin", None) != OURS
    install()
    once = list(sys.path), os.environ["PYTHONPATH"]
    install()
    assert (sys.path, os.environ["PYTHONPATH"]) == once
    assert importlib.util.find_spec("amp_C").origin == OURS
    assert python("-c", WHERE)[1] == f"{OURS}\n"


@pytest.mark.parametrize("name", ["apex", "amp_C", "megatron.core"])
def test_install_refuses_when_it_is_too_late(process, name):
    process.setitem(sys.modules, name, types.ModuleType(name))
    with pytest.raises(RuntimeError, match=f"{name} .* call install"):
        install()
    assert str(search_path.FOLDER) not in sys.path


def test_the_manuals_example(process, load, tmp_path):
    assert issubclass(run_example("docs/migrating.md", tmp_path)["FusedAdam"], FusedAdam)

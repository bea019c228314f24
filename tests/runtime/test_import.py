"""What `import steadfuse` needs, and what it leaves alone."""

import pytest
import torch
from support import run_python

from steadfuse.runtime.selection import SELECTION

pytestmark = pytest.mark.uninterpreted

USE = "assert sf.softmax(torch.zeros(4)).tolist() == [0.25] * 4\n"


def test_the_launcher_loads_from_pytorch_2_10():
    expected = torch.__version__ >= (2, 10) and not torch.version.hip
    assert (SELECTION.native is not None) == expected, SELECTION.reason


def test_every_op_has_a_gpu_kernel():
    for name in ("_softmax", "_softmax_backward", "_sink_softmax", "_sink_softmax_backward"):
        assert torch._C._dispatch_has_kernel_for_dispatch_key(f"steadfuse::{name}", "CUDA")


def test_import_is_silent_and_touches_neither_gpu_nor_triton():
    done = run_python(
        "import sys, torch\n"
        "before = set(sys.modules)\n"
        f"import steadfuse as sf\n{USE}"
        "assert not torch.cuda.is_initialized()\n"
        "assert not {'triton', 'torch._dynamo', 'jax', 'rich'} & (set(sys.modules) - before)"
    )
    assert done.stdout + done.stderr == ""


def test_without_triton():
    done = run_python(
        "import sys; sys.modules['triton'] = None\n"
        f"import torch, steadfuse as sf\n{USE}"
        "if torch.cuda.is_available():\n"
        "    try: sf.softmax(torch.zeros(4, device='cuda'))\n"
        "    except ModuleNotFoundError as error: print(error)"
    )
    assert ("steadfuse needs Triton" in done.stdout) == torch.cuda.is_available()


def test_without_the_launcher():
    done = run_python(
        "import ctypes, torch\n"
        "def refuse(path): raise OSError('no such file')\n"
        "ctypes.PyDLL = refuse\n"
        "from steadfuse.cli import main\n"
        "raise SystemExit(main(['doctor']))"
    )
    assert "Python: " in done.stdout
    assert "passed" in done.stdout

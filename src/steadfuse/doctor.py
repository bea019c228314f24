"""`steadfuse doctor`: what is installed, what will run, and whether it works."""

import torch
from rich.console import Console
from rich.table import Table

from steadfuse.ops.softmax import reference
from steadfuse.ops.softmax.ops import softmax
from steadfuse.ops.softmax.triangle import BOTTOM_RIGHT
from steadfuse.runtime import environment
from steadfuse.runtime.selection import SELECTION, describe_path

_TOLERANCE = 1e-5


def report(device: torch.device, console: Console) -> bool:
    """Prints the report. Returns whether the self-test passed."""
    passed, outcome = _self_test(device)
    rows = {
        **environment.versions(),
        "GPU": _gpus(),
        "Executor": f"{'native' if SELECTION.native else 'Python'}: {SELECTION.reason}",
        f"Ops on {device}": describe_path(device),
        "Self-test": outcome,
    }
    table = Table("", "", box=None, show_header=False, pad_edge=False)
    table.columns[1].overflow = "fold"
    for row in rows.items():
        table.add_row(*row)
    console.print(table)
    return passed


def _gpus() -> str:
    if torch.cuda.is_available():
        devices = (torch.device("cuda", i) for i in range(torch.cuda.device_count()))
        return "\n".join(map(environment.device_name, devices))
    if torch.version.cuda or torch.version.hip:
        return "none that PyTorch can use"
    return "none: this PyTorch is built for CPUs alone"


def _self_test(device: torch.device) -> tuple[bool, str]:
    x, dy = torch.randn(2, 4, 33, 200, generator=torch.Generator().manual_seed(0))
    want = reference.forward(x.double(), 0.5, BOTTOM_RIGHT, None)
    want_dx = reference.backward(dy.double(), want, 0.5, BOTTOM_RIGHT)
    try:
        x = x.to(device).requires_grad_()
        y = softmax(x, 0.5, causal=True)
        (dx,) = torch.autograd.grad(y, x, dy.to(device))
        error = torch.stack([y.detach().cpu() - want, dx.cpu() - want_dx]).abs().max().item()
    except Exception as failure:  # Whatever it is, the rest of the report helps to explain it.
        return False, f"FAILED: {type(failure).__name__}: {failure}"
    passed = error < _TOLERANCE
    verdict = "passed" if passed else "FAILED"
    return passed, f"{verdict}: causal softmax and its gradient are within {error:.0e} of fp64"

"""The registry of benchmark families, and one run over it."""

import datetime
import importlib.util
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import track

from steadfuse.bench import (
    attention,
    experts,
    host,
    layers,
    linear,
    multi_tensor,
    optimizers,
    quant,
    report,
    softmax,
    step,
)
from steadfuse.bench.case import OURS, Case
from steadfuse.bench.measure import measure, measure_limits
from steadfuse.runtime import environment
from steadfuse.runtime.selection import describe_path

FAMILIES: dict[str, Callable[[torch.device], Iterable[Case]]] = {
    "softmax": softmax.cases,
    "multi_tensor": multi_tensor.cases,
    "optimizers": optimizers.cases,
    "attention": attention.cases,
    "quant": quant.cases,
    "linear": linear.cases,
    "experts": experts.cases,
    "layers": layers.cases,
    "step": step.cases,
    "host": host.cases,
}
PEERS = (
    "apex",
    "Liger",
    "torch",
    "compile",
    "compile whole",
    "custom_op",
    "cuDNN",
    "flash",
    "Flex",
    "torchao",
    "transformers",
)


def run(
    families: Sequence[str],
    only: str,
    skip: Collection[str],
    out: Path,
    device: torch.device,
    console: Console,
) -> bool:
    """Runs the cases whose name has `only`. Returns whether steadfuse got them all right."""
    chosen = {name: [c for c in FAMILIES[name](device) if only in c.name] for name in families}
    chosen = {name: cases for name, cases in chosen.items() if cases}
    if not chosen:
        raise ValueError(f"no case of {' or '.join(families)} has {only!r} in its name")
    out.mkdir(parents=True, exist_ok=True)
    if not console.is_terminal:
        console.width = 160

    limits = measure_limits(device)
    started = datetime.datetime.now()
    facts = {"device": environment.device_name(device), **environment.versions()}
    console.print(", ".join(f"{name} {value}" for name, value in facts.items()))
    console.print(
        f"Limits: copy {limits.bytes_per_second / 1e9:,.0f} GB/s, "
        f"matrix product {limits.flops_per_second / 1e12:,.1f} TFLOP/s"
    )
    right = True
    for family, cases in chosen.items():
        progress = track(cases, family, console=console, transient=True, auto_refresh=False)
        results = [measure(case, skip, device) for case in progress]
        console.print(report.table(family, results, limits))
        for result in results:
            for name, entry in result.entries.items():
                if entry.failure and name.startswith(OURS):
                    console.print(f"{name} failed on {result.name}: {entry.failure}")
                    right = False

        path = out / f"{family}-{started:%Y%m%d-%H%M%S}.json"
        record = {**facts, "date": f"{started:%Y-%m-%d}", "path": describe_path(device)}
        report.write_json(path, record, results, limits)
        console.print(f"Wrote {path}, which also says why a peer fails.")
        if importlib.util.find_spec("matplotlib"):
            path = path.with_suffix(".png")
            report.write_plot(path, f"{family} on {facts['device']}", results, limits)
            console.print(f"Wrote {path}.")
        else:
            console.print("Install matplotlib to get a plot too.")
    console.print(f"steadfuse ran {describe_path(device)}.")
    return right

"""A family's results as a table, as JSON and as a plot."""

import dataclasses
import json
from pathlib import Path

from rich import box
from rich.table import Column, Table

from steadfuse.bench.case import OURS
from steadfuse.bench.measure import Entry, Limits, Result


def _contenders(results: list[Result]) -> list[str]:
    return list(dict.fromkeys(name for result in results for name in result.entries))


def _time(entry: Entry | None) -> str:
    if entry is None:
        return ""
    if entry.microseconds is None:
        return "fails"
    return f"{entry.microseconds:,.{1 if entry.microseconds < 100 else 0}f}"


def _summary(result: Result, limits: Limits) -> dict[str, str]:
    ours, peers = result.entries[OURS], result.peers()
    if ours.microseconds is None:
        return {}
    cells = {}
    if peers:
        cells["x best peer"] = f"{min(peers.values()) / ours.microseconds:.2f}"
    if result.flops:
        cells["TFLOP/s"] = f"{result.flops / ours.microseconds / 1e6:,.0f}"
    elif result.bytes:
        cells["GB/s"] = f"{result.bytes / ours.microseconds / 1e3:,.0f}"
    if share := result.share_of_limit(OURS, limits):
        cells["of limit"] = f"{share:.0%}"
    if ours.peak_bytes is not None:
        cells["peak MiB"] = f"{ours.peak_bytes / 2**20:,.0f}"
    held = [result.entries[name].held_bytes or 0 for name in peers]
    if ours.held_bytes and held and all(held):
        cells["held, of least peer"] = f"{ours.held_bytes / min(held):.0%}"
    return cells


def table(family: str, results: list[Result], limits: Limits) -> Table:
    contenders = _contenders(results)
    summaries = [_summary(result, limits) for result in results]
    figures = list(dict.fromkeys(name for summary in summaries for name in summary))
    columns = [Column(name, justify="right", no_wrap=True) for name in contenders + figures]
    grid = Table(
        Column("case", overflow="fold"),
        *columns,
        title=f"{family}: microseconds per call, then steadfuse's figures",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
        pad_edge=False,
    )
    for result, summary in zip(results, summaries, strict=True):
        times = [_time(result.entries.get(name)) for name in contenders]
        grid.add_row(result.name, *times, *(summary.get(name, "") for name in figures))
    return grid


def write_json(path: Path, facts: dict[str, str], results: list[Result], limits: Limits) -> None:
    cases = [dataclasses.asdict(result) for result in results]
    for result, case in zip(results, cases, strict=True):
        for name, entry in case["entries"].items():
            entry["share_of_limit"] = result.share_of_limit(name, limits)
    path.write_text(json.dumps({**facts, "limits": limits._asdict(), "cases": cases}, indent=1))


def write_plot(path: Path, title: str, results: list[Result], limits: Limits) -> None:
    """One line for each case: the share of the limit, or the time if no case has a floor."""
    from matplotlib.figure import Figure

    bounded = any(result.bytes or result.flops for result in results)
    figure = Figure(figsize=(10, 1.8 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    for name in _contenders(results):
        values = {
            line: result.share_of_limit(name, limits) if bounded else entry.microseconds
            for line, result in enumerate(results)
            if (entry := result.entries.get(name))
        }
        lines = [line for line, value in values.items() if value]
        marker = "D" if name == OURS else "o"
        axes.plot([values[line] or 0 for line in lines], lines, marker, label=name, alpha=0.8)
    axes.set_yticks(range(len(results)), [result.name for result in results], fontsize=8)
    axes.set(title=title, ylim=(len(results), -1), xlim=(0, None))
    axes.set_xlabel("share of the hardware's limit" if bounded else "microseconds per call")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5)
    figure.savefig(path, dpi=110)

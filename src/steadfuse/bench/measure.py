"""Checks and times a case's contenders, and measures the hardware's limits in the same way."""

import dataclasses
import random
import statistics
import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from steadfuse.bench.case import OURS, Case, NotInstalledError, Staged
from steadfuse.runtime.environment import synchronize

_TOLERANCE = 2e-2
_ROUNDS = 9
_TURN = 5  # Calls of a latency case in a row
_TURN_SECONDS = 0.01
_LONG_SECONDS = 0.2  # Such a call is its own average, and gets fewer turns.


class Limits(NamedTuple):
    bytes_per_second: float  # Read plus written, in a large copy
    flops_per_second: float  # In a large matrix product


@dataclasses.dataclass
class Entry:
    """One contender on one case: its figures, or why it has none."""

    microseconds: float | None = None
    peak_bytes: int | None = None  # Beyond the inputs
    held_bytes: int | None = None  # By the result, in a case that saves
    error: float | None = None
    failure: str | None = None


@dataclasses.dataclass
class Result:
    name: str
    bytes: int
    flops: int
    entries: dict[str, Entry]

    def share_of_limit(self, contender: str, limits: Limits) -> float | None:
        """The floor that bytes or FLOPs set, over the time taken."""
        floor = max(self.bytes / limits.bytes_per_second, self.flops / limits.flops_per_second)
        microseconds = self.entries[contender].microseconds
        return 1e6 * floor / microseconds if floor and microseconds else None

    def peers(self) -> dict[str, float]:
        """The time of each peer whose result was right."""
        times = {name: entry.microseconds for name, entry in self.entries.items()}
        return {name: t for name, t in times.items() if t and not name.startswith(OURS)}


def _alone(call: Callable[[], Any], device: torch.device) -> float:
    """From an idle device until it is idle again."""
    if isinstance(call, Staged):
        call.before()
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start


def _in_a_row(call: Callable[[], Any], count: int, device: torch.device) -> float:
    """The longer of a call's host time and its GPU time. One more call leads in, so that the GPU
    is not timed while it waits for its first launch."""
    if device.type != "cuda":
        return statistics.fmean(_alone(call, device) for _ in range(count))
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()
    start.record()
    for _ in range(count):
        call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / count


def seconds_per_call(
    calls: list[Callable[[], Any]], device: torch.device, latency: bool = False
) -> list[float]:
    """Medians over turns. These are shuffled, since one call's power draw slows the next.

    Backward passes stay on this thread. A training step pays once for waking autograd's own,
    where here each call would, and that can take longer than the call.
    """
    times: list[list[float]] = [[] for _ in calls]
    with torch.autograd.set_multithreading_enabled(False):
        estimates = [min(_alone(call, device) for _ in range(3)) for call in calls]
        shuffler = random.Random(0)
        for _ in range(_ROUNDS if max(estimates, default=0) < _LONG_SECONDS else 3):
            for i in shuffler.sample(range(len(calls)), len(calls)):
                if latency:
                    turn = statistics.median(_alone(calls[i], device) for _ in range(_TURN))
                else:
                    turn = _in_a_row(calls[i], 1 + int(_TURN_SECONDS / estimates[i]), device)
                times[i].append(turn)
    return list(map(statistics.median, times))


def measure_limits(device: torch.device) -> Limits:
    on_gpu = device.type == "cuda"
    dtype, n = (torch.bfloat16, 8192) if on_gpu else (torch.float32, 512)
    source = torch.randn(2**28 if on_gpu else 2**24, dtype=dtype, device=device)
    target = torch.empty_like(source)
    a, b = source[: 2 * n * n].view(2, n, n)
    # Apart, since the product's power draw would slow the copy.
    (copy,) = seconds_per_call([lambda: target.copy_(source)], device)
    (product,) = seconds_per_call([lambda: a @ b], device)
    return Limits(2 * source.nbytes / copy, 2 * n**3 / product)


def measure(case: Case, skip: Collection[str], device: torch.device) -> Result:
    torch.manual_seed(0)
    work = case.prepare()
    entries, calls = {}, {}
    for name, contender in work.contenders.items():
        if name in skip:
            continue
        try:
            call = contender()
            entry = Entry(error=work.error(call()))
        except NotInstalledError:
            continue
        except Exception as error:  # Peers refuse many shapes, each in its own way.
            first_line = str(error).strip().partition("\n")[0]
            entry = Entry(failure=f"{type(error).__name__}: {first_line}")
            _require_working(device, f"{name} on {case.name}")
        if entry.error is not None and entry.error < _TOLERANCE:
            if device.type == "cuda":
                entry.peak_bytes, held = _memory(call, device)
                entry.held_bytes = held if case.saves else None
            calls[name] = call
        elif entry.error is not None:
            entry = Entry(failure=f"wrong result: relative error {entry.error:.2g}")
        entries[name] = entry
    times = seconds_per_call(list(calls.values()), device, case.latency)
    for name, seconds in zip(calls, times, strict=True):
        entries[name].microseconds = 1e6 * seconds
    return Result(case.name, case.bytes, case.flops, entries)


def _require_working(device: torch.device, culprit: str) -> None:
    """After a kernel's fault, every later call in the process would fail too."""
    try:
        synchronize(device)
    except RuntimeError as error:
        raise OSError(f"{culprit} left the GPU unusable: {error}") from error


def _memory(call: Callable[[], Any], device: torch.device) -> tuple[int, int]:
    """The most that a call allocates, and what its result holds."""
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    result = call()
    held = torch.cuda.memory_allocated(device) - before
    del result
    return torch.cuda.max_memory_allocated(device) - before, held

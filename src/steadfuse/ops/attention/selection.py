"""Which backend serves a request: a pure function of it and of facts about the platform."""

import functools
import importlib.util
from collections.abc import Callable
from typing import NamedTuple

import torch

from steadfuse.ops.attention.problem import LARGEST_HEAD
from steadfuse.runtime.platform import INTERPRET, gpu_of

BACKENDS = ("cudnn", "flash", "triton", "reference")  # The first that no rule excludes is chosen.
ROUND_LENGTH = 512


class Request(NamedTuple):
    """What a choice depends on. It has no lengths, so that there are few distinct requests."""

    bits: int = 16
    d_qk: int = 128
    d_v: int = 128
    training: bool = False
    deterministic: bool = False
    sink: bool = False
    packed: bool = False  # The layout is thd.
    padded: bool = False  # A dense layout, with cu_seqlens
    causal: bool = False
    window: bool = False
    top_left: bool = False
    surplus_keys: int = 0  # The sign of keys less queries
    extras: bool = False  # A mask, a bias, ALiBi, dropout or the largest logit
    lse: bool = False
    degenerate: bool = False  # Under two tokens, no batch, or a scale that is not positive
    round_lengths: bool = True
    small: bool = False
    transformed: bool = False  # Under torch.export or torch.func


class Facts(NamedTuple):
    vendor: str  # "nvidia", "amd", or the type of another device
    arch: int = 0  # NVIDIA's: 90 for Hopper
    cudnn: tuple[int, ...] = ()  # Its version, if PyTorch has it
    flash: bool = False
    triton: bool = False


class Rule(NamedTuple):
    backends: str
    name: str
    reason: str
    applies: Callable[[Request, Facts], object]
    binding: bool = True  # If not, it is about speed, and forcing the backend overrules it.


def _cudnn_takes_heads(r: Request, f: Facts) -> bool:
    if r.d_qk == r.d_v and r.d_qk <= 128:
        return True
    return f.arch == 90 and f.cudnn >= (9, 11) and (r.d_qk, r.d_v) in ((192, 128), (256, 256))


def _bad_ragged_sink(r: Request, f: Facts) -> bool:
    return r.packed and r.training and r.sink and f.cudnn < (9, 26)


# fmt: off
RULES = (
    Rule("cudnn flash", "vendor", "needs an NVIDIA GPU, from Ampere on",
         lambda r, f: f.vendor != "nvidia" or f.arch < 80),
    Rule("cudnn", "installed", "needs a PyTorch with cuDNN 9.1 or later",
         lambda r, f: f.cudnn < (9, 1)),
    Rule("flash", "installed", "needs a PyTorch that was built with it, and at most sm121",
         lambda r, f: not f.flash or f.arch > 121),
    Rule("triton", "installed", "needs Triton, and a GPU or TRITON_INTERPRET=1",
         lambda r, f: not f.triton),

    Rule("cudnn flash", "fp32", "takes no float32", lambda r, f: r.bits == 32),
    Rule("flash triton reference", "fp8", "takes no FP8", lambda r, f: r.bits == 8),
    Rule("cudnn flash", "extras",
         "is given no mask, bias, ALiBi or dropout, and returns no largest logit",
         lambda r, f: r.extras),
    Rule("cudnn flash", "lengths on the device",
         "is given no cu_seqlens, since PyTorch's binding mishandles padding and plans slowly",
         lambda r, f: r.bits != 8 and (r.packed or r.padded)),
    Rule("cudnn flash", "degenerate", "needs a batch, two tokens and a positive scale",
         lambda r, f: r.degenerate),
    # These two hold without a gradient too, since that is how checkpointing first runs a call.
    Rule("cudnn flash", "lse", "has no gradient for the log-sum-exp", lambda r, f: r.lse),
    Rule("cudnn flash", "deterministic", "adds up dq in no fixed order",
         lambda r, f: r.deterministic),
    Rule("cudnn flash", "transformed", "does not run under torch.export or torch.func",
         lambda r, f: r.transformed),
    Rule("cudnn flash", "sink", "needs Triton for the sink",
         lambda r, f: r.sink and not f.triton),
    Rule("cudnn flash", "odd heads", "needs head sizes that divide by 8",
         lambda r, f: r.d_qk % 8 or r.d_v % 8),
    Rule("flash triton", "large heads", f"takes heads of up to {LARGEST_HEAD} features",
         lambda r, f: max(r.d_qk, r.d_v) > LARGEST_HEAD),

    Rule("cudnn", "heads",
         "takes equal head sizes up to 128, and from 9.11 on Hopper 192/128 and 256/256",
         lambda r, f: not _cudnn_takes_heads(r, f)),
    Rule("cudnn", "window", "has no windows in PyTorch's binding", lambda r, f: r.window),
    Rule("cudnn", "diagonal", "has only the top-left diagonal in PyTorch's binding",
         lambda r, f: r.causal and r.surplus_keys and not r.top_left),
    Rule("cudnn", "lengths",
         f"gets only multiples of {ROUND_LENGTH} tokens: it stalls to plan each new length, and a "
         "part-filled tile can make its gradients NaN",
         lambda r, f: not r.round_lengths),
    Rule("cudnn", "9.10", "has faulty attention in 9.10.0 and 9.10.1",
         lambda r, f: (9, 10) <= f.cudnn < (9, 10, 2)),
    Rule("cudnn", "FP8 thd", "packs FP8 sequences only from 9.23, on sm100",
         lambda r, f: r.bits == 8 and r.packed and (f.cudnn < (9, 23) or f.arch // 10 != 10)),
    Rule("cudnn", "FP8 thd sink training",
         "misindexes ragged statistics in the FP8 sink's backward pass before 9.26",
         lambda r, f: r.bits == 8 and _bad_ragged_sink(r, f)),
    Rule("cudnn", "16-bit thd sink training",
         "misindexes ragged statistics in the 16-bit sink's backward pass before 9.26",
         lambda r, f: r.bits == 16 and _bad_ragged_sink(r, f)),

    Rule("flash", "heads", "takes equal head sizes", lambda r, f: r.d_qk != r.d_v),
    Rule("flash", "shared memory", "takes heads past 192 only on sm80, sm90 and sm100",
         lambda r, f: r.d_qk > 192 and f.arch not in (80, 90, 100)),
    Rule("flash", "diagonal", "has only the bottom-right diagonal, and needs a key for each query",
         lambda r, f: (r.causal or r.window)
         and (r.surplus_keys < 0 or (r.surplus_keys and r.top_left))),

    Rule("cudnn", "small", "takes more host time than so small a problem is worth",
         lambda r, f: r.bits != 8 and r.small and f.triton, binding=False),
    Rule("cudnn", "architecture", "is at its best on sm90 and sm100",
         lambda r, f: f.arch // 10 not in (9, 10), binding=False),
    Rule("flash", "architecture", "uses none of the instructions that came with sm90 and sm100",
         lambda r, f: f.arch // 10 in (9, 10) and f.triton, binding=False),
    Rule("reference", "memory", "keeps every score, so on a GPU it runs only when forced",
         lambda r, f: f.vendor in ("nvidia", "amd"), binding=False),
)
# fmt: on


class Explanation(NamedTuple):
    """The backend chosen, or None, and the rules that exclude each one."""

    backend: str | None
    excluded: dict[str, list[Rule]]
    forced: str | None = None

    def reasons(self, backend: str) -> str:
        if rules := self.excluded[backend]:
            return "; ".join([rule.reason for rule in rules])
        if backend == self.backend:
            return "chosen"
        other = f"{self.forced} is forced" if self.forced else f"{self.backend} is preferred"
        return f"could serve, but {other}"

    def __str__(self) -> str:
        return "\n".join([f"{backend}: {self.reasons(backend)}" for backend in BACKENDS])


def explain(request: Request, facts: Facts, forced: str | None = None) -> Explanation:
    if forced is not None and forced not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}, got {forced!r}")
    excluded: dict[str, list[Rule]] = {backend: [] for backend in BACKENDS}
    for rule in RULES:
        if rule.applies(request, facts):
            for backend in rule.backends.split():
                if rule.binding or backend != forced:
                    excluded[backend].append(rule)
    able = [backend for backend in BACKENDS if not excluded[backend] and forced in (None, backend)]
    return Explanation(able[0] if able else None, excluded, forced)


def select(request: Request, facts: Facts, forced: str | None = None) -> str:
    explanation = explain(request, facts, forced)
    if explanation.backend is not None:
        return explanation.backend
    if forced is not None:
        raise ValueError(f"backend={forced!r} cannot serve this: it {explanation.reasons(forced)}")
    raise ValueError(f"no backend serves this call:\n{explanation}")


select_cached = functools.lru_cache(1024)(select)


@functools.cache
def facts_of(device: torch.device) -> Facts:
    if device.type != "cuda":
        return Facts(device.type, triton=INTERPRET and device.type == "cpu")
    gpu, triton = gpu_of(device), importlib.util.find_spec("triton") is not None
    if isinstance(gpu.arch, str):
        return Facts("amd", triton=triton)
    number = torch.backends.cudnn.version() or 0
    cudnn = (number // 10000, number // 100 % 100, number % 100)
    flash = torch.backends.cuda.is_flash_attention_available()
    return Facts("nvidia", gpu.arch, cudnn, flash, triton)

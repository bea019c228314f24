"""The code of transformers that steadfuse has a twin of, and how a copy of it is known.

transformers repeats its code in each model's file. So a piece is known by its code and not by its
name: Mistral's norm is replaced because it is Llama's, and Gemma's is left because it is not.
"""

import functools
import importlib
import inspect
from types import CodeType, FunctionType
from typing import Any

import torch

# Each entry is a model's folder, and a function in its modeling file.
KNOWN = {
    "norm": ("llama LlamaRMSNorm.forward", "gpt_oss GptOssRMSNorm.forward"),
    "mlp": ("llama LlamaMLP.forward",),
    "layer": ("llama LlamaDecoderLayer.forward", "gpt_oss GptOssDecoderLayer.forward"),
    # These count the positions if they are given none.
    "decoder": (
        "llama LlamaModel.forward",
        "qwen3 Qwen3Model.forward",
        "qwen3_moe Qwen3MoeModel.forward",
        "gpt_oss GptOssModel.forward",
    ),
    # These give their input to nothing but the three projections.
    "attention": (
        "llama LlamaAttention.forward",
        "qwen3_moe Qwen3MoeAttention.forward",
        "gpt_oss GptOssAttention.forward",
    ),
    "rotation": ("llama apply_rotary_pos_emb",),
    "rotation by half tables": ("gpt_oss apply_rotary_pos_emb",),
    "gate": ("qwen3_moe Qwen3MoeExperts._apply_gate",),
    "clamped gate": ("gpt_oss GptOssExperts._apply_gate",),
}
# The linear layers that take a recipe. Routers, indexers, heads and adapters are named otherwise.
PROJECTION = r"(?!.*indexer)(.*\.)?\d+\.(.*\.)?(\w+_proj|fc\d|w\d)(\.base_layer)?"


def function_of(piece: Any) -> FunctionType | None:
    """Without its decorators, whose code is the same for all. None if one cannot be taken off."""
    piece = inspect.unwrap(piece)
    if isinstance(piece, torch.nn.Module):  # The `kernels` package makes one of a function.
        piece = inspect.unwrap(
            inspect.getclosurevars(type(piece).forward).nonlocals.get("func", piece)
        )
    return piece if isinstance(piece, FunctionType) and "<" not in piece.__qualname__ else None


def _fingerprint(function: Any, helpers: bool) -> Any:
    function = function_of(function)
    if function is None:
        return None

    def of_code(code: CodeType) -> Any:
        constants = [c for c in code.co_consts if c != function.__doc__ or c is None]
        nested = tuple(of_code(c) if isinstance(c, CodeType) else c for c in constants)
        return code.co_code, code.co_names, nested

    called = (function.__globals__.get(name) for name in function.__code__.co_names if helpers)
    local = (f for f in called if getattr(f, "__module__", None) == function.__module__)
    return of_code(function.__code__), tuple(_fingerprint(f, True) for f in local)


@functools.cache
def _originals(role: str) -> list[Any]:
    def find(folder: str, path: str) -> Any:
        file = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        return functools.reduce(getattr, path.split("."), file)

    return [find(*entry.split()) for entry in KNOWN[role]]


@functools.cache
def is_known(function: Any, role: str) -> bool:
    """A rotation includes the functions that it calls, in which some models differ."""
    helpers = role.startswith("rotation")
    found = _fingerprint(function, helpers)
    return found is not None and any(found == _fingerprint(f, helpers) for f in _originals(role))

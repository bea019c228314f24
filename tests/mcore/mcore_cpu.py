"""Stands in for what Megatron hardcodes to CUDA. Nothing here is used on a GPU."""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode


class _CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs = kwargs | dict(device="cpu")
        if function is torch.Tensor.cuda:
            return args[0]
        result = function(*args, **kwargs)
        if function is torch.Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.")
        return result


class _Torch:
    def device(self, *_):
        return torch.device("cpu")

    def __getattr__(self, name):
        return getattr(torch, name)


def _to_host(x, as_numpy=False, record_stream=False):
    return x.numpy() if as_numpy and torch.is_tensor(x) else x


@contextlib.contextmanager
def as_a_gpu():
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker

    stubs = dict(current_device=lambda: "cpu", synchronize=lambda *_: None)
    stubs.update(
        is_current_stream_capturing=lambda: False, stream=lambda _: contextlib.nullcontext()
    )
    streams = dict.fromkeys(["Stream", "Event", "current_stream"], mock.MagicMock())
    random = "megatron.core.tensor_parallel.random"
    with (
        _CudaIsTheCpu(),
        torch.compiler.set_stance("force_eager"),  # Megatron compiles its small fusions.
        mock.patch.multiple(torch.cuda, **stubs, **streams),
        mock.patch.object(CudaRNGStatesTracker, "fork", return_value=contextlib.nullcontext()),
        mock.patch(f"{random}._get_cuda_rng_state", return_value=torch.get_rng_state()),
        mock.patch(f"{random}._set_cuda_rng_state"),
        mock.patch("megatron.core.models.common.embeddings.rotary_pos_embedding.torch", _Torch()),
        mock.patch(
            "megatron.core.transformer.moe.token_dispatcher.maybe_move_tensor_to_cpu", _to_host
        ),
    ):
        yield

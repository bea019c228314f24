"""`sf.moe` on the parameters of transformers' own experts, as they are stored."""

import experts_oracle as oracle
import pytest
import torch
from support import DEVICE, randn

import steadfuse as sf

transformers = pytest.importorskip("transformers", "5")


def qwen():
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    config = transformers.Qwen3MoeConfig(num_experts=3, hidden_size=72, moe_intermediate_size=40)
    return Qwen3MoeExperts(config), lambda x, index, weights, p: sf.moe(
        x, index, weights, p["gate_up_proj"], p["down_proj"]
    )


def gpt_oss():
    from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

    config = transformers.GptOssConfig(num_local_experts=3, hidden_size=72, intermediate_size=40)
    return GptOssExperts(config), lambda x, index, weights, p: sf.moe(
        *(x, index, weights, p["gate_up_proj"].mT, p["down_proj"].mT),
        gate_up_bias=p["gate_up_proj_bias"],
        down_bias=p["down_proj_bias"],
        activation=sf.SwiGLU(interleave=1, alpha=1.702, limit=7.0, offset=1.0),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model", [qwen, gpt_oss])
def test_outputs_and_all_gradients(model, dtype):
    (experts, fused), index = model(), oracle.choices(120, 3, 2)
    experts.config._experts_implementation = "eager"
    shapes = {name: p.shape for name, p in experts.to(DEVICE).named_parameters()}
    tensors = [randn(120, 72), randn(120, 2).softmax(1), *(randn(*s) / 2 for s in shapes.values())]
    if model is gpt_oss:  # Some values pass its limit, and none lands on it.
        oracle.coarse(tensors[0], *tensors[2:4])
        tensors[3] += 1 / 16

    def named(parameters):
        return dict(zip(shapes, parameters, strict=True))

    oracle.assert_as_accurate_as_pytorch(
        lambda x, w, *p: fused(x, index, w, named(p)),
        lambda x, w, *p: torch.func.functional_call(experts, named(p), (x, index, w)),
        [t.to(dtype) for t in tensors],
    )

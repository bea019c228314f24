"""Settings of `TransformerConfig` for some families of models."""

from torch.nn import functional as F

LLAMA = dict(normalization="RMSNorm", gated_linear_unit=True, activation_func=F.silu)
LLAMA.update(add_bias_linear=False)
EXPERTS = dict(num_moe_experts=4, moe_ffn_hidden_size=16, moe_aux_loss_coeff=0.01)
QWEN = LLAMA | EXPERTS | dict(qk_layernorm=True)
BIASED = QWEN | dict(add_bias_linear=True, softmax_type="learnable")
# For low precision. Every token takes every expert, so that rounding cannot change a route, and
# there are no norms of Q and K, whose few gradients are mostly noise.
SMOOTH = dict(moe_router_topk=4, qk_layernorm=False)

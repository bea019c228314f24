"""The forward passes that replace those of a decoder layer and of its parts."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers.activations import ACT2FN

from steadfuse.integrations.transformers.families import function_of, is_known
from steadfuse.integrations.transformers.swaps import Maker, is_watched, maker_of, original, rebound
from steadfuse.nn import Linear
from steadfuse.ops.linear.gated import GATE, down_projection, gated_mlp
from steadfuse.ops.linear.ops import CastInput
from steadfuse.ops.norm.ops import normalise
from steadfuse.ops.rope.ops import rope
from steadfuse.ops.swiglu.casting import is_fused
from steadfuse.ops.swiglu.ops import swiglu

ROTATION = "apply_rotary_pos_emb"
_SILU = (torch.nn.SiLU, type(ACT2FN["silu"]))


def _shared_recipe(layers: Any) -> Any:
    """None unless all are our own linear layers, and nobody sees their inputs."""
    recipe = layers[0].recipe if layers and type(layers[0]) is Linear else None
    alike = all(type(x) is Linear and x.recipe == recipe and not is_watched(x) for x in layers)
    return recipe if alike else None


def _normalise(norm: Any, x: Tensor, residual: Any = None, readers: Any = ()) -> Any:
    """`readers` are all that get the result. If they share a recipe, it is made in FP8."""
    recipe = _shared_recipe(readers)
    trains = recipe is not None and any(reader.weight.requires_grad for reader in readers)
    form = dict(eps=norm.variance_epsilon, zero_centered_gamma=False, centred=False)
    return normalise(x, residual, norm.weight, None, **form, recipe=recipe, columnwise=trains)


def norm(_: Any) -> Any:
    def forward(self: Any, hidden_states: Tensor) -> Any:
        return _normalise(self, hidden_states)

    return forward


def _has_plain_silu(block: Any) -> bool:
    return is_silu(block.act_fn) and not is_watched(block.act_fn)


def _can_fuse(x: Any, gate: Any, up: Any, down: Any) -> bool:
    if not isinstance(x, CastInput) or _shared_recipe((gate, up, down)) is None:
        return False
    plain = all(m.bias is None and not m.fuse_wgrad_accumulation for m in (gate, up, down))
    trains = gate.weight.requires_grad
    flows = trains or x.source.requires_grad or not down.weight.requires_grad
    alike = trains == up.weight.requires_grad
    return plain and flows and alike and is_fused(x.cast, GATE, gate.out_features)


def _would_keep_input(layer: Any) -> bool:
    """Whether it is a bare product, whose weight is to get a gradient."""
    bare = type(layer) is torch.nn.Linear and layer.bias is None and not is_watched(layer)
    return bare and layer.weight.requires_grad and torch.is_grad_enabled()


def mlp(base: Any) -> Any:
    def forward(self: Any, x: Any) -> Any:
        if not _has_plain_silu(self):
            return base.forward(self, x)
        gate, up, down = layers = self.gate_proj, self.up_proj, self.down_proj
        if _can_fuse(x, *layers):
            weights = gate.weight, up.weight, down.weight
            return gated_mlp(x, weights, tuple([layer.settings() for layer in layers]))
        if _would_keep_input(down):
            return down_projection(gate(x), up(x), down.weight)
        return down(swiglu(gate(x), up(x)))

    return forward


def _rotate(
    theirs: Any,
    per_feature: bool,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """In memory the heads follow the tokens, and they stay so."""
    usual = q.dim() == 4 and cos.shape[1:] == (q.shape[2], q.shape[3] // (1 if per_feature else 2))
    if args or kwargs or not usual or k.shape[2:] != q.shape[2:] or cos.requires_grad:
        return theirs(q, k, cos, sin, *args, **kwargs)
    if cos.stride(2) != 1:  # Once for all four passes
        cos, sin = cos.contiguous(), sin.contiguous()
    turned = [rope(x.transpose(1, 2), cos, sin, per_feature=per_feature) for x in (q, k)]
    return turned[0].transpose(1, 2), turned[1].transpose(1, 2)


def rotation_of(base: Any) -> Any:
    """Our twin of the rotation that the class's forward pass calls, if there is one."""
    function = function_of(base.forward)
    if function is not None and ROTATION in function.__code__.co_names:
        theirs = function.__globals__.get(ROTATION)
        for role, per_feature in (("rotation", True), ("rotation by half tables", False)):
            if is_known(theirs, role):
                return functools.partial(_rotate, theirs, per_feature)
    return None


def attention(base: Any) -> Any:
    """The model's own code, in which one name means another function."""
    forward = rebound(base.forward, {ROTATION: rotation_of(base)})
    forward.takes_casts = is_known(base.forward, "attention")
    return forward


def layer(base: Any) -> Any:
    """The second norm adds the residual, and each makes its result in FP8 where that is wanted."""

    @functools.wraps(base.forward)
    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        first, second = self.input_layernorm, self.post_attention_layernorm
        if args or any(maker_of(n) is not norm or is_watched(n) for n in (first, second)):
            return base.forward(self, hidden_states, *args, **kwargs)
        readers: Any
        block, readers = self.self_attn, ()
        if getattr(type(block).forward, "takes_casts", False) and not is_watched(block):
            readers = block.q_proj, block.k_proj, block.v_proj
        y, _ = block(hidden_states=_normalise(first, hidden_states, None, readers), **kwargs)

        block, readers = self.mlp, ()
        if maker_of(block) is mlp and not is_watched(block):
            readers = block.gate_proj, block.up_proj
        x, residual = _normalise(second, y, hidden_states, readers)
        y = block(x)
        return residual + (y[0] if isinstance(y, tuple) else y)

    return forward


def is_silu(activation: Any) -> bool:
    return type(activation) in _SILU


def twin_of(module: Any) -> tuple[str, Maker] | None:
    """The piece that the module is, and what makes its new forward pass."""
    kind = original(module)
    if is_known(kind.forward, "norm") and module.weight.dim() == 1:
        return "norm", norm
    if is_known(kind.forward, "layer"):
        return "norm", layer
    if is_known(kind.forward, "mlp") and is_silu(module.act_fn):
        return "mlp", mlp
    return ("rope", attention) if rotation_of(kind) else None

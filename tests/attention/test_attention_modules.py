"""The modules, against the function and against PyTorch's own layer."""

import io

import pytest
import torch
from attention_oracle import cumulative, inputs
from support import DEVICE, assert_identical, coin, randn
from torch.testing import assert_close

import steadfuse as sf
from steadfuse.nn import DotProductAttention, MultiheadAttention


def layer(**options):
    module = MultiheadAttention(32, 4, attention_dropout=0, device=DEVICE, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, {"causal": "top_left"}),
        ({"attn_mask_type": "causal_bottom_right"}, {"causal": True}),
        ({"window_size": (3, -1)}, {"causal": "top_left", "window": (3, 0)}),
        ({"attn_mask_type": "no_mask", "window_size": (-1, 0)}, {}),
        ({"attn_mask_type": "no_mask", "window_size": (2, 1)}, {"window": (2, 1)}),
        (
            {"attn_mask_type": "no_mask", "window_size": (2, 1), "bottom_right_diagonal": False},
            {"window": (2, 1), "diagonal": "top_left"},
        ),
        ({"softmax_type": "off-by-one"}, {"causal": "top_left", "sink": 0}),
        ({"softmax_type": "learnable"}, {"causal": "top_left", "sink": 0}),
        ({"softmax_scale": 0.5}, {"causal": "top_left", "scale": 0.5}),
    ],
)
def test_settings(settings, expected):
    call = inputs(2, (4, 2), 7, 11, (16, 8), "sbhd")
    module = DotProductAttention(4, (16, 8), 2, device=DEVICE, **settings)
    assert_identical(module(*map(call.get, "qkv")), sf.attention(**call, **expected).flatten(2))
    assert list(module.state_dict()) == ["softmax_offset"] * ("learnable" in settings.values())


def test_masks_and_biases():
    call = inputs(2, (2, 2), 9, d=(16, 16), dtype=torch.float32)
    module = DotProductAttention(2, 16, qkv_format="bshd", attn_mask_type="no_mask")
    bias, mask = randn(1, 2, 9, 9), coin(2, 1, 9, 9)
    for kind, given, expected in [
        ("post_scale_bias", {"core_attention_bias": bias}, {"bias": bias}),
        ("pre_scale_bias", {"core_attention_bias": bias}, {"bias": bias / 4}),
        ("alibi", {}, {"alibi_slopes": sf.alibi_slopes(2, DEVICE)}),
        ("no_bias", {"attn_mask_type": "arbitrary", "attention_mask": mask}, {"mask": mask}),
    ]:
        got = module(*map(call.get, "qkv"), core_attention_bias_type=kind, **given)
        assert_close(got, sf.attention(**call, **expected).flatten(2))


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("real", [slice(0, 5), slice(4, 9)], ids=["right", "left"])
def test_a_padded_sequence_is_as_it_is_alone(real, mask_type):
    qkv = randn(3, 9, 2, 2, 16)
    padding = torch.zeros(2, 1, 1, 9, dtype=torch.bool, device=DEVICE)
    padding[1] = True
    padding[1, ..., real] = False
    module = DotProductAttention(2, 16, attn_mask_type=mask_type)
    got = module(*qkv, padding)
    alone = sf.attention(*qkv[:, real, 1:], layout="sbhd", causal="causal" in mask_type)
    assert_close(got[real, 1:], alone.flatten(2))
    assert not got[padding[1, 0, 0], 1].any()


def test_the_largest_logit_leaves_out_padding_on_the_left():
    qkv = randn(3, 6, 1, 2, 16)
    qkv[:, :2] *= 100
    padding = (torch.arange(6, device=DEVICE) < 2).view(1, 1, 1, 6)
    module = DotProductAttention(2, 16, attn_mask_type="padding", return_max_logit=True)
    assert_close(module(*qkv, padding)[1], module(*qkv[:, 2:], padding[..., 2:])[1])


def test_cross_attention_never_takes_the_queries_lengths_for_the_keys():
    module = DotProductAttention(2, 16, attn_mask_type="padding", attention_type="cross")
    with pytest.raises(ValueError, match="needs cu_seqlens_kv"):
        module(*randn(3, 6, 1, 2, 16), cu_seqlens_q=cumulative([2]))


def test_dropout_is_for_training_and_the_largest_logit_comes_second():
    qkv = randn(3, 9, 1, 2, 16)
    module = DotProductAttention(2, 16, None, 0.5, attn_mask_type="no_mask", return_max_logit=True)
    dropped, largest = module(*qkv)
    assert_close(largest, torch.einsum("ibhd,jbhd->hbij", *qkv[:2]).amax((1, 2, 3)) / 4)
    assert_close(module.eval()(*qkv)[0], sf.attention(*qkv, layout="sbhd").flatten(2))
    assert not torch.equal(dropped, module(*qkv)[0])


@pytest.mark.parametrize("kind", ["self", "cross"])
@pytest.mark.parametrize("form", ["split", "fused", "interleaved"])
def test_the_layer_is_pytorchs(form, kind):
    theirs = torch.nn.MultiheadAttention(32, 4, device=DEVICE)
    torch.nn.init.normal_(theirs.in_proj_bias)
    state = {f"proj.{name}": x for name, x in theirs.out_proj.state_dict().items()}
    for name in ("weight", "bias"):
        parts = getattr(theirs, f"in_proj_{name}").detach().chunk(3)
        parts = dict(zip(("query", "key", "value"), parts, strict=True))
        owner = "qkv" if kind == "self" else "key_value"
        if kind == "cross":
            state[f"query_layer.{name}"] = parts.pop("query")
        if form == "split":
            state |= {f"{owner}.{part}_{name}": x for part, x in parts.items()}
        else:
            heads = [x.unflatten(0, (4, 8)) for x in parts.values()]
            state[f"{owner}.{name}"] = torch.stack(heads, int(form != "fused")).flatten(0, 2)
    options = {"fuse_qkv_params": form != "split", "qkv_weight_interleaved": form != "fused"}
    ours = layer(attn_mask_type="no_mask", attention_type=kind, **options)
    ours.load_state_dict(state)

    x = randn(7, 2, 32).requires_grad_()
    memory = x if kind == "self" else randn(5, 2, 32)
    outs = ours(x, encoder_output=None if kind == "self" else memory), theirs(x, memory, memory)[0]
    assert_close(*([out, *torch.autograd.grad(out, x, out)] for out in outs))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotary_embedding_turns_pairs(interleaved):
    module = layer(rotary_pos_interleaved=interleaved, num_gqa_groups=2)
    seen = []
    module.core_attention.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    x, turns = randn(5, 2, 32), randn(9, 1, 1, 2)
    angles = turns.repeat_interleave(2, -1) if interleaved else turns.repeat(1, 1, 1, 2)
    module(x), module(x, rotary_pos_emb=angles)
    pairs = ([0, 2], [1, 3]) if interleaved else ([0, 1], [2, 3])
    before, after = (torch.complex(q[..., pairs[0]], q[..., pairs[1]]) for q in seen)
    assert_close(after, before * torch.exp(1j * turns[:5]))
    assert_identical(seen[0][..., 4:], seen[1][..., 4:])


def test_packed_sequences_are_as_they_are_alone():
    options = {"num_gqa_groups": 2, "qk_norm_type": "RMSNorm", "softmax_type": "learnable"}
    options |= {"window_size": (3, 0), "input_layernorm": True, "fuse_qkv_params": True}
    packed, dense = layer(qkv_format="thd", **options), layer(qkv_format="bshd", **options)
    file = io.BytesIO()
    torch.save(packed.state_dict(), file)
    file.seek(0)
    dense.load_state_dict(torch.load(file, weights_only=True))
    x, angles = randn(12, 32), randn(8, 1, 1, 8)
    got = packed(x, rotary_pos_emb=angles, cu_seqlens_q=cumulative([5, 7]))
    alone = [dense(part[None], rotary_pos_emb=angles)[0] for part in x.split([5, 7])]
    assert_close(got, torch.cat(alone))
    assert list(packed.state_dict()) == [
        "q_norm.weight",
        "k_norm.weight",
        *(f"layernorm_qkv.{name}" for name in ("layer_norm_weight", "layer_norm_bias")),
        *(f"layernorm_qkv.{name}" for name in ("weight", "bias")),
        "core_attention.softmax_offset",
        "proj.weight",
        "proj.bias",
    ]


def test_the_bias_and_the_normed_input_can_be_returned():
    options = {"input_layernorm": True, "normalization": "RMSNorm", "zero_centered_gamma": True}
    plain, split = (
        layer(**options),
        layer(return_bias=True, return_layernorm_output=True, **options),
    )
    split.load_state_dict(plain.state_dict())
    x = randn(5, 2, 32)
    out, bias, normed = split(x)
    assert_close(out + bias, plain(x))
    gamma = 1 + plain.layernorm_qkv.layer_norm_weight
    assert_close(normed, x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gamma)


@pytest.mark.uninterpreted
def test_the_layer_compiles_whole():
    torch.compiler.reset()
    module = layer(attn_mask_type="padding_causal", softmax_type="learnable", num_gqa_groups=2)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    args, angles = (randn(9, 3, 32), coin(3, 1, 1, 9)), randn(9, 1, 1, 8)
    outs = [run(*args, rotary_pos_emb=angles) for run in (compiled, module)]
    assert_close(*([out, *torch.autograd.grad(out, module.parameters(), out)] for out in outs))


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda qkv: DotProductAttention(4, 16, 3), "multiple of num_gqa_groups"),
        (lambda qkv: DotProductAttention(2, 16, softmax_type="sink"), "softmax_type must be"),
        (lambda qkv: DotProductAttention(2, 8)(*qkv), "2 heads of 8 features"),
        (lambda qkv: DotProductAttention(2, 16)(*qkv, core_attention_bias=qkv), "'no_bias'"),
        (lambda qkv: DotProductAttention(2, 16)(*qkv, coin(9, 9), attn_mask_type="padding"), "arb"),
        (lambda qkv: layer()(qkv[0]), "hidden_states must have 3 dimensions"),
        (lambda qkv: layer(attention_type="cross")(qkv[0].flatten(2)), "encoder_output must"),
    ],
)
def test_bad_arguments(run, message):
    with pytest.raises(ValueError, match=message):
        run(randn(3, 9, 1, 2, 16))

"""Attention against fp64, on every backend that is here."""

import hypothesis
import pytest
import torch
from attention_oracle import check, cumulative, inputs
from hypothesis import given, settings
from hypothesis import strategies as st
from support import DEVICE, FLOATS, LAYOUTS, coin, randn

import steadfuse as sf

on_gpu = DEVICE.type == "cuda"


@st.composite
def sequences(draw, layout, batch):
    """The batch size, each side's tokens, and the options that describe its sequences."""
    length = st.integers(0, 70) | st.sampled_from([1, 64, 128, 150])
    if layout != "thd":
        tokens = [draw(length.filter(bool)) for _ in range(2)]
        tokens[1] = draw(st.sampled_from(tokens))
        sides = draw(st.sampled_from([[], [], ["kv"], ["q", "kv"]]))
        lengths = {
            s: [draw(st.integers(0, tokens[s == "kv"])) for _ in range(batch)] for s in sides
        }
        return batch, tokens, {f"cu_seqlens_{s}": cumulative(n) for s, n in lengths.items()}
    tokens, options = [], {}
    lengths = [draw(length) for _ in range(batch)]
    has_gaps = draw(st.booleans())
    for side in ("q", "kv"):
        options[f"cu_seqlens_{side}"] = starts = cumulative(lengths)
        if has_gaps:
            slots = [n + draw(st.sampled_from([0, 3, 70])) for n in lengths]
            options[f"cu_seqlens_{side}_padded"] = starts = cumulative(slots) + draw(
                st.integers(0, 2)
            )
        tokens.append(int(starts[-1]) + draw(st.sampled_from([0, 5])))
        lengths = draw(st.sampled_from([lengths, lengths[::-1]]))
    return 1, tokens, options


@st.composite
def calls(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    layout = draw(st.sampled_from(["bshd", "sbhd", "bhsd", "thd", "thd"]))
    batch, tokens, options = draw(sequences(layout, draw(st.integers(1, 3))))
    heads = draw(st.sampled_from([(1, 1), (2, 2), (2, 1), (4, 2)]))
    d = draw(st.sampled_from([(64, 64), (128, 128), (32, 32), (20, 7), (80, 80), (192, 128)]))
    dtype = draw(st.sampled_from(FLOATS))

    def scores():
        return [draw(st.sampled_from([n, n, 1])) for n in (batch, heads[0], *tokens)]

    end = st.sampled_from([-1, 0, 5, 64, 100])
    features = {
        "causal": lambda: draw(st.sampled_from([True, "top_left"])),
        "window": lambda: (draw(end), draw(end)),
        "sink": lambda: randn(heads[0]) + draw(st.sampled_from([0, 4, 20, -20])),
        "scale": lambda: draw(st.sampled_from([0.3, 0.01, 0.0, -0.2])),
        "mask": lambda: coin(*scores()),
        "bias": lambda: randn(*scores(), dtype=draw(st.sampled_from([dtype, torch.float32]))),
        "alibi_slopes": lambda: sf.alibi_slopes(heads[0], DEVICE),
        "dropout": lambda: 0.25,
        "return_lse": lambda: True,
        "return_max_logit": lambda: True,
        "out_layout": lambda: (
            layout if layout == "thd" else draw(st.sampled_from(["sbhd", "bhsd"]))
        ),
    }
    for name, make in features.items():
        if draw(st.integers(0, 3)) < (2 if name in ("causal", "window", "sink") else 1):
            options[name] = make()
    return inputs(batch, heads, *tokens, d, layout, dtype) | options


@pytest.mark.parametrize("shard", range(16))
def test_any_combination(shard):
    @hypothesis.seed(shard)
    @settings(
        max_examples=5,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @given(calls())
    def run(call):
        check(call)

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash", "triton"])
@pytest.mark.parametrize("shard", range(3))
def test_any_call_that_a_vendor_could_serve(backend, shard):
    @hypothesis.seed(shard)
    @settings(
        max_examples=5,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @given(st.data())
    def run(data):
        def pick(*values):
            return data.draw(st.sampled_from(values))

        call = inputs(
            pick(1, 2),
            pick((4, 4), (4, 1), (6, 2)),
            *pick((512, 512), (512, 512), (512, 1024), (1024, 512)),
            pick((64, 64), (128, 128), (40, 40), (192, 128), (256, 256)),
            pick("bshd", "sbhd", "bhsd"),
            pick(torch.bfloat16, torch.float16),
        )
        heads = call["q"].shape[call["layout"].index("h")]
        call |= pick({}, {"causal": True}, {"causal": "top_left"}, {"window": (100, 7)})
        call |= pick({}, *({"sink": randn(heads) + level} for level in (0, 6, 20)))
        call |= pick({}, {"scale": 0.05}, {"out_layout": "sbhd"})
        name = pick("q", "k", "v")
        call[name] = pick(torch.clone, *LAYOUTS.values())(call[name])
        hypothesis.assume(sf.explain_attention(**call, backend=backend).backend)
        check(call, backend)

    run()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "flash", "triton"])
@pytest.mark.parametrize(
    ("layout", "tokens", "d", "causal", "level"),
    [
        ("bshd", (1024, 1024), (64, 64), True, 5),
        ("sbhd", (1024, 1024), (128, 128), True, 20),
        ("sbhd", (512, 1024), (64, 64), "top_left", 0),
        ("bshd", (1024, 512), (128, 128), "top_left", 5),
        ("bshd", (512, 1024), (128, 128), True, 5),
        ("bshd", (512, 512), (192, 128), True, 5),
        ("bhsd", (512, 512), (256, 256), True, 5),
        ("sbhd", (1024, 512), (80, 80), False, 5),
    ],
)
def test_the_usual_calls(layout, tokens, d, causal, level, backend):
    call = inputs(2, (8, 2), *tokens, d, layout) | {"causal": causal, "sink": randn(8) + level}
    if not (explanation := sf.explain_attention(**call, backend=backend)).backend:
        pytest.skip(explanation.reasons(backend))
    check(call, backend)
    del call["sink"]
    check(call, backend)
    with torch.no_grad():
        outs = [sf.attention(**call, backend=name) for name in (backend, "reference")]
    torch.testing.assert_close(*outs, atol=0.02, rtol=0.02)

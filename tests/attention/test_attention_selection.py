"""The choice of backend, on platforms that need not be present."""

import itertools

import pytest
import torch
from attention_oracle import inputs
from support import DEVICE, randn

import steadfuse as sf
from steadfuse.ops.attention.selection import RULES, Facts, Request, explain, select

HOPPER = Facts("nvidia", 90, (9, 19, 0), flash=True, triton=True)
BLACKWELL = HOPPER._replace(arch=100)
AMPERE = HOPPER._replace(arch=80)
TRAINING = Request(training=True, causal=True)


def excluding(backend, request, facts):
    return {rule.name for rule in explain(request, facts).excluded[backend]}


@pytest.mark.parametrize(
    ("change", "facts", "expected"),
    [
        ({}, HOPPER, "cudnn"),
        ({"sink": True}, HOPPER, "cudnn"),
        ({"sink": True}, BLACKWELL, "cudnn"),
        ({"d_qk": 192}, HOPPER, "cudnn"),
        ({"surplus_keys": 1, "top_left": True}, HOPPER, "cudnn"),
        ({"surplus_keys": 1}, HOPPER, "triton"),
        ({"round_lengths": False}, HOPPER, "triton"),
        ({"window": True, "sink": True}, HOPPER, "triton"),
        ({"packed": True}, HOPPER, "triton"),
        ({"small": True}, HOPPER, "triton"),
        ({"lse": True}, HOPPER, "triton"),
        ({"deterministic": True}, HOPPER, "triton"),
        ({"deterministic": True, "training": False}, HOPPER, "triton"),
        ({"bits": 32}, HOPPER, "triton"),
        ({"window": True}, HOPPER._replace(triton=False), "flash"),
        ({"window": True, "sink": True}, AMPERE, "flash"),
        ({"surplus_keys": -1}, AMPERE, "triton"),
        ({"d_qk": 224, "d_v": 224}, AMPERE._replace(arch=86), "triton"),
        ({}, Facts("cpu"), "reference"),
    ],
)
def test_choices(change, facts, expected):
    assert select(TRAINING._replace(**change), facts) == expected


def test_every_combination_has_a_fused_backend_and_amd_gets_only_triton():
    flags = [name for name, default in Request._field_defaults.items() if type(default) is bool]
    amd = Facts("amd", 90, (9, 30, 0), flash=True, triton=True)
    for values in itertools.product([False, True], repeat=len(flags)):
        request = Request(**dict(zip(flags, values, strict=True)))
        assert select(request, HOPPER) in ("cudnn", "triton")
        assert select(request, amd) == "triton"


@pytest.mark.parametrize(
    ("change", "before", "after", "rule"),
    [
        ({}, (9, 0, 0), (9, 1, 0), "installed"),
        ({}, (9, 10, 1), (9, 10, 2), "9.10"),
        ({}, (9, 10, 0), (9, 9, 9), "9.10"),
        ({"d_qk": 192}, (9, 10, 2), (9, 11, 0), "heads"),
        ({"d_qk": 256, "d_v": 256}, (9, 10, 2), (9, 11, 0), "heads"),
    ],
)
def test_both_sides_of_a_cudnn_version(change, before, after, rule):
    request = TRAINING._replace(**change)
    assert excluding("cudnn", request, HOPPER._replace(cudnn=before)) == {rule}
    assert select(request, HOPPER._replace(cudnn=after)) == "cudnn"


def test_fp8_packed_training_with_a_sink_needs_cudnn_9_26():
    request = TRAINING._replace(bits=8, packed=True, sink=True)
    old, new = (BLACKWELL._replace(cudnn=version) for version in [(9, 25, 9), (9, 26, 0)])
    assert excluding("cudnn", request, old) == {"FP8 thd sink training"}
    with pytest.raises(ValueError, match="misindexes ragged statistics"):
        select(request, old, "cudnn")
    assert select(request, new) == "cudnn"
    for spared in (request._replace(training=False), request._replace(sink=False)):
        assert select(spared, old._replace(cudnn=(9, 23, 0))) == "cudnn"
        assert excluding("cudnn", spared, old._replace(cudnn=(9, 22, 9))) == {"FP8 thd"}


def test_the_16_bit_form_is_affected_too():
    request, rule = TRAINING._replace(packed=True, sink=True), "16-bit thd sink training"
    assert rule in excluding("cudnn", request, BLACKWELL._replace(cudnn=(9, 25, 9)))
    assert rule not in excluding("cudnn", request, BLACKWELL._replace(cudnn=(9, 26, 0)))
    assert rule not in excluding("cudnn", request._replace(training=False), BLACKWELL)


def test_forcing_overrules_only_the_rules_about_speed():
    assert select(TRAINING, HOPPER, "flash") == "flash"
    assert select(TRAINING, HOPPER, "reference") == "reference"
    with pytest.raises(ValueError, match="backend='cudnn' cannot serve this: it has no windows"):
        select(TRAINING._replace(window=True), HOPPER, "cudnn")
    with pytest.raises(ValueError, match=r"(?s)no backend serves.*up to 256.*only when forced"):
        select(TRAINING._replace(d_qk=512), HOPPER)


def test_a_rule_has_one_name_for_each_backend():
    names = [(backend, rule.name) for rule in RULES for backend in rule.backends.split()]
    assert len(names) == len(set(names))


def test_explain_attention():
    call = inputs(1, (2, 2), 20) | {"window": (3, 0), "sink": randn(2)}
    explanation = sf.explain_attention(**call)
    assert explanation.backend in ("triton", "reference")
    assert f"{explanation.backend}: chosen" in str(explanation)
    assert "has no windows" in explanation.reasons("cudnn")
    assert sf.explain_attention(**call, backend="cudnn").backend is None
    with pytest.raises(ValueError, match="has no windows"):
        sf.attention(**call, backend="cudnn")


@pytest.mark.gpu
def test_requests_are_read_from_the_arguments():
    def rules(*sizes, **options):
        call = inputs(*sizes, d=(64, 64))
        call["q"].requires_grad_()
        return {rule.name for rule in sf.explain_attention(**call, **options).excluded["cudnn"]}

    large = (16, (16, 16), 2048)
    usual = rules(*large, causal=True, sink=torch.zeros(16, device=DEVICE))
    assert usual <= {"architecture", "installed", "vendor"}
    assert rules(4, (16, 16), 2000) - usual == {"lengths"}
    assert rules(1, (1, 1), 512) - usual == {"small"}
    assert rules(*large, 4096, causal=True) - usual == {"diagonal"}
    assert rules(*large, return_lse=True) - usual == {"lse"}

import pytest
import torch
from support import DEVICE, coin, randn

import steadfuse as sf

ops = torch.ops.steadfuse
module = sf.nn.FusedScaleMaskSoftmax()

BAD_CALLS = [
    (lambda x: sf.softmax(x.double()), TypeError, "x must be .* got torch.float64"),
    (lambda x: sf.softmax(x.long()), TypeError, "x must be .* got torch.int64"),
    (lambda x: sf.softmax([1.0]), TypeError, "x must be a tensor, got list"),
    (lambda x: sf.softmax(x.sum()), ValueError, r"x must be .* got shape \[\]"),
    (lambda x: sf.softmax(x.flatten(), causal=True), ValueError, "for a causal softmax"),
    (lambda x: sf.softmax(x, causal="left"), ValueError, "causal must be .* got 'left'"),
    (lambda x: sf.softmax(x, "1"), TypeError, "scale must be a number, got '1'"),
    (lambda x: sf.softmax(x, causal=[1]), ValueError, "causal must be"),
    (lambda x: sf.softmax(x, torch.ones(2)), ValueError, "scale must be one value"),
    (lambda x: sf.softmax(x, mask=x), TypeError, "mask must be bool .* got torch.float32"),
    (lambda x: sf.softmax(x, mask=True), TypeError, "mask must be a tensor, got"),
    (lambda x: sf.softmax(x, mask=coin(4, 4)), ValueError, r"mask of shape \[4, 4\]"),
    (lambda x: sf.softmax(x, mask=coin(1, *x.shape)), ValueError, "does not broadcast"),
    (lambda x: sf.softmax(x, mask=coin(5).to("meta")), ValueError, "mask is on meta"),
    (lambda x: sf.softmax(x, sink=randn(2)), ValueError, r"each of 3 heads, got shape \[2\]"),
    (lambda x: sf.softmax(x, sink=0.0), TypeError, "sink must be a tensor, got"),
    (lambda x: sf.softmax(x[0], sink=randn(4)), ValueError, "when there is a sink"),
    (lambda x: ops.scaled_softmax_forward(x[0], 1.0), ValueError, "input must be"),
    (lambda x: ops.scaled_softmax_forward(x.double(), 1.0), TypeError, "input must be"),
    (lambda x: ops.scaled_masked_softmax_forward(x, x, 1.0), TypeError, "mask must be bool"),
    (lambda x: ops.scaled_masked_softmax_forward(x, None, 1.0), TypeError, "mask must be a tensor"),
    (lambda x: ops.scaled_softmax_forward(None, 1.0), TypeError, "input must be a tensor"),
    (lambda x: ops.scaled_upper_triang_masked_softmax_forward(x[0], 1.0), ValueError, "square"),
    (
        lambda x: ops.scaled_upper_triang_masked_softmax_backward(x[0], x[0], 1.0),
        ValueError,
        "square",
    ),
    (lambda x: ops.scaled_softmax_backward(x[:1], x, 1.0), ValueError, "output_grad has shape"),
    (lambda x: ops.scaled_softmax_backward(x.half(), x, 1.0), TypeError, "output_grad is"),
    (lambda x: module(x, None, "banded"), ValueError, "attn_mask_type must be .* 'banded'"),
    (lambda x: module(None, None, "causal"), TypeError, "inp must be a tensor"),
    (lambda x: module(x.long(), None, "causal"), TypeError, "inp must be float16"),
    (lambda x: module(x[0], None, "causal"), ValueError, "inp must be"),
]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("call", "kind", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_input(call, kind, message, grad, capfd):
    with pytest.raises(kind, match=message):
        call(randn(2, 3, 4, 5).requires_grad_(grad))
    assert capfd.readouterr() == ("", "")


@pytest.mark.gpu
def test_a_mask_left_on_the_cpu():
    with pytest.raises(ValueError, match="mask is on cpu, but x on cuda"):
        sf.softmax(randn(4, 5), mask=coin(5).cpu())


def test_forward_mode_is_refused_rather_than_dropped():
    x = randn(3, 4)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        sf.softmax(torch.autograd.forward_ad.make_dual(x, x))


@pytest.mark.gpu
def test_running_out_of_memory(capfd):
    with pytest.raises(torch.OutOfMemoryError):
        sf.softmax(torch.zeros((), device=DEVICE).expand(2**28, 2**10))
    assert sf.softmax(randn(1)).item() == 1

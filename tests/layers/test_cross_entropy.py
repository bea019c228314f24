"""A linear layer with its loss."""

from functools import partial

import pytest
import torch
from against import assert_follows, results
from support import BACKEND, DEVICE, FLOATS, LAYOUTS, assert_identical, randn
from torch.nn import functional

import steadfuse as sf
from steadfuse.ops.cross_entropy import chunks


def plain(x, weight, target, bias=None, **options):
    logits = functional.linear(x, weight, bias)
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return functional.cross_entropy(wide.movedim(-1, 1), target, **options)


def arguments(shape, classes, dtype=torch.float32, n=24):
    target = torch.randint(classes, shape, device=DEVICE)
    target.view(-1)[1::4] = -100
    return [
        randn(*shape, n).to(dtype),
        (randn(classes, n) / 3).to(dtype),
        target,
        randn(classes).to(dtype),
    ]


@pytest.mark.parametrize(
    "options", [{}, dict(reduction="sum", label_smoothing=0.1), dict(reduction="none")], ids=str
)
@pytest.mark.parametrize("classes", [37, 4104, 20001])
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values(dtype, classes, options, monkeypatch):
    if dtype != torch.float32:  # In fp32, the order in which BLAS adds for each shape would show.
        monkeypatch.setattr(chunks, "MOST_TOKENS", 4)
    ours = partial(sf.linear_cross_entropy, **options)
    tensors = arguments((2, 5), classes, dtype)
    assert_follows(ours, partial(plain, **options), tensors)


def test_only_a_chunk_s_logits_exist():
    tensors = [t.to("meta") for t in arguments((70_000,), 8)]
    assert sf.linear_cross_entropy(*tensors).shape == ()
    for tokens, classes in [(70_000, 8), (8192, 128_256), (4097, 262_144), (5, 1 << 30)]:
        size = chunks.chunk_size(tokens, classes)
        assert size < tokens
        assert size == 1 or size * classes <= chunks.MOST_LOGITS


def test_small_probabilities_survive_in_float16():
    """The mean's gradient for such a class is far below float16's smallest number."""
    x, weight, target, _ = arguments((64,), 2000, torch.float16)
    bias = torch.zeros(2000, device=DEVICE).half().index_fill_(0, target.clamp(min=0), 9)
    assert_follows(
        lambda *args: sf.linear_cross_entropy(*args) * 2**14,
        lambda *args: plain(*args) * 2**14,
        [x, weight / 9, target, bias],
    )


def test_logits_far_below_the_padding_s_zero():
    x, weight, target, bias = arguments((6,), 13)
    tensors = [x, weight, target, bias - 200]
    got, expected = (results(f, tensors) for f in (sf.linear_cross_entropy, plain))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)


def test_a_class_may_be_masked():
    x, weight, target, bias = arguments((6,), 2100)
    bias[:2050] = -torch.inf
    tensors = [x, weight, target.clamp(min=2050), bias]
    torch.testing.assert_close(results(sf.linear_cross_entropy, tensors), results(plain, tensors))


@pytest.mark.parametrize("tokens", [0, 5])
def test_nothing_to_learn_gives_zeros(tokens):
    x, weight, target, bias = arguments((tokens,), 9)
    got = results(sf.linear_cross_entropy, [x, weight, target.fill_(-100), bias])
    assert not any(t.any() for t in got)


@pytest.mark.parametrize("wrong", [-1, 9, 1 << 40])
def test_a_target_that_is_no_class_gives_nan(wrong):
    x, weight, target, _ = arguments((4,), 9)
    target[2] = wrong
    loss, dx, _ = results(partial(sf.linear_cross_entropy, reduction="none"), [x, weight, target])
    assert loss.isnan().tolist() == dx.isnan().any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(layout):
    tensors = [LAYOUTS[layout](t) for t in arguments((2, 3), 9)]
    torch.testing.assert_close(results(sf.linear_cross_entropy, tensors), results(plain, tensors))


def test_autocast_keeps_the_gradients_in_fp32():
    tensors = arguments((7,), 40)
    got, expected = (
        results(torch.autocast(DEVICE.type, torch.bfloat16)(f), tensors)
        for f in (sf.linear_cross_entropy, plain)
    )
    torch.testing.assert_close(got, expected, rtol=0.02, atol=0.005)


def test_a_second_backward_pass_and_a_frozen_weight():
    x, weight, target, _ = arguments((7,), 40)
    loss = sf.linear_cross_entropy(x.requires_grad_(), weight, target)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    assert_identical(first, second)
    torch.testing.assert_close(first, torch.autograd.grad(plain(x, weight, target), x))


@pytest.mark.uninterpreted
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compile_with_dynamic_shapes(reduction):
    torch.compiler.reset()
    ours = partial(sf.linear_cross_entropy, reduction=reduction)
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend=BACKEND)
    for shape, stance in [((3, 5), "default"), ((4, 7), "fail_on_recompile")]:
        tensors = arguments(shape, 40)
        with torch.compiler.set_stance(stance):
            got = results(compiled, tensors)
        torch.testing.assert_close(got, results(ours, tensors))


@pytest.mark.gpu
def test_cuda_graphs():
    tensors = arguments((50,), 301, torch.bfloat16)
    expected, graph = results(sf.linear_cross_entropy, tensors), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = results(sf.linear_cross_entropy, tensors)
    graph.replay()
    assert_identical(got, expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a: dict(target=a["target"][:2]), ValueError, r"target must have shape \[4\]"),
        (lambda a: dict(target=a["target"].float()), TypeError, "int32 or int64"),
        (lambda a: dict(weight=a["weight"].T), ValueError, r"x must be \[..., 9\]"),
        (lambda a: dict(weight=a["weight"].half()), TypeError, "outside autocast"),
        (lambda a: dict(reduction="max"), ValueError, "reduction must be"),
        (lambda a: dict(label_smoothing=2), ValueError, "label_smoothing"),
    ],
)
def test_bad_input(change, error, message):
    given = dict(zip(("x", "weight", "target", "bias"), arguments((4,), 9), strict=True))
    with pytest.raises(error, match=message):
        sf.linear_cross_entropy(**given | change(given))

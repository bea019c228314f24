"""`amp_C` and `apex.optimizers`. Every setting differs from the others, so none can be swapped."""

import copy

import pytest
import torch
from support import DEVICE, assert_identical, randn
from torch.testing import assert_close

import steadfuse as sf

pytestmark = pytest.mark.uninterpreted

LR, BETAS, EPS, DECAY = 0.1, (0.8, 0.9), 0.01, 0.3
COMMON = dict(lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY)


def tensors(dtype=torch.float32):
    return [randn(5, 3, dtype=dtype), randn(70, dtype=dtype)]


def zeros(dtype=torch.float32):
    return [torch.zeros_like(t) for t in tensors(dtype)]


def one(value, dtype=torch.float32):
    return torch.tensor([value], dtype=dtype, device=DEVICE)


@pytest.fixture
def flag():
    return one(0, torch.int32)


@pytest.fixture
def call(load, flag):
    applier, amp_C = load("apex.multi_tensor_apply").multi_tensor_applier, load("amp_C")
    assert applier.available
    return lambda op, *args: applier(getattr(amp_C, f"multi_tensor_{op}"), flag, *args)


def assert_follows(step, make_optimizer):
    """`step(grads, params, number)` against an optimizer."""
    params = tensors()
    twins = [p.clone().requires_grad_() for p in params]
    optimizer = make_optimizer(twins)
    for number in (1, 2, 3):
        grads = tensors()
        for twin, grad in zip(twins, grads, strict=True):
            twin.grad = grad.clone()
        optimizer.step()
        step(grads, params, number)
    assert_close(params, twins)


def test_scale_and_axpby(call, flag):
    xs, ys, out = tensors(torch.bfloat16), tensors(), zeros()
    call("scale", [xs, out], 0.25)
    assert_close(out, [x.float() / 4 for x in xs])
    call("axpby", [xs, ys, out], 2.0, 3.0, -1)
    assert_close(out, [2 * x.float() + 3 * y for x, y in zip(xs, ys, strict=True)])
    ys[1][0] = torch.inf
    for checked, found in ((0, 0), (2, 0), (1, 1), (-1, 1)):
        flag.zero_()
        call("axpby", [xs, ys, out], 2.0, 3.0, checked)
        assert flag.item() == found
    with pytest.raises(ValueError, match="must hold 2 lists, got 1"):
        call("scale", [xs], 0.25)


def test_norms(call, flag):
    xs, out = [x.requires_grad_() for x in tensors()], zeros()
    each = torch.stack([x.norm() for x in xs]).detach()
    total = each.norm().view(1)
    assert_close(call("l2norm", [xs], False), (total, each[:0]))
    assert not call("l2norm", [xs])[0].requires_grad
    assert_close(call("unscale_l2norm", [xs], one(0.5), True), (total / 2, each / 2))
    assert_close(call("l2norm_scale", [xs, out], 0.5, True), (total, each))
    assert_close(out, [x / 2 for x in xs])
    assert flag.item() == 0
    call("l2norm", [[one(torch.nan)]], False)
    assert flag.item() == 1


@pytest.mark.parametrize(("mode", "twin"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_adam_ignores_the_flag(call, flag, mode, twin):
    m, v = zeros(), zeros()
    flag.fill_(1)
    assert_follows(
        lambda g, p, n: call("adam", [g, p, m, v], LR, *BETAS, EPS, n, mode, 1, DECAY),
        lambda params: twin(params, **COMMON),
    )


def test_capturable_adam_steps_the_masters_and_heeds_the_flag(call, flag):
    m, v, halves = zeros(), zeros(), zeros(torch.float16)

    def step(grads, masters, number):
        lists = [[4 * g for g in grads], halves, m, v, masters]
        numbers = one(LR), *BETAS, EPS, one(number, torch.int32), 1, 1, DECAY, one(0.25)
        for skipped in (1, 0):
            flag.fill_(skipped)
            call("adam_capturable_master", lists, *numbers)
        assert_identical(halves, [master.half() for master in masters])

    assert_follows(step, lambda params: torch.optim.AdamW(params, **COMMON))


def test_sgd(call):
    buffers, halves = zeros(), zeros(torch.float16)

    def step(grads, params, number):
        lists = [[2 * g for g in grads], params, buffers, halves]
        call("sgd", lists, DECAY, 0.9, 0.2, LR, False, number == 1, False, 0.5)
        assert_identical(halves, [param.half() for param in params])

    assert_follows(step, lambda params: torch.optim.SGD(params, LR, 0.9, 0.2, DECAY))


def test_adagrad(call):
    sums = zeros()
    assert_follows(
        lambda g, p, _: call("adagrad", [g, p, sums], LR, EPS, 0, DECAY),
        lambda params: torch.optim.Adagrad(params, LR, weight_decay=DECAY, eps=EPS),
    )


def test_lamb(call):
    m, v = zeros(), zeros()

    def step(grads, params, number):
        norm, _ = call("l2norm", [grads], False)
        call("lamb", [grads, params, m, v], LR, *BETAS, EPS, number, 1, DECAY, 0, 1, norm, 2.0)

    options = dict(COMMON, grad_averaging=False, max_grad_norm=2.0)
    assert_follows(step, lambda params: sf.optim.FusedLAMB(params, **options))


def test_novograd(call):
    m, norms = zeros(), torch.zeros(2, device=DEVICE)
    options = dict(COMMON, reg_inside_moment=True, init_zero=True)
    assert_follows(
        lambda g, p, n: call("novograd", [g, p, m], norms, LR, *BETAS, EPS, n, 1, DECAY, 1, 0, 2),
        lambda params: sf.optim.FusedNovoGrad(params, **options),
    )


@pytest.mark.parametrize("name", ["FusedAdam", "FusedLAMB"])
@pytest.mark.parametrize("lagging", [False, True])
def test_the_step_count_is_saved_in_the_group_and_resumes(load, name, lagging):
    def step(optimizer, count):
        for param in optimizer.param_groups[0]["params"][:count]:
            param.grad = param.detach().sin()
        optimizer.step()
        optimizer.zero_grad()

    make = getattr(load("apex.optimizers"), name)
    params = [p.requires_grad_() for p in tensors()]
    optimizer = make(params, **COMMON)
    step(optimizer, 2)
    step(optimizer, 1 if lagging else 2)
    saved, twins = copy.deepcopy((optimizer.state_dict(), params))
    assert saved["param_groups"][0]["step"] == 2
    assert ("step" in saved["state"][0]) == lagging
    resumed = make(twins)
    resumed.load_state_dict(saved)
    step(optimizer, 2)
    step(resumed, 2)
    assert_identical(twins, params)

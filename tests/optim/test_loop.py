"""The optimizers in a training loop: loss scaling, schedulers, graphs, and a user who meddles."""

import copy
import gc
import io
import weakref

import pytest
import torch
from support import DEVICE, assert_identical, randn
from training import every_optimizer, give_gradients, parameters, params_of, snapshot, train

from steadfuse import optim


def adamw(params, **keywords):
    return torch.optim.AdamW(params, weight_decay=0.0, **keywords)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("fused_check", [False, True])
@pytest.mark.parametrize("clip", [None, 1.0])
def test_grad_scaler(unscale_first, fused_check, clip):
    def run(optimizer, ours):
        scaler, history = torch.amp.GradScaler(DEVICE.type, 1024.0, growth_interval=2), []
        params = params_of(optimizer)
        for seed in range(5):
            give_gradients(params, seed, scaler.scale(torch.ones((), device=DEVICE)))
            if seed in (0, 3):
                params[2].grad[1, 1] = torch.inf
            if unscale_first or not ours:
                scaler.unscale_(optimizer)
                if clip:
                    (optim if ours else torch.nn.utils).clip_grad_norm_(params, clip)
            optimizer.step(grad_scaler=scaler) if ours and fused_check else scaler.step(optimizer)
            scaler.update()
            history.append((scaler.get_scale(), snapshot(optimizer)[0]))
        return history, snapshot(optimizer)[1]

    fused = optim.FusedAdam(parameters(), max_grad_norm=None if unscale_first else clip)
    got = run(fused, True)
    torch.testing.assert_close(
        got, run(adamw(parameters()), False), rtol=1e-5, atol=1e-7, check_device=False
    )
    assert got[1][0]["step"] == 3


@pytest.mark.parametrize("fused_check", [False, True])
def test_grad_scaler_with_fp16_parameters(fused_check):
    params, scaler = parameters(torch.float16), torch.amp.GradScaler(DEVICE.type, 1024.0)
    optimizer = optim.FusedAdam(params, master_weights=True, eps=1.0)  # Sees the scale
    give_gradients(params, 0, scaler.scale(torch.ones((), device=DEVICE)))
    optimizer.step(grad_scaler=scaler) if fused_check else scaler.step(optimizer)
    masters = [optimizer.state[p]["master_param"] for p in params]
    torch.testing.assert_close(masters, train(adamw(parameters(), eps=1.0), [0]))


def test_grad_scaler_with_decoupled_gradients():
    (param,) = params = parameters(shapes=[(2,)])
    optimizer = optim.FusedSGD(params, 1, use_decoupled_grad=True)
    param.data.zero_()
    for call in ("scaler.step", "unscale_", "fused"):
        scaler = torch.amp.GradScaler(DEVICE.type, 1024.0)
        param.decoupled_grad = scaler.scale(torch.ones_like(param))
        if call == "fused":
            optimizer.step(grad_scaler=scaler)
            continue
        if call == "unscale_":
            scaler.unscale_(optimizer)
        step = scaler.step if call == "scaler.step" else lambda o, s=scaler: o.step(grad_scaler=s)
        with pytest.raises(RuntimeError, match="does not see decoupled"):
            step(optimizer)
    assert param.tolist() == [-1, -1]


@pytest.mark.parametrize("lr", ["float", "tensor", "cpu tensor", "capturable"])
def test_schedulers(lr):
    def run(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for seed in range(5):
            train(optimizer, [seed])
            scheduler.step()
        return params_of(optimizer)

    value = {"tensor": torch.tensor(1.0, device=DEVICE), "cpu tensor": torch.tensor(1.0)}
    fused = optim.FusedAdam(parameters(), value.get(lr, 1.0), capturable=lr == "capturable")
    torch.testing.assert_close(run(fused), run(adamw(parameters())))


def test_a_closure_and_hooks():
    (param,) = params = parameters(shapes=[(5,)])
    optimizer, calls = optim.FusedSGD(params, 0.5), []
    optimizer.register_step_post_hook(lambda *_: calls.append(param.abs().sum().item()))

    def closure():
        loss = param.square().sum()
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) > 0
    assert calls == [0]


def move_state(optimizer):
    for state in optimizer.state.values():
        for key, value in state.items():
            state[key] = value.clone()


def swap_memory(optimizer):
    for param, state in optimizer.state.items():
        for tensor in (param, *state.values()):
            tensor.data = tensor.data.clone()


def transpose_in_place(optimizer):
    param = params_of(optimizer)[1]
    for tensor in (param, optimizer.state[param]["exp_avg"], optimizer.state[param]["exp_avg_sq"]):
        tensor.data = tensor.data.T


def share_a_count(optimizer):
    for state in optimizer.state.values():
        state["step"] = torch.tensor(7.0)


MEDDLING = {
    "moves state": move_state,
    "swaps memory": swap_memory,
    "transposes in place": transpose_in_place,
    "sets counts": share_a_count,
    "clears all": lambda o: o.state.clear(),
    "clears one": lambda o: o.state[params_of(o)[1]].clear(),
    "drops one": lambda o: o.state.pop(params_of(o)[0]),
    "zeroes a moment": lambda o: o.state[params_of(o)[1]]["exp_avg"].zero_(),
    "adds a group": lambda o: o.add_param_group({"params": parameters(shapes=[(3,)]), "lr": 0.5}),
    "adds a parameter": lambda o: o.param_groups[0]["params"].extend(parameters(shapes=[(3,)])),
    "removes a parameter": lambda o: o.param_groups[0]["params"].pop(0),
    "reverses them": lambda o: o.param_groups[0]["params"].reverse(),
}


@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_changes_between_steps_are_seen(meddle):
    def run(kind):
        optimizer = kind(parameters(shapes=[(4,), (3, 3)]), lr=0.1)
        train(optimizer, range(3))
        meddle(optimizer)
        params = train(optimizer, range(3, 5))
        return params, [{k: v.cpu() for k, v in optimizer.state[p].items()} for p in params]

    torch.testing.assert_close(run(optim.FusedAdam), run(adamw))


def moment(optimizer):
    return optimizer.state[params_of(optimizer)[0]]["exp_avg"]


def renew(tensor):
    tensor.data = torch.ones_like(tensor)


def reallocate(storage):
    size = storage.nbytes()
    storage.resize_(64 * size).fill_(0)


@pytest.mark.parametrize(
    ("hold", "change"),
    [
        (lambda o: o.state, lambda state: state.clear()),
        (lambda o: o.state[params_of(o)[0]], lambda state: state.clear()),
        (lambda o: o.state[params_of(o)[0]]["step"], renew),
        (lambda o: o.state_dict(), lambda saved: renew(saved["state"][0]["exp_avg"])),
        (moment, renew),
        (lambda o: weakref.ref(moment(o)), lambda reference: renew(reference())),
        (lambda o: moment(o)[1:], lambda view: renew(view._base)),
        (lambda o: moment(o).data, lambda alias: reallocate(alias.untyped_storage())),
        (lambda o: moment(o).untyped_storage(), reallocate),
    ],
    ids=["all", "entry", "count", "state dict", "tensor", "weak", "view", "alias", "storage"],
)
def test_a_change_through_an_old_reference_is_seen(hold, change):
    def run(kind):
        optimizer = kind(parameters(shapes=[(4,), (3, 3)]), lr=0.1)
        train(optimizer, [0])
        held = hold(optimizer)
        train(optimizer, range(1, 4))
        change(held)
        return train(optimizer, [4])

    torch.testing.assert_close(run(optim.FusedAdam), run(adamw))


@every_optimizer
@pytest.mark.kernels
def test_state_that_nobody_holds_is_not_checked(make):
    optimizer = make(parameters(torch.bfloat16), master_weights=True)
    for _ in range(2):
        train(optimizer, range(2))
        assert optimizer._store.sealed
        torch.save(optimizer.state_dict(), io.BytesIO())
        assert not optimizer._store.sealed
        gc.collect()  # In PyTorch 2.8, saving leaves a cycle that holds the state's memory.


@pytest.mark.gpu
@pytest.mark.parametrize("make", [optim.FusedAdam, optim.FusedLAMB])
def test_extra_memory_is_under_a_hundredth_of_the_parameters(make):
    params = parameters(torch.bfloat16, [(1024, 1024), (1024,)] * 20)
    give_gradients(params, 0)
    torch.cuda.reset_peak_memory_stats()
    before, size = torch.cuda.memory_stats(), sum(p.nbytes for p in params)
    make(params, max_grad_norm=1.0).step()
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    assert 4 * size < peak - before["requested_bytes.all.current"] < 4.01 * size  # Two moments


def test_gradients_and_replaced_state_are_freed():
    optimizer = optim.FusedAdam(parameters(), max_grad_norm=1.0)
    params = train(optimizer, range(2))
    references = [weakref.ref(t) for t in (params[0].grad, optimizer.state[params[0]]["exp_avg"])]
    optimizer.zero_grad()
    move_state(optimizer)
    assert [reference() for reference in references] == [None, None]


def test_offloading():
    optimizer, twin = optim.FusedAdam(parameters()), optim.FusedAdam(parameters())
    params = train(optimizer, range(2))
    state = optimizer.state[params[2]]
    with pytest.raises(RuntimeError, match="not resizable"):  # It is part of a vector.
        state["step"].untyped_storage().resize_(0)
    moment = state["exp_avg"]
    state["exp_avg"] = moment.to("meta")
    train(optimizer, [2], idle=lambda _: [2])
    state["exp_avg"] = moment
    train(optimizer, [3])
    train(twin, range(4), idle=lambda seed: [2] * (seed == 2))
    assert_identical(snapshot(optimizer), snapshot(twin))


def test_a_frozen_parameter_gets_no_state():
    optimizer = optim.FusedAdam(parameters())
    optimizer.step()
    assert not optimizer.state
    params = train(optimizer, range(2), idle=lambda _: [2])
    assert [p in optimizer.state for p in params] == [True, True, False, True, True]


@every_optimizer
def test_a_deep_copy_trains_as_the_original(make):
    optimizer = make(parameters(torch.bfloat16), master_weights=True, max_grad_norm=0.5)
    train(optimizer, range(2))
    twin = copy.deepcopy(optimizer)
    for each in (optimizer, twin):
        train(each, range(2, 4))
    assert_identical(snapshot(twin), snapshot(optimizer))


@pytest.mark.uninterpreted
def test_a_step_inside_a_compiled_function():
    optimizer = optim.FusedAdam(parameters())
    step = torch.compile(lambda: optimizer.step(), backend="aot_eager")
    for seed in range(3):
        give_gradients(params_of(optimizer), seed)
        step()
    assert_identical(params_of(optimizer), train(optim.FusedAdam(parameters()), range(3)))


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lr": -1.0}, "lr must be at least 0, got -1.0"),
        ({"betas": (0.9, 1.5)}, "betas must be"),
        ({"amsgrad": True}, "do not support amsgrad=True"),
        ({"max_grad_norm": 0}, "max_grad_norm must be above 0"),
        ({"exp_avg_dtype": torch.float16}, "exp_avg_dtype must be .* got torch.float16"),
        ({"store_param_remainders": True}, "needs master_weights=True"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(ValueError, match=message):
        optim.FusedAdam(parameters(), **keywords)


@pytest.mark.uninterpreted
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (
            lambda p, _: setattr(p, "grad", p.grad.to_sparse()),
            TypeError,
            "the gradient of the parameter bias must be a dense tensor",
        ),
        (
            lambda _, state: state.update(exp_avg=randn(3)),
            ValueError,
            r"exp_avg of the parameter bias has shape \[3\]",
        ),
        (
            lambda _, state: state.update(exp_avg=state["exp_avg_sq"]),
            ValueError,
            "exp_avg of the parameter bias and exp_avg_sq of the parameter bias are both written",
        ),
        (
            lambda p, _: setattr(p, "data", p.data.double()),
            TypeError,
            "the parameter bias must be .* got torch.float64",
        ),
    ],
)
def test_a_refused_step_changes_nothing(spoil, error, message):
    weight, bias = parameters(shapes=[(3, 3), (4,)])
    optimizer = optim.FusedAdam([{"params": [("weight", weight)]}, {"params": [("bias", bias)]}])
    train(optimizer, range(2))
    spoil(bias, optimizer.state[bias])
    before = snapshot(optimizer)
    for _ in range(2):
        with pytest.raises(error, match=message):
            optimizer.step()
    assert_identical(snapshot(optimizer), before)


def scheduled(make):
    optimizer = make(parameters(), capturable=True, max_grad_norm=5.0)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@every_optimizer
@pytest.mark.gpu
@pytest.mark.parametrize("warm_up", [0, 1], ids=["initialised", "warmed up"])
def test_five_replays_of_a_graph_are_five_steps(make, warm_up):
    """A capture also fails on any synchronisation with the host."""
    (eager, eager_schedule), (graphed, schedule) = scheduled(make), scheduled(make)
    graphed.initialize_state()
    train(eager, range(warm_up))
    params = train(graphed, range(warm_up))
    inputs = [torch.zeros_like(p) for p in params]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for param, values in zip(params, inputs, strict=True):
            param.grad = values.clone()  # At an address that only the graph knows
        graphed.step()
    for seed in range(1, 6):
        torch._foreach_copy_(inputs, [p.grad for p in train(eager, [seed])])
        graph.replay()
        if seed == 2:  # An eager step in between, with one more parameter, disturbs nothing.
            for each in (eager, graphed):
                each.param_groups[0]["params"].extend(parameters(shapes=[(3,)]))
                train(each, [9])
                each.state.pop(each.param_groups[0]["params"].pop())
        eager_schedule.step()
        schedule.step()
    torch.testing.assert_close(snapshot(graphed), snapshot(eager), rtol=1e-5, atol=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize(("ready", "message"), [(False, "initialize_state"), (True, "capturable")])
def test_a_capture_that_would_go_wrong_is_refused(ready, message):
    optimizer = optim.FusedAdam(parameters())
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    give_gradients(train(optimizer, range(ready)), 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert len(optimizer.state_dict()["state"].get(0, ())) == 3 * ready


@every_optimizer
@pytest.mark.gpu
def test_no_step_waits_for_the_gpu(make):
    params = parameters(torch.bfloat16)
    optimizer = make(params, max_grad_norm=1.0, master_weights=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for idle in (0, 2, None, 4):
            for i, param in enumerate(params):
                param.grad = None if i == idle else torch.ones_like(param)
            optim.clip_grad_norm_(params, 2.0)
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [optimizer.state[p]["step"].item() for p in params] == [3, 4, 3, 4, 3]

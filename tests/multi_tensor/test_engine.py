"""The table between calls, and the ops beside the rest of PyTorch."""

import concurrent.futures
import weakref

import numpy
import pytest
import torch
from calls import OPS, copies, every_op
from support import BACKEND, DEVICE, PlannedCalls, assert_identical, randn
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from steadfuse import multi_tensor as mt
from steadfuse.ops.multi_tensor import checks, column, upload
from steadfuse.ops.multi_tensor.geometry import Geometry
from steadfuse.optim import FusedLAMB, clip_grad_norm_

SHAPES = ([40], [3, 5])


def outcome(op, lists, call=None):
    lists = copies(lists)
    return lists, (call or op.call)(*lists)


def test_dense_tensors_of_one_layout_need_no_index_arithmetic():
    tensors = [
        randn(4, 6),
        randn(4, 6).T,
        randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        randn(2, 3, 4, 5, 6).contiguous(memory_format=torch.channels_last_3d),
        randn(4, 6)[:1, None],
    ]
    layouts = list(map(checks.describe, tensors))
    assert [dims for _, dims in Geometry({"x": layouts, "w": layouts}).kinds] == [0]


@pytest.mark.kernels
def test_only_addresses_that_changed_are_uploaded(monkeypatch):
    grads, params = [randn(7), randn(11), randn(13)], [randn(7), randn(11), randn(13)]
    mt.sgd(grads, params, lr=1)
    sent, copy = [], upload.copy
    monkeypatch.setattr(upload, "copy", lambda to, w: (sent.append(w.tolist()), copy(to, w))[1])
    mt.sgd(grads, params, lr=1)
    assert sent == []
    fresh = [p.clone() for p in params]
    mt.sgd(fresh, params, lr=1)
    assert sent == [[g.data_ptr() for g in fresh]]
    assert not any(p.any() for p in params)


@pytest.mark.parametrize("guarded", [True, False])
def test_a_new_layout_at_an_old_address(guarded, monkeypatch):
    if not guarded:
        monkeypatch.setattr(column, "_guard", lambda _: column._never)
    x, out = randn(4, 4, dtype=torch.bfloat16).clamp(-2, 2), randn(4, 4)
    for view in (x, x.T, x.view(torch.float16), x[:1].expand(4, 4), x):
        mt.scale([view], [out], 2)
        assert_identical(out, view.float() * 2)
    assert mt.l2norm([x]) > mt.l2norm([x[:2]])


def test_this_pytorch_has_the_quick_guard():
    x = randn(2, 2)
    matches = column._guard([x])
    assert [matches(t) for t in (x + 1, x.T, x.half(), x[:1], None)] == [True] + [False] * 4


@every_op
def test_versions_are_bumped_where_written_and_nothing_is_kept(op):
    lists = op.make(*SHAPES)
    op.call(*lists)
    assert [all(t._version for t in ts) for ts in lists] == [r.isupper() for r in op.roles]
    references = [weakref.ref(t) for tensors in lists for t in tensors]
    del lists
    assert not any(reference() is not None for reference in references)


@every_op
def test_modes_do_not_change_the_result(op):
    lists = op.make([19], [2, 7])
    with torch.inference_mode():
        first = outcome(op, lists)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_identical(outcome(op, lists), first)
    assert_identical(outcome(op, lists), first)


@every_op
def test_meta_and_fake_tensors(op):
    lists = op.make(*SHAPES)
    mode = FakeTensorMode()
    for convert in (lambda t: t.to("meta"), mode.from_tensor):
        converted = [list(map(convert, tensors)) for tensors in lists]
        with mode if converted[0][0].device == DEVICE else torch.no_grad():
            result = op.call(*converted)
        assert result is None or [t.shape for t in result] == [(), (2,)]


@every_op
@pytest.mark.uninterpreted
def test_compile_with_dynamic_shapes(op):
    torch.compiler.reset()

    def call(*lists):
        flag = torch.zeros(1, dtype=torch.int32, device=DEVICE)
        result = op.call(*lists, overflow=flag)
        return result, flag, [t * 2 for t in lists[-1]]  # The graph must see the writes.

    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=BACKEND)
    for n, stance in [(24, "default"), (37, "fail_on_recompile")]:
        lists = op.make([n], [3, n + 1])
        with torch.compiler.set_stance(stance):
            got = outcome(op, lists, compiled)
        torch.testing.assert_close(got, outcome(op, lists, call))


@pytest.mark.uninterpreted
def test_opcheck_on_every_op():
    seen = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "steadfuse":
                seen[op] = args
            return op(*args, **(kwargs or {}))

    flag = torch.zeros(1, dtype=torch.int32, device=DEVICE)
    param = randn(3)
    param.grad = randn(3)
    with Recorder():
        for op in OPS:
            op.call(*op.make(*SHAPES), overflow=flag)
        OPS[-1].call(*OPS[-1].make(*SHAPES), norm_type=0)
        clip_grad_norm_(param, 0.5)
        mt.update_scale_hysteresis(randn(1), flag.clone(), flag.clone(), randn(1), 2, 0.5, 3, 1)
    defined = {name for name in dir(torch.ops.steadfuse) if "multi_tensor" in name}
    assert {op.name().partition("::")[2] for op in seen} == {n for n in defined if "walk" not in n}
    for op, args in seen.items():
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.gpu
def test_both_executors_agree():
    """An optimizer's step shows its ops to a dispatch mode, where those on lists hide them."""
    param = randn(20_000)
    param.grad = randn(20_000)
    optimizer = FusedLAMB([param], lr=0.0, betas=(0.0, 0.0))  # A second run then repeats the first.
    with PlannedCalls() as recorder:
        optimizer.step()
    assert len(recorder.calls) == 4
    for planner, args in recorder.calls:
        native = getattr(torch.ops.steadfuse, planner.signature.name).eager(*args)
        assert_identical(planner.run_in_python(*args), native)


@every_op
@pytest.mark.gpu
def test_a_side_stream_and_the_default_one_share_no_table(op):
    lists, others = op.make(*SHAPES), op.make(*SHAPES)
    expected = outcome(op, lists), outcome(op, others)
    late = [[torch.zeros_like(t) for t in tensors] for tensors in lists]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for target, source in zip(late, lists, strict=True):
            torch._foreach_copy_(target, source)
        got = late, op.call(*late)
    meanwhile = outcome(op, others)
    torch.cuda.synchronize()
    assert_identical((got, meanwhile), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 8192, 8193], ids=["few", "staged at most", "pinned"])
def test_uploads_do_not_wait_for_the_gpu(count):
    lists = [randn(count, 4).unbind() for _ in range(8)]
    expected = torch.stack([torch.cat(tensors).norm() for tensors in lists])
    torch.cuda._sleep(200_000_000)
    for tensors in lists:  # Compiles, and fills PyTorch's cache of pinned memory
        mt.l2norm(tensors)
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    slept = torch.cuda.current_stream().record_event()
    norms = [mt.l2norm(tensors) for tensors in lists]
    assert not slept.query()
    torch.testing.assert_close(torch.stack(norms), expected)


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("n", [40, 56], ids=["seen", "planned during capture"])
def test_cuda_graphs(op, n):
    """A capture also fails on any synchronisation with the host."""
    op.call(*op.make(*SHAPES))
    lists, fresh = op.make([n], [3, 5]), op.make([n], [3, 5])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = op.call(*lists)
    expected = outcome(op, fresh)  # Gives the cached table other addresses.
    for old, new in zip(lists, fresh, strict=True):
        torch._foreach_copy_(old, new)
    graph.replay()
    assert_identical((lists, result), expected)


@pytest.mark.kernels
def test_a_table_can_travel_as_kernel_arguments():
    words = numpy.arange(-5, 500, dtype=numpy.int64) * 2**40 - 1
    assert upload.by_arguments(words, DEVICE).tolist() == words.tolist()


@pytest.mark.uninterpreted
def test_threads_with_lists_of_one_layout():
    lists = [[randn(30), randn(4)] for _ in range(200)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(mt.l2norm, lists))
    assert_identical(got, list(map(mt.l2norm, lists)))

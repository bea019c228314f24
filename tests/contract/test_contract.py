"""The rules that every op follows."""

import concurrent.futures

import pytest
import torch
from subjects import SUBJECTS, ops
from support import BACKEND, DEVICE, LAYOUTS, PlannedCalls, assert_identical, like
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from steadfuse.runtime import compiler
from steadfuse.runtime.platform import H100
from steadfuse.runtime.registry import OPS

every_op = pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: subject.name)
but_layers = pytest.mark.parametrize(
    "subject", [subject for subject in SUBJECTS if not subject.layer], ids=lambda s: s.name
)


def results(call, tensors, make_gradient=like):
    """The output, then the gradient of each floating-point argument."""
    tensors = [t.detach().requires_grad_(t.is_floating_point()) for t in tensors]
    output = call(*tensors)
    leaves = [t for t in tensors if t.requires_grad]
    return [output.detach(), *torch.autograd.grad(output, leaves, make_gradient(output))]


def planned_calls(subject, batch=2, n=24):
    with PlannedCalls() as recorder:
        results(subject.call, subject.make(batch, n))
    return recorder.calls


def test_every_op_has_joined():
    assert set(OPS.composites) <= {subject.name for subject in SUBJECTS}
    reached = {planner for subject in SUBJECTS for planner, _ in planned_calls(subject)}
    # Ops on lists write in place, so tests/multi_tensor holds them to a contract of their own.
    others = {name for name in OPS.planners if "multi_tensor" not in name}
    # These are reached only by way of a vendor or of packed views, in tests/attention.
    others -= {"_add_sink", "_sink_gradient", "_attention_backward_into"}
    others -= {"_quantize", "_dequantize", "_swizzle", "_swizzle_list"}  # In tests/quant
    others -= {"_grouped_outer_into"}  # In tests/grouped
    others -= {
        "_norm_quantize",
        "_swiglu_quantize",
        "_cross_entropy",
        "_cross_entropy_scaled",
    }  # In tests/layers
    assert reached == {OPS.planners[name] for name in others}


@every_op
@pytest.mark.parametrize("n", [24, 131])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_result_of_a_contiguous_copy(subject, layout, n):
    arrange = LAYOUTS[layout]
    tensors = [arrange(t) for t in subject.make(2, n)]
    got = results(subject.call, tensors, lambda y: arrange(like(y)))
    copies = [t.clone(memory_format=torch.contiguous_format) for t in tensors]
    expected = results(subject.call, copies, lambda y: arrange(like(y)).contiguous())
    assert got[0].is_contiguous()
    torch.testing.assert_close(got, expected)  # Narrower loads may add in another order.


@every_op
@pytest.mark.parametrize(("batch", "n"), [(0, 8), (2, 0), (0, 0)])
def test_empty(subject, batch, n):
    tensors = subject.make(batch, n)
    output, *gradients = results(subject.call, tensors)
    assert output.numel() == 0
    assert [g.shape for g in gradients] == [t.shape for t in tensors if t.is_floating_point()]
    assert not any(g.any() for g in gradients)


@every_op
def test_nothing_is_written_and_a_second_run_is_identical(subject):
    tensors = subject.make(2, 131)
    tensors.append(like(subject.call(*tensors)))
    copies = [t.clone() for t in tensors]
    first, second = (results(subject.call, tensors[:-1], lambda _: tensors[-1]) for _ in range(2))
    assert_identical(first, second)
    assert_identical(tensors, copies)
    assert not any(t._version for t in tensors)


@every_op
def test_modes_do_not_change_the_result(subject):
    tensors = subject.make(2, 24)
    expected = results(subject.call, tensors)
    for mode in (torch.no_grad(), torch.inference_mode()):
        with mode:
            assert_identical(subject.call(*tensors), expected[0])
    for dtype in [torch.bfloat16] if subject.layer else [torch.float16, torch.bfloat16]:
        with torch.autocast(DEVICE.type, dtype):
            assert_identical(results(subject.call, tensors), expected)


@every_op
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(subject, reentrant):
    tensors = [t.requires_grad_(t.is_floating_point()) for t in subject.make(2, 24)]
    output = checkpoint(subject.call, *tensors, use_reentrant=reentrant)
    output.backward(like(output))
    got = [output.detach(), *(t.grad for t in tensors if t.requires_grad)]
    assert_identical(got, results(subject.call, tensors))


@every_op
def test_meta_tensors(subject):
    tensors = subject.make(2, 24)
    got = results(subject.call, [t.to("meta") for t in tensors])
    expected = results(subject.call, tensors)
    assert [(t.shape, t.dtype) for t in got] == [(t.shape, t.dtype) for t in expected]


@every_op
@pytest.mark.uninterpreted
def test_compile_with_dynamic_shapes(subject):
    torch.compiler.reset()
    compiled = torch.compile(subject.call, fullgraph=True, dynamic=True, backend=BACKEND)
    for batch, n, stance in [(3, 24, "default"), (4, 37, "fail_on_recompile")]:
        tensors = subject.make(batch, n)
        with torch.compiler.set_stance(stance):
            got = results(compiled, tensors)
        torch.testing.assert_close(got, results(subject.call, tensors))


TRACERS = {
    "export": lambda *call: torch.export.export(*call).module(),
    "decomposed": lambda *call: torch.export.export(*call).run_decompositions().module(),
    "make_fx": lambda model, tensors: make_fx(model)(*tensors),
}
if hasattr(torch.jit, "trace"):  # Gone in PyTorch 2.16
    TRACERS["jit"] = torch.jit.trace


@but_layers
@pytest.mark.uninterpreted
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_recorded_graph_keeps_its_gradients(subject, tracer):
    class Model(torch.nn.Module):
        def forward(self, *tensors):
            return subject.call(*tensors)

    tensors = subject.make(2, 24)
    recorded = TRACERS[tracer](Model(), tuple(tensors))
    assert_identical(results(recorded, tensors), results(subject.call, tensors))


@but_layers
@pytest.mark.uninterpreted
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_and_functionalize(subject):
    tensors = subject.make(2, 24)
    expected = subject.call(*tensors)
    assert_identical(torch.func.functionalize(subject.call)(*tensors), expected)
    assert_identical(torch.vmap(subject.call)(*(torch.stack([t, t]) for t in tensors))[1], expected)


@every_op
@pytest.mark.uninterpreted
def test_opcheck(subject):
    seen = []

    class PublicCalls(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            if op is getattr(ops, subject.name, None):
                seen.append((op.default, args))
            return op(*args, **(kwargs or {}))

    with PublicCalls():
        subject.call(*(t.requires_grad_(t.is_floating_point()) for t in subject.make(2, 24)))
    for planner, args in planned_calls(subject):
        args = tuple(a.detach() if isinstance(a, torch.Tensor) else a for a in args)
        seen.append((getattr(ops, planner.signature.name).default, args))
    for op, args in seen:
        assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@every_op
@pytest.mark.compiler
def test_new_sizes_compile_nothing(subject):
    """Within a size class, a launch has two variants: for rows of whole vectors, and for others."""
    variants, launches = set(), 0
    for batch, n in [(1, 265), (2, 264), (3, 272), (16, 273), (5, 300), (1, 320)]:
        calls = planned_calls(subject, batch, n)
        plans = [p.plan(p.signature.describe(args), lambda _: H100) for p, args in calls]
        launches = sum(len(plan.launches) for plan in plans)
        variants |= {compiler.specialise(step)[0] for plan in plans for step in plan.launches}
    assert 0 < len(variants) <= 2 * launches


@every_op
@pytest.mark.gpu
def test_both_executors_agree(subject):
    for planner, args in planned_calls(subject, n=131):
        with torch.no_grad():
            native = getattr(ops, planner.signature.name).eager(*args)
            assert_identical(planner.run_in_python(*args), native)


@every_op
@pytest.mark.gpu
def test_a_side_stream(subject):
    tensors = subject.make(2, 131)
    expected = results(subject.call, tensors)
    late = [torch.zeros_like(t) for t in tensors]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        torch._foreach_copy_(late, tensors)
        got = results(subject.call, late)
    torch.cuda.synchronize()
    assert_identical(got, expected)


@every_op
@pytest.mark.gpu
@pytest.mark.parametrize("n", [131, 139], ids=["seen", "planned during capture"])
def test_cuda_graphs(subject, n):
    """A capture also fails on any synchronisation with the host."""
    results(subject.call, subject.make(2, 131))
    tensors = subject.make(2, n)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = results(subject.call, tensors)
    for old, new in zip(tensors, subject.make(2, n), strict=True):
        old.copy_(new)
    graph.replay()
    assert_identical(got, results(subject.call, tensors))


@every_op
@pytest.mark.uninterpreted
def test_new_threads(subject):
    inputs = [subject.make(2, n) for n in range(30, 38)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        got = list(pool.map(lambda tensors: subject.call(*tensors), inputs))
    assert_identical(got, [subject.call(*tensors) for tensors in inputs])


@every_op
@pytest.mark.gpu
def test_a_gpu_that_is_not_current(subject):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    tensors = subject.make(2, 131)
    got = results(subject.call, [t.to("cuda:1") for t in tensors])
    assert torch.cuda.current_device() == 0
    assert_identical([t.to(DEVICE) for t in got], results(subject.call, tensors))

"""The rules that every op follows, for the casts and for `Linear`."""

import pytest
import torch
from layers import layer, step
from quantities import RECIPES, assert_same_bits, assert_same_tensors, tensors_of
from support import (
    BACKEND,
    DEVICE,
    LAYOUTS,
    TARGETS,
    PlannedCalls,
    assert_identical,
    compile_call,
    like,
    randn,
)
from torch.utils.checkpoint import checkpoint

from steadfuse import quant
from steadfuse.ops.quant.kinds import NAMES
from steadfuse.ops.quant.storage import Cast
from steadfuse.runtime import compiler
from steadfuse.runtime.platform import H100, Gpu

every_recipe = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
BF16 = torch.bfloat16


def everything(recipe, x, splits=None):
    """Calls every op that the recipe has, and gives all results."""
    options = dict(role="gradient", columnwise=True, bias_gradient=True, splits=splits)
    if isinstance(recipe, quant.DelayedScaling):
        options["amax"] = torch.ones(1 if splits is None else len(splits), device=x.device)
    quantized = quant.quantize(x, recipe, **options)
    if isinstance(recipe, quant.MXFP8):
        quantized = quant.unswizzle_scales(quant.swizzle_scales(quantized))
    usages = [quantized.data, quantized.columnwise_data]
    back = [quantized.dequantize(), quantized.dequantize(columnwise=True)]
    return [*(data.float() for data in usages), quantized.bias_gradient, *back]


def calls_of(recipe, rows=150, grouped=True):
    x = randn(rows, 72, dtype=BF16)
    with PlannedCalls() as recorder:
        everything(recipe, x)
        quant.quantize(x, recipe, role="weight", swizzle=isinstance(recipe, quant.MXFP8))
        if grouped:
            everything(recipe, x, torch.tensor([3, 0, 130], device=DEVICE))
    return recorder.calls


@every_recipe
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(recipe, layout):
    x, dy = (LAYOUTS[layout](randn(20, n, dtype=BF16)) for n in (48, 40))
    copies = [x.contiguous().clone(), dy.contiguous().clone()]
    module = layer(recipe)
    module.weight.data, module.bias.data = map(
        LAYOUTS[layout], (module.weight.data, module.bias.data)
    )
    other = layer(recipe)
    other.load_state_dict(module.state_dict())
    torch.testing.assert_close(step(module, x, dy=dy), step(other, copies[0], dy=copies[1]))
    assert_identical([x, dy], copies)


@every_recipe
def test_a_large_transposed_input(recipe):
    x = randn(264, 256, dtype=BF16).T
    assert_same_tensors(quant.quantize(x, recipe), quant.quantize(x.contiguous(), recipe))


@every_recipe
@pytest.mark.parametrize("shape", [(0, 40), (5, 0), (0, 0)])
@pytest.mark.parametrize("splits", [None, [0, 0]])
def test_empty(recipe, shape, splits):
    *_, sums, rowwise, columnwise = everything(recipe, randn(*shape), splits)
    assert rowwise.shape == columnwise.shape == shape
    assert (sums.shape[-1], sums.any()) == (shape[1], False)


@every_recipe
def test_meta_tensors(recipe):
    x = randn(20, 48, dtype=BF16)
    got, expected = (
        tensors_of(quant.quantize(t, recipe, columnwise=True)) for t in (x.to("meta"), x)
    )
    got |= dict(enumerate(step(layer(recipe).to("meta"), x.to("meta"))))
    expected |= dict(enumerate(step(layer(recipe), x)))
    assert [(t.shape, t.dtype) for t in got.values()] == [
        (t.shape, t.dtype) for t in expected.values()
    ]


def test_a_gradient_is_refused_and_not_dropped():
    x = randn(4, 32).requires_grad_()
    with pytest.raises(NotImplementedError, match="no derivative"):
        (quant.quantize(x, quant.MXFP8()).dequantize() + x).sum().backward()


@every_recipe
@pytest.mark.uninterpreted
@pytest.mark.parametrize("grouped", [False, True])
def test_casts_compile_with_dynamic_shapes(recipe, grouped):
    torch.compiler.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True, backend=BACKEND)
    splits = torch.tensor([3, 0, 130], device=DEVICE) if grouped else None
    for rows, stance in [(150, "default"), (301, "fail_on_recompile")]:
        x = randn(rows, 272, dtype=BF16)
        with torch.compiler.set_stance(stance):
            assert_identical(compiled(recipe, x, splits), everything(recipe, x, splits))


@every_recipe
@pytest.mark.uninterpreted
@pytest.mark.parametrize("recomputed", [False, True])
def test_a_layer_compiles_with_dynamic_shapes(recipe, recomputed):
    if isinstance(recipe, quant.DelayedScaling) and torch.__version__ < (2, 9):
        pytest.skip("Dynamo mixes up the backward pass's tensors and sizes")
    torch.compiler.reset()
    plain, module = layer(recipe, n=48), layer(recipe, n=48)

    def twice(x):
        return module(checkpoint(module, x, use_reentrant=False) if recomputed else module(x))

    compiled = torch.compile(twice, fullgraph=True, dynamic=True, backend=BACKEND)
    for rows, stance in [(150, "default"), (301, "fail_on_recompile"), (256, "fail_on_recompile")]:
        x = randn(2, rows, 48, dtype=BF16)
        with torch.compiler.set_stance(stance):
            got = step(module, x, compiled)
        assert_identical(got, step(plain, x, lambda x: plain(plain(x))))
        assert_identical(module.state_dict(), plain.state_dict())


@pytest.mark.uninterpreted
@pytest.mark.parametrize("accumulate", [False, True])
def test_microbatches_under_compile(accumulate):
    torch.compiler.reset()
    layers = [layer(RECIPES["delayed"], fuse_wgrad_accumulation=accumulate) for _ in range(2)]
    layers[1].compile(backend=BACKEND, fullgraph=not accumulate)
    for module in layers:
        module.weight.main_grad = torch.zeros(40, 48, device=DEVICE)
    for first in (True, False, False, True):
        x = randn(20, 48, dtype=BF16)
        got = [
            [*step(m, x, lambda x, m=m, first=first: m(x, first)), m.weight.main_grad]
            for m in layers
        ]
        assert_identical(*got)
        for module in layers:
            module.weight.data.neg_()


@every_recipe
@pytest.mark.uninterpreted
def test_export_serves_inference_and_refuses_training(recipe):
    module, x = layer(recipe), randn(20, 48, dtype=BF16)
    y = torch.export.export(module, (x,)).module()(x)
    assert_identical(y, module(x))
    with pytest.raises(
        RuntimeError, match=r"no derivative|derivative .* not implemented|does not require grad"
    ):
        y.backward(like(y))


@every_recipe
@pytest.mark.uninterpreted
def test_opcheck(recipe):
    """Its check of the schema cannot compare FP8 tensors."""
    for planner, args in calls_of(recipe):
        op = getattr(torch.ops.steadfuse, planner.signature.name).default
        results = torch.library.opcheck(op, args, test_utils="test_faketensor")
        assert set(results.values()) == {"SUCCESS"}


@every_recipe
@pytest.mark.compiler
def test_new_token_counts_compile_nothing(recipe):
    def variants(*sizes):
        calls = [call for rows in sizes for call in calls_of(recipe, rows)]
        plans = [p.plan(p.signature.describe(args), lambda _: H100) for p, args in calls]
        return {compiler.specialise(launch)[0] for plan in plans for launch in plan.launches}

    assert variants(135, 200, 256, 1000, 1024) == variants(150, 160)


@every_recipe
@pytest.mark.compiler
@pytest.mark.parametrize(
    "gpu",
    [H100._replace(arch=89), *TARGETS[1:], Gpu("hip", "gfx950", 64, 256)],
    ids=lambda g: str(g.arch),
)
def test_compiles_for_each_gpu(monkeypatch, recipe, gpu):
    monkeypatch.setattr("steadfuse.ops.quant.ops.uses_fnuz", lambda _: gpu.arch == "gfx942")
    x = torch.empty(150, 80, dtype=BF16, device="meta")
    with PlannedCalls() as recorder:
        everything(recipe, x, torch.empty(3, dtype=torch.int64, device="meta"))
        quant.quantize(x, recipe, role="weight", swizzle=isinstance(recipe, quant.MXFP8))
        quant.swizzle_scales(torch.empty(5, 3, dtype=torch.uint8, device="meta"))
    for planner, args in recorder.calls:
        assert compile_call(gpu, planner.signature.name, *args)
    table = torch.empty(2, 8, dtype=torch.int64, device="meta")
    assert compile_call(gpu, "_swizzle_list", table, 1024, 2, False)


@pytest.mark.compiler
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("layout", ["dense", "strided", "padded", "unaligned"])
@pytest.mark.parametrize("kind", range(5), ids=NAMES)
def test_a_tile_reduces_rightly_however_it_is_read(kind, layout, dtype):
    """`compile_call` looks for the layouts that Triton gets wrong."""
    x = LAYOUTS.get(layout, torch.clone)(randn(150, 80, dtype=dtype))
    assert compile_call(H100, "_quantize", x, None, None, None, True, True, True, *Cast(kind, 0))


@pytest.mark.compiler
def test_a_gpu_without_fp8_is_refused():
    planner, args = calls_of(quant.MXFP8())[0]
    with pytest.raises(ValueError, match=r"FP8 needs a GPU from sm89, .* got sm80"):
        compile_call(TARGETS[0], planner.signature.name, *args)


@every_recipe
@pytest.mark.gpu
def test_both_executors_agree(recipe):
    for planner, args in calls_of(recipe):
        native = getattr(torch.ops.steadfuse, planner.signature.name).eager(*args)
        results = [native, planner.run_in_python(*args)]
        for pair in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
            assert_same_bits(*pair)


@every_recipe
@pytest.mark.gpu
def test_cuda_graphs_follow_new_inputs_splits_weights_and_scales(recipe):
    plain, module, x = layer(recipe), layer(recipe), randn(150, 48, dtype=BF16)
    splits = torch.tensor([3, 0, 130], device=DEVICE)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(module, x), step(plain, x), everything(recipe, x, splits)
    with torch.cuda.graph(graph, stream=side):
        got = step(module, x) + everything(recipe, x, splits)
    for size in (2, 5, 1):
        x.copy_(size * randn(150, 48))
        splits.copy_(splits.roll(1))
        for weight in (plain.weight, module.weight):
            weight.data.neg_()
        graph.replay()
        assert_identical(got, step(plain, x) + everything(recipe, x, splits))
        assert_identical(module.state_dict(), plain.state_dict())

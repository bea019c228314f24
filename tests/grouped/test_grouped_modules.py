"""The modules' parameters, state and options, and what the layers refuse."""

import copy
import io
import itertools

import experts_oracle as oracle
import pytest
import torch
from experts_oracle import on_device, relative_error
from support import BACKEND, DEVICE, assert_identical, like, randn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import steadfuse as sf
from steadfuse.ops.quant.recipes import NAMED

SPLITS = [9, 0, 14]
both_forms = pytest.mark.parametrize("single", [True, False], ids=["stacked", "per group"])


def linear(single=True, **options):
    return sf.nn.GroupedLinear(3, 24, 40, device=DEVICE, single_grouped_weight=single, **options)


def layer(**options):
    return sf.nn.MoE(3, 24, 32, True, DEVICE, **options)


def batch(tokens=20):
    return randn(tokens, 24), oracle.choices(tokens, 3, 2), randn(tokens, 2)


def step(module, x, *args, call=None, **options):
    """The output, the input's gradient and the parameters'."""
    x = x.detach().requires_grad_()
    y = (module if call is None else call)(x, *args, **options)
    module.zero_grad()
    y.backward(like(y))
    return [y.detach(), x.grad, *(p.grad for p in module.parameters())]


@pytest.mark.parametrize(("old", "new"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.uninterpreted
def test_checkpoints_load_across_the_two_forms(old, new):
    source, target = torch.nn.Sequential(linear(old)), torch.nn.Sequential(linear(new))
    names = ["weight", "bias"] if old else [f"{n}{i}" for n in ("weight", "bias") for i in range(3)]
    assert list(source[0].state_dict()) == names
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    target.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    x = randn(23, 24)
    assert_identical(step(target[0], x, SPLITS)[:2], step(source[0], x, SPLITS)[:2])


@both_forms
def test_a_checkpoint_of_more_groups_is_refused(single):
    larger = sf.nn.GroupedLinear(4, 24, 40, single_grouped_weight=not single)
    with pytest.raises(RuntimeError, match="weight"):
        linear(single).load_state_dict(larger.state_dict())


def test_a_parameter_for_each_group_has_its_own_memory_and_gradient():
    whole, each, x = linear(), linear(False), randn(23, 24)
    each.load_state_dict(whole.state_dict() | {"_extra_state": torch.empty(0)})
    assert all(p.untyped_storage().nbytes() == p.nbytes for p in each.parameters())
    y, dx, dw, db = step(whole, x, SPLITS)
    assert_identical(step(each, x, SPLITS), [y, dx, *dw, *db])


def _initialize_sharded(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    module = sf.nn.GroupedLinear(4, 8, 8, device="meta", init_method=torch.nn.init.orthogonal_)
    fully_shard(module, mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    torch.manual_seed(0)
    module.to_empty(device="cpu").reset_parameters()
    weight = module.weight.full_tensor().detach()
    torch.testing.assert_close(weight @ weight.mT, torch.eye(8).expand(4, 8, 8))
    assert len(weight.unique(dim=0)) == 4
    torch.distributed.destroy_process_group()


@pytest.mark.uninterpreted
def test_init_method_gets_each_group_under_fsdp(tmp_path):
    torch.multiprocessing.spawn(_initialize_sharded, (tmp_path,), nprocs=2)


@both_forms
@pytest.mark.parametrize("name", [None, pytest.param("current", marks=pytest.mark.uninterpreted)])
def test_main_grad(single, name):
    plain = layer(recipe=NAMED.get(name), single_grouped_weight=single, dtype=torch.bfloat16)
    fused = copy.deepcopy(plain)
    fused.fuse_wgrad_accumulation = True
    weights = {key: p for key, p in fused.named_parameters() if "weight" in key}
    for weight in weights.values():
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=torch.float32)
    x, *routing = batch()
    x = x.bfloat16().requires_grad_()
    expected = step(plain, x, *routing)
    for first in (True, False):
        assert_identical(step(fused, x, *routing, is_first_microbatch=first)[:2], expected[:2])
    torch.autograd.grad(fused(x, *routing).sum(), x)  # This asks for no weight's gradient.
    for key, weight in weights.items():
        assert weight.grad is None
        assert 0 < relative_error(weight.main_grad, 2 * plain.get_parameter(key).grad) < 0.004


@both_forms
def test_megatrons_hooks_get_a_gradient(single):
    module = linear(single, bias=False, fuse_wgrad_accumulation=True)
    for weight in module.parameters():
        weight.main_grad = torch.zeros_like(weight).mT.contiguous().mT
        weight.grad_added_to_main_grad, weight.zero_out_wgrad = False, True
    x = randn(23, 24)
    y, _, *dummies = step(module, x, SPLITS)
    assert all(p.grad_added_to_main_grad for p in module.parameters())
    assert not any(dummy.any() for dummy in dummies)
    last = module.weight.main_grad[2] if single else module.weight2.main_grad
    torch.testing.assert_close(last, like(y)[9:].T @ x[9:])


@pytest.mark.uninterpreted
def test_a_kept_weight_is_used_only_on_request():
    module, inputs = layer(recipe=NAMED["current"]), batch()
    before = module(*inputs, is_first_microbatch=True)
    module.fc2.weight.detach().neg_()
    assert_identical(module(*inputs, is_first_microbatch=False), before)
    assert relative_error(module(*inputs).detach(), before.detach()) > 0.1


@pytest.mark.parametrize("name", ["delayed", "block"])
@pytest.mark.uninterpreted
def test_saving_the_quantized_weight_changes_no_result(name):
    modules = [layer(recipe=NAMED[name], save_quantized_weight=save) for save in (False, True)]
    modules[1].load_state_dict(modules[0].state_dict())
    for inputs in (batch(), batch()):
        assert_identical(*(step(module, *inputs) for module in modules))


def test_delayed_scales_are_each_groups_own_and_resume():
    module, x = linear(recipe=NAMED["delayed"]), randn(23, 24)
    dy = like(step(module, x, SPLITS)[0])
    inputs, gradients = ([t[:9].abs().max(), 0, t[9:].abs().max()] for t in (x, dy))
    weights = module.weight.detach().abs().amax((1, 2))
    assert module.scaling.amax.tolist() == list(map(float, [*inputs, *weights, *gradients]))
    resumed = linear(False, recipe=NAMED["delayed"])
    resumed.load_state_dict(module.state_dict())
    expected = step(module, 3 * x, SPLITS)[0]
    assert_identical(step(resumed, 3 * x, SPLITS)[0], expected)
    assert relative_error(module(3 * x, SPLITS).detach(), expected) > 0.1  # That one was clipped.


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.uninterpreted
def test_recomputation_leaves_delayed_scales_alone(reentrant):
    module = layer(recipe=NAMED["delayed"])
    twin = copy.deepcopy(module)
    for inputs in (batch(), batch()):
        got = step(twin, *inputs, call=lambda *a: checkpoint(twin, *a, use_reentrant=reentrant))
        assert_identical(got, step(module, *inputs))
    assert_identical(twin.state_dict(), module.state_dict())


@pytest.mark.parametrize("trained", range(6))
@pytest.mark.uninterpreted
def test_any_one_gradient_alone(trained):
    tensors = [randn(20, 24), randn(20, 2), *oracle.expert_parameters(3, 24, 24, torch.float, True)]
    options = dict(index=oracle.choices(20, 3, 2), form=oracle.GPT_OSS, recipe=NAMED["current"])
    expected = oracle.results(lambda *t: oracle.fused_moe(*t, **options), tensors)
    got = oracle.results(
        lambda one: oracle.fused_moe(*tensors[:trained], one, *tensors[trained + 1 :], **options),
        [tensors[trained]],
    )
    assert_identical(got, [expected[0], expected[1 + trained]])


def test_an_unscaled_bias_and_no_scale():
    module, x, scale = sf.nn.GroupedMLP(1, 24, 32, True, DEVICE), randn(9, 24), randn(9, 1)
    inner = module(x, [9]) - module.fc2.bias
    module.scale_bias = False
    torch.testing.assert_close(module(x, [9], scale), scale * inner + module.fc2.bias)
    assert step(module, x, [9], scale)[-1].allclose(like(inner).sum(0), atol=1e-5)


@pytest.mark.uninterpreted
def test_autocast_keeps_the_parameters_dtype_for_their_gradients():
    module, inputs = layer(), batch()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        y, *gradients = step(module, *inputs)
    assert (y.dtype, {g.dtype for g in gradients}) == (torch.bfloat16, {torch.float32})
    assert max(map(relative_error, [y, *gradients], step(module, *inputs))) < 0.02


@pytest.mark.parametrize("name", [None, "current"])
@pytest.mark.uninterpreted
def test_of_the_activations_only_the_input_and_z_are_saved(name):
    module, saved = layer(recipe=NAMED.get(name)), []
    x, index, weights = batch(100)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t), lambda t: t):
        module(x.requires_grad_(), index, weights.requires_grad_())
    given = {t.data_ptr() for t in (x, *module.parameters())}
    assert [t.shape for t in saved if t.numel() > 200 and t.data_ptr() not in given] == [(200, 64)]


@pytest.mark.uninterpreted
@pytest.mark.parametrize(("name", "single"), [(None, False), ("delayed", True), ("current", True)])
def test_compile(name, single):
    module = layer(recipe=NAMED.get(name), single_grouped_weight=single, activation=oracle.GPT_OSS)
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, backend=BACKEND)
    for inputs in (batch(), batch()):
        torch.testing.assert_close(step(twin, *inputs, call=compiled), step(module, *inputs))
    assert_identical(twin.state_dict(), module.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, *NAMED])
def test_a_cuda_graph_replays_with_other_routing(name):
    module = layer(recipe=NAMED.get(name), dtype=torch.bfloat16)
    x, index, weights = batch(300)
    x, twin, graph = x.bfloat16(), copy.deepcopy(module), torch.cuda.CUDAGraph()
    step(copy.deepcopy(module), x, index, weights)
    with torch.cuda.graph(graph):
        got = step(module, x, index, weights)
    for choices in (torch.zeros_like(index), torch.randint_like(index, 4)):
        index.copy_(choices)
        graph.replay()
        assert_identical(got, step(twin, x, index, weights))


def moe_with(**changes):
    x, index, weights = batch()
    gate_up, down = oracle.expert_parameters(3, 24, 32, torch.float32)
    return sf.moe(**dict(x=x, index=index, weights=weights, gate_up=gate_up, down=down) | changes)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: linear()(randn(23, 25), SPLITS), ValueError, r"x must be \[\.\.\., 24\]"),
        (lambda: linear()(randn(22, 24), SPLITS), ValueError, "add up to at most 22"),
        (lambda: linear()(randn(23, 24), [9, 14]), ValueError, r"splits must have shape \[3\]"),
        (lambda: linear()(randn(23, 24), on_device([1.0] * 3)), TypeError, "int32 or int64"),
        (lambda: linear()(randn(23, 24), None), TypeError, "splits must be a tensor or a list"),
        (lambda: linear()(randn(23, 24).half(), SPLITS), TypeError, "outside autocast"),
        (lambda: sf.grouped_linear(randn(2, 3), randn(4, 3), [2]), ValueError, "weight must be"),
        (lambda: sf.nn.GroupedLinear(4097, 1, 1), ValueError, "groups .* 1 to 4096"),
        (lambda: sf.nn.MoE(4, 16, 8.0), ValueError, "ffn_hidden_size .* 8.0"),
        (lambda: sf.SwiGLU(interleave=3), ValueError, "power of two"),
        (lambda: layer(activation=sf.SwiGLU(interleave=64)), ValueError, "must divide the 32"),
        (lambda: moe_with(down=randn(3, 32, 24)), ValueError, r"pass their \.mT"),
        (lambda: moe_with(index=randn(20, 2)), TypeError, "index must be integers"),
        (lambda: moe_with(weights=randn(20, 3)), ValueError, "weights must have shape"),
        (lambda: moe_with(down_bias=randn(24)), ValueError, "down_bias must have shape"),
        (lambda: moe_with(recipe="fp8"), TypeError, "recipe must be"),
        (lambda: moe_with(activation="gelu"), TypeError, "activation must be"),
    ],
)
def test_refusals(call, error, words):
    with pytest.raises(error, match=words):
        call()

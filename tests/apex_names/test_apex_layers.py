"""The softmax modules, the weight's gradient and the norms, against plain PyTorch."""

import pytest
import torch
from support import DEVICE, FLOATS, assert_accurate, coin, like, randn
from torch.nn import functional as F
from torch.testing import assert_close

pytestmark = pytest.mark.uninterpreted


@pytest.mark.parametrize(
    "name", ["scaled", "scaled_masked", "generic_scaled_masked", "scaled_upper_triang_masked"]
)
def test_softmax(load, name):
    module, causal = load(f"{name}_softmax_cuda"), "triang" in name
    x = randn(*(6,) if causal else (2, 3), 20, 20).requires_grad_()
    masks = [coin(2, 1, 20, 20)] if "masked" in name and not causal else []
    hidden = masks[0] if masks else torch.full((20, 20), causal, device=DEVICE).triu(1)
    expected = (x * 0.3).masked_fill(hidden, -torch.inf).softmax(-1)
    scale = torch.tensor([0.3])[0]  # As Megatron passes it
    y = module.forward(x, *masks, scale)
    assert not y.requires_grad
    assert_close(y, expected)
    assert_close(module.backward(like(y), y, scale), torch.autograd.grad(expected, x, like(y))[0])


@pytest.mark.parametrize(
    ("dtype", "wide"), [(d, w) for d in FLOATS for w in (True, False) if w or d != torch.float32]
)
@pytest.mark.parametrize("rows", [(0,), (33,), (7, 3)])
def test_weight_gradient(load, dtype, wide, rows):
    module = load("fused_weight_gradient_mlp_cuda")
    x, dy = randn(*rows, 24, dtype=dtype), randn(*rows, 19, dtype=dtype)
    buffer = randn(1 + 19 * 24, dtype=torch.float32 if wide else dtype)
    main_grad = buffer[1:].view(19, 24)  # Megatron's are unaligned views too.

    def plain(kind):
        return main_grad.to(kind) + dy.flatten(0, -2).to(kind).T @ x.flatten(0, -2).to(kind)

    expected, exact = plain(main_grad.dtype), plain(torch.float64)
    (module.wgrad_gemm_accum_fp32 if wide else module.wgrad_gemm_accum_fp16)(x, dy, main_grad)
    if wide:  # Tensor cores add less exactly than fp32 does, and far better than 16 bits.
        assert_close(main_grad, expected, rtol=1e-4, atol=1e-4)
    else:
        assert_accurate("main_grad", main_grad, expected, exact)


def test_weight_gradient_refuses(load):
    accumulate = load("fused_weight_gradient_mlp_cuda").wgrad_gemm_accum_fp32
    x, dy, main_grad = randn(4, 5), randn(4, 3), randn(3, 5)
    with pytest.raises(ValueError, match=r"got \[4, 5\], \[4, 3\] and \[5, 3\]"):
        accumulate(x, dy, main_grad.T)
    with pytest.raises(TypeError, match="main_grad must be"):
        accumulate(x, dy, main_grad.half())
    with pytest.raises(TypeError, match="d_output must be"):
        accumulate(x, dy.half(), main_grad)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
@pytest.mark.parametrize(("shape", "affine"), [(12, True), ((3, 12), True), (12, False)])
def test_norm_modules_functions_and_autograd_functions(load, kind, shape, affine):
    norms = load("apex.normalization.fused_layer_norm")
    ours = getattr(load("apex.normalization"), f"Fused{kind}")(shape, 0.1, affine).to(DEVICE)
    plain = getattr(torch.nn, kind)(shape, 0.1, affine).to(DEVICE)
    plain.load_state_dict({key: randn(*p.shape) for key, p in ours.named_parameters()})
    ours.load_state_dict(plain.state_dict())
    x = randn(5, 3, 12).requires_grad_()

    def results(y, module):
        return y, *torch.autograd.grad(y, [x, *module.parameters()], like(y))

    expected = results(plain(x), plain)
    args = x, *ours.parameters(), ours.normalized_shape, 0.1
    function = getattr(norms, f"fused_{kind[:-4].lower()}_norm{'_affine' * affine}")
    applied = getattr(norms, f"Fused{kind}{'Affine' * affine}Function").apply
    for y in (ours(x), function(*args), applied(*args, False)):
        assert_close(results(y, ours), expected)


def test_the_dtypes_of_norms(load):
    norms = load("apex.normalization.fused_layer_norm")
    x, mixed = randn(4, 8, dtype=torch.float16), norms.MixedFusedLayerNorm(8).to(DEVICE)
    assert_close(mixed(x), F.layer_norm(x.float(), [8]))
    assert norms.MixedFusedRMSNorm(8).to(DEVICE).half()(x.float()).dtype == torch.float16
    assert norms.FusedLayerNorm(8).to(DEVICE)(x).dtype == torch.float16
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert norms.FusedRMSNorm(8).to(DEVICE)(x.float()).dtype == torch.bfloat16
        assert norms.FusedRMSNormFunction.apply(x.float(), [8], 1e-5).dtype == torch.float32


def test_norms_refuse(load):
    norms = load("apex.normalization")
    with pytest.raises(ValueError, match="memory_efficient"):
        norms.FusedLayerNorm(8, memory_efficient=True)
    with pytest.raises(ValueError, match="elementwise_affine"):
        norms.MixedFusedRMSNorm(8, elementwise_affine=False)
    with pytest.raises(ValueError, match=r"normalized_shape \[2, 4\], got \[4, 2\]"):
        norms.FusedRMSNorm([2, 4], elementwise_affine=False)(randn(4, 2))

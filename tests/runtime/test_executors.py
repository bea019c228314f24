"""Both executors run the toys: on the GPU, or the Python one in the interpreter."""

import pytest
import torch
from support import DEVICE, randn

from steadfuse.runtime.driver import CudaDriver
from steadfuse.runtime.native import NativeExecutor
from steadfuse.runtime.platform import gpu_of

pytestmark = pytest.mark.kernels
define = pytest.importorskip("toys").define


@pytest.fixture(params=["python", pytest.param("native", marks=pytest.mark.launcher)])
def native(request):
    return NativeExecutor(CudaDriver()) if request.param == "native" else None


@pytest.fixture
def toys(native):
    return define(native, [DEVICE.type.upper()])


@pytest.fixture
def hopper():
    gpu = gpu_of(DEVICE)
    if gpu.backend != "cuda" or gpu.arch < 90:
        pytest.skip("needs sm90")


def test_optional_tensors_and_passed_scalars(toys):
    x, bias = randn(2, 200)
    torch.testing.assert_close(toys.affine(x), x)
    torch.testing.assert_close(toys.affine(x, None, 0.5, -3), x * 0.5 - 3)
    torch.testing.assert_close(toys.affine(x, bias, 2.0, 7), x * 2 + 7 + bias)
    torch.testing.assert_close(toys.affine(x, bias, 0.0, 2**40), bias + 2.0**40)
    assert toys.planned == [200, 200]


def test_several_launches_scratch_and_outputs(toys):
    x = randn(300)[1::2]
    for steps in (1, 5):
        torch.testing.assert_close(toys.two_steps(x, steps), (2 * (x + steps), 3 * (x + steps)))


def test_keyed_scalars(toys):
    x = randn(10)
    assert torch.equal(toys.cast(x, torch.float16, True, None), -x.half())
    assert torch.equal(toys.cast(x, torch.float64, False, 0.5), x.double() / 2)


def test_an_op_without_a_derivative_says_so(toys):
    x = randn(10).requires_grad_()
    for call in (toys.affine, toys.ops.affine):
        with pytest.raises(NotImplementedError, match="affine has no derivative"):
            (call(x) + x).sum().backward()


def test_in_place(toys):
    x = randn(100)
    expected = 2 * x
    assert toys.scale_(x, 2.0) is None
    assert torch.equal(x, expected)
    assert x._version == 1


@pytest.mark.usefixtures("hopper")
def test_tensor_descriptors(toys, native):
    from triton.runtime import _allocation

    allocator = _allocation._allocator
    for x in randn(2, 100, 64):
        assert torch.equal(toys.negate(x), -x)
    assert _allocation._allocator is allocator
    assert native is None or native.delegated_kernels == 0


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_a_launch_that_the_launcher_cannot_make_goes_through_triton(toys, native):
    x = randn(100)
    for factor in (2.0, -0.25):
        assert torch.equal(toys.dependent(x, factor), x * factor)
    assert native is None or native.delegated_kernels == 1

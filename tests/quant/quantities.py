"""Recipes, awkward values, and comparisons of bits."""

from unittest import mock

import torch
from support import DEVICE

from steadfuse import quant
from steadfuse.ops.quant import planned, reference
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.runtime.registry import OPS

RECIPES = NAMED
VARIANTS = [
    *RECIPES.values(),
    quant.DelayedScaling(margin=3, fp8_format="e4m3"),
    quant.CurrentScaling(power_of_2=True, amax_epsilon=1e-3),
    quant.CurrentScaling(per_row=True, power_of_2=True),
    quant.BlockScaling(power_of_2=False, fp8_format="hybrid"),
    quant.MXFP8(fp8_format="hybrid"),
]
SPECIAL = [0.0, -0.0, 1e-45, -1e-40, 1e-36, 6e-8, 448.0, 3e38, torch.inf, -torch.inf, torch.nan]


def awkward(rows, cols, dtype=torch.bfloat16, special=True, spread=40):
    """Rows and columns of very different sizes, with some special values, rows and columns."""
    powers = (torch.randint(-spread, spread + 1, shape) for shape in [(rows, 1), (1, cols)])
    x = torch.randn(rows, cols) * (2.0 ** sum(powers))
    if dtype == torch.float16:
        x = torch.randn(rows, cols) * 2.0 ** torch.randint(-24, 12, (rows, 1))
    if special and x.numel():
        for value in SPECIAL:
            i, j = (int(torch.randint(n, ())) for n in x.shape)
            x[[(i, j), (i, slice(None)), (slice(None), j)][int(torch.randint(3, ()))]] = value
    return x.to(DEVICE, dtype)


def tensors_of(quantized):
    return {k: v for k, v in vars(quantized).items() if isinstance(v, torch.Tensor)}


def assert_same_bits(got, expected, name=""):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), name
    if got.dtype.itemsize == 1:
        got, expected = got.view(torch.uint8), expected.view(torch.uint8)
    torch.testing.assert_close(
        got.cpu(), expected.cpu(), rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{name}: {m}"
    )


def assert_same_tensors(got, expected):
    got, expected = tensors_of(got), tensors_of(expected)
    assert got.keys() == expected.keys()
    for name in got:
        if name == "bias_gradient":  # Added in another order
            continue
        assert_same_bits(got[name], expected[name], name)


def by_reference(function, *args, **kwargs):
    """Calls `function` with the reference on the CPU in place of each kernel."""

    def stand_in(name):
        def call(*arguments):
            moved = [a.cpu() if isinstance(a, torch.Tensor) else a for a in arguments]
            device, outputs = OPS.planners[f"_{name}"].validate(arguments)
            values = getattr(reference, name)(*moved)
            pairs = zip(outputs, values if len(outputs) > 1 else [values], strict=True)
            results = [output.empty("cpu").copy_(value).to(device) for output, value in pairs]
            return results if len(results) > 1 else results[0]

        return call

    stand_ins = {name: stand_in(name) for name in ("dequantize", "swizzle")}
    with mock.patch.multiple(planned, _quantize=stand_in("quantize"), **stand_ins):
        return function(*args, **kwargs)

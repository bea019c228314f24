"""Small ops that between them use everything a plan can carry."""

import itertools
import types

import torch
import triton
import triton.language as tl

from steadfuse.runtime.plan import Output, cdiv
from steadfuse.runtime.registry import Registry

BLOCK = 64
_namespaces = (f"toys{i}" for i in itertools.count())


@triton.jit
def affine_kernel(out, x, bias, n, factor, offset, constants, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at * constants[0], mask=at < n) * factor + offset + constants[1]
    if bias is not None:
        values += tl.load(bias + at, mask=at < n)
    tl.store(out + at, values, mask=at < n)


@triton.jit
def descriptor_kernel(out, x, rows, BLOCK: tl.constexpr):
    source = tl.make_tensor_descriptor(x, [rows, BLOCK], [BLOCK, 1], [8, BLOCK])
    target = tl.make_tensor_descriptor(out, [rows, BLOCK], [BLOCK, 1], [8, BLOCK])
    at = [tl.program_id(0) * 8, 0]
    target.store(at, -source.load(at))


def define(native, kernel_keys):
    """The toys, in a namespace of their own. `.planned` lists each planning as it happens."""
    registry = Registry(next(_namespaces), native, kernel_keys)
    toys = types.SimpleNamespace(registry=registry, planned=[])

    def launch(plan, out, x, bias=None, factor=1.0, offset=0, constant=0.0, **options):
        (n,) = x.shape
        toys.planned.append(n)
        args = {"out": out, "x": x, "bias": bias, "n": n, "factor": factor, "offset": offset}
        constants = (x.strides[0], constant)
        plan.launch(
            affine_kernel, (cdiv(n, BLOCK),), **args, constants=constants, BLOCK=BLOCK, **options
        )

    def like(x, *_):
        if len(x.shape) != 1:
            raise ValueError(f"x must be a vector, got shape {list(x.shape)}")
        return [Output(x.shape, x.dtype)]

    def two_steps(plan, x, steps):
        between = plan.scratch(x.shape, x.dtype)
        launch(plan, between, x, constant=float(steps))
        launch(plan, plan.outputs[0], between, factor=2.0)
        launch(plan, plan.outputs[1], between, factor=3.0)

    def negate(plan, x):
        grid = (cdiv(x.shape[0], 8),)
        plan.launch(descriptor_kernel, grid, out=plan.outputs[0], x=x, rows=x.shape[0], BLOCK=BLOCK)

    def add(schema, outputs, launches, keyed=()):
        op = registry.planned(
            schema, outputs=outputs, launches=launches, reference=None, keyed=keyed
        )
        setattr(toys, schema.partition("(")[0], op)

    add(
        "affine(Tensor x, Tensor? bias=None, float factor=1.0, SymInt offset=0) -> Tensor",
        like,
        lambda plan, x, *rest: launch(plan, plan.outputs[0], x, *rest),
    )
    add(
        "two_steps(Tensor x, int steps) -> (Tensor, Tensor)",
        lambda x, _: like(x) * 2,
        two_steps,
        keyed=["steps"],
    )
    add(
        "cast(Tensor x, ScalarType dtype, bool negative, float? by) -> Tensor",
        lambda x, dtype, *_: [Output(x.shape, dtype)],
        lambda plan, x, _, negative, by: launch(
            plan, plan.outputs[0], x, factor=(-1 if negative else 1) * (by or 1.0)
        ),
        keyed=["by"],
    )
    add(
        "scale_(Tensor(a!) x, float factor) -> ()",
        lambda *_: [],
        lambda plan, x, factor: launch(plan, x, x, factor=factor),
    )
    add(
        "dependent(Tensor x, float factor) -> Tensor",
        like,
        lambda plan, x, factor: launch(plan, plan.outputs[0], x, factor=factor, launch_pdl=True),
    )
    add("negate(Tensor x) -> Tensor", lambda x: [Output(x.shape, x.dtype)], negate)
    toys.ops = getattr(torch.ops, registry.namespace)
    return toys

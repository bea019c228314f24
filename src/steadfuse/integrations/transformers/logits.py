"""Logits that are worked out only if someone reads them."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from steadfuse.ops.linear.ops import as_rows

Operands = tuple[Tensor, Tensor, Tensor | None]


class DeferredLogits(Tensor):
    """`linear(*operands)`, and to autograd just that. The first op on it makes the values."""

    operands: Operands | None  # None once the values exist, since they may then be changed
    kept = False  # The operands are copies, which get no gradient.
    _made: Tensor | None

    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, operands: Operands, dtype: torch.dtype) -> "DeferredLogits":
        x, weight, _ = operands
        shape = (*x.shape[:-1], len(weight))
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=x.device)
        self.operands, self._made = operands, None
        return self

    def made(self) -> Tensor:
        if self.operands is not None:
            with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
                self._made = torch.nn.functional.linear(*self.operands).to(self.dtype)
            self.operands = None
        assert self._made is not None
        return self._made

    def keep(self) -> None:
        """Copies the parameters: by the time of a read, an optimizer may have changed them, or
        FSDP freed them. After the loss, so that the copy adds nothing to the peak."""
        if self.operands is not None:
            (x, weight, bias), self.kept = self.operands, True
            self.operands = (
                x,
                weight.detach().clone(),
                bias if bias is None else bias.detach().clone(),
            )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Mixed precision in Trainer turns every output to fp32, read or not.
        widens = op is torch.ops.aten._to_copy.default and kwargs == {"dtype": torch.float32}
        if widens and args[0].operands is not None:
            wide = cls(args[0].operands, torch.float32)
            wide.kept = args[0].kept
            return wide
        args, kwargs = tree_map_only(cls, cls.made, (args, kwargs or {}))
        return op(*args, **kwargs)

    # These do not go through the dispatcher.

    def data_ptr(self) -> int:
        return self.made().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.made().numpy(force=force)

    def tolist(self) -> Any:
        return self.made().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.made().__reduce_ex__(protocol)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.made())


class _Defer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        return DeferredLogits((x, weight, bias), x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:
        if dy is None:
            return None, None, None
        (x, weight), (need_x, need_weight, need_bias) = ctx.saved_tensors, ctx.needs_input_grad
        dw = as_rows(dy).T @ as_rows(x) if need_weight else None
        return dy @ weight if need_x else None, dw, as_rows(dy).sum(0) if need_bias else None


def defer(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Any:
    return _Defer.apply(*(t if t is None else t.to(dtype) for t in (x, weight, bias)))

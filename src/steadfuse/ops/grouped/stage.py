"""One grouped linear map within an autograd function: its casts, what it keeps, and its products.

Without a recipe every usage of a tensor is that tensor, so the callers need not tell the two apart.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.grouped import planned
from steadfuse.ops.grouped.problem import Outer, Product, is_transposed
from steadfuse.ops.grouped.routing import spread
from steadfuse.ops.linear import accumulation
from steadfuse.ops.linear.ops import Kept, Settings, history, of_role
from steadfuse.ops.quant import delayed
from steadfuse.ops.quant.hardware import uses_fnuz
from steadfuse.ops.quant.kinds import TENSOR
from steadfuse.ops.quant.planned import Results, quantize
from steadfuse.ops.quant.recipes import GRADIENT, INPUT, WEIGHT, Recipe
from steadfuse.ops.quant.storage import Cast
from steadfuse.ops.swiglu import casting
from steadfuse.ops.swiglu.form import Gate


class Usages(NamedTuple):
    """Of one tensor, each as (data, scales). Of a weight, the first is the forward pass's."""

    rowwise: tuple[Any, Any]
    columnwise: tuple[Any, Any]
    amax: Any = None


class Options(NamedTuple):
    """What a module adds to a call."""

    settings: Settings
    cached: Usages | None = None  # From `cast_weight`
    owners: tuple[Any, ...] = ()  # The parameters that have a main_grad: one, or each member's


def casts_for(recipe: Recipe | None, device: torch.device) -> tuple[Cast, ...]:
    if recipe is None:
        return ()
    casts = [recipe.cast(role, uses_fnuz(device)) for role in (INPUT, WEIGHT, GRADIENT)]
    rules = [(c.kind, c.fp8, c.power_of_2, c.margin, c.epsilon) for c in casts]
    return tuple([Cast(*rule, keep_overflow=True) for rule in rules])


def _usages(
    x: Tensor, splits: Tensor, index: Any, cast: Cast, amax: Any, rowwise: bool, columnwise: bool
) -> Usages:
    return usages_of(quantize(x, splits, amax, (rowwise, columnwise, False), cast, index), cast)


def usages_of(q: Results, cast: Cast) -> Usages:
    amax = q.amax if cast.kind == TENSOR else None
    return Usages((q.data, q.scales), (q.columnwise_data, q.columnwise_scales), amax)


def _weight_usages(
    weight: Tensor, transposed: bool, cast: Cast, amax: Any, forward: bool, backward: bool
) -> Usages:
    """It is cast as it is stored, so a transposed weight's usages change places."""
    stored = weight.mT if transposed else weight
    equal = torch.full(stored.shape[:1], stored.shape[1], dtype=torch.int32, device=stored.device)
    wanted = (backward, forward) if transposed else (forward, backward)
    q = _usages(stored.flatten(0, 1), equal, None, cast, amax, *wanted)
    return Usages(q.columnwise, q.rowwise, q.amax) if transposed else q


def cast_weight(weight: Tensor, settings: Settings, backward: bool) -> Usages:
    amax = of_role(history(settings), WEIGHT)
    cast = settings.casts[WEIGHT]
    return _weight_usages(
        weight.detach(), is_transposed(weight.stride()), cast, amax, True, backward
    )


class Stage(NamedTuple):
    settings: Settings
    owners: tuple[Any, ...]
    transposed: bool  # The weight is stored as [members, in, out].
    dtype: torch.dtype  # Of the activations
    weight_dtype: torch.dtype

    def _measures(self, role: int) -> bool:
        """Whether a cast would first have to read its tensor for the amaxes."""
        casts = self.settings.casts
        return len(casts) > 0 and casts[role].kind == TENSOR and self.settings.state is None

    def fuses(self, second: "Stage", gate: Gate, features: int) -> bool:
        """Whether the activation between the two is cast as it is made. A module's two layers may
        have been given different recipes."""
        ours, theirs = self.settings.casts, second.settings.casts
        return len(ours) > 0 and ours == theirs and casting.is_fused(ours[INPUT], gate, features)

    def _kind(self, role: int) -> int:
        return self.settings.casts[role].kind if self.settings.casts else TENSOR

    def amax(self, role: int, history: Any, measured: Any) -> Any:
        if self.settings.state is None:
            return measured
        return of_role(history, role)

    def history(self) -> Any:
        """For a backward pass."""
        return history(self.settings)

    def usages(
        self,
        role: int,
        x: Tensor,
        splits: Tensor,
        routing: Any,
        history: Any,
        measured: Any,
        wanted: tuple[bool, bool],
    ) -> Usages:
        """`history` has the delayed amaxes, and `measured` x's own if they are known.

        With `routing`, which is `route`'s (tokens, rows), the usages are of x's sorted rows.
        """
        if not self.settings.casts:
            x = x if x.dtype == self.dtype else x.to(self.dtype)
            x = x if routing is None else spread(x, routing[1])
            return Usages((x, None), (x, None))
        cast, index = self.settings.casts[role], None if routing is None else routing[0]
        if measured is None and index is not None and self._measures(role) and x.shape[1] > 0:
            # Gathering the tokens' amaxes reads each token once, and not once for each choice.
            sizes = torch.linalg.vector_norm(x, torch.inf, dim=1, keepdim=True)
            measured = _usages(sizes, splits, index, cast, None, True, False).amax
        return _usages(x, splits, index, cast, self.amax(role, history, measured), *wanted)

    def weight_usages(self, weight: Tensor, cached: Any, history: Any, backward: bool) -> Usages:
        """Where `backward` wants it but it is not to be saved, the second is the weight itself."""
        if not self.settings.casts:
            weight = weight if weight.dtype == self.dtype else weight.to(self.dtype)
            return Usages((weight, None), (weight, None) if backward else (None, None))
        keep, q = backward and self.settings.save_quantized_weight, cached
        if q is None:
            cast, amax = self.settings.casts[WEIGHT], self.amax(WEIGHT, history, None)
            q = _weight_usages(weight, self.transposed, cast, amax, True, keep)
        later = q.columnwise if keep else (weight if backward else None, None)
        return Usages(q.rowwise, later, q.amax)

    def forward_product(
        self, x: Usages, weight: Usages, splits: Tensor, n: int, k: int, *terms: Any
    ) -> Product:
        """`terms` are the bias and the row scale."""
        left = (*x.rowwise, self._kind(INPUT))
        right = (*weight.rowwise, self.transposed and bool(self.settings.casts), self._kind(WEIGHT))
        return Product(*left, *right, splits, n, k, False, self.dtype, *terms)

    def recorded(self, dy: Usages, kept: Kept) -> Usages:
        """Has the delayed scales advance at the end of this backward pass."""
        if self.settings.state is None:
            return dy
        seen = (kept.x_amax, kept.weight_amax, dy.amax)
        scales = delayed.record(dy.rowwise[1], seen, self.settings.state)
        return Usages((dy.rowwise[0], scales), (dy.columnwise[0], scales), dy.amax)

    def backward_product(
        self, dy: Usages, kept: Kept, splits: Tensor, n: int, k: int, row_scale: Any
    ) -> Product:
        """dy [rows, k] by the weight, to [rows, n]."""
        usage = (kept.weight, kept.weight_scales)
        if not self.settings.casts:
            usage = (kept.weight.mT, None)
        elif kept.weight_scales is None:
            cast = self.settings.casts[WEIGHT]
            amax = self.amax(WEIGHT, self.history(), kept.weight_amax)
            usage = _weight_usages(kept.weight, self.transposed, cast, amax, False, True).columnwise
        left = (*dy.rowwise, self._kind(GRADIENT))
        right = (*usage, not self.transposed and bool(self.settings.casts), self._kind(WEIGHT))
        return Product(*left, *right, splits, n, k, True, self.dtype, None, row_scale)

    def weight_gradient(
        self, dy: Usages, kept: Kept, routing: Any, splits: Tensor, rows: int
    ) -> Any:
        usage = (kept.x, kept.x_scales)
        if kept.x_scales is None:
            known = (self.history(), kept.x_amax)
            usage = self.usages(INPUT, kept.x, splits, routing, *known, (False, True)).columnwise
        left = (*dy.columnwise, self._kind(GRADIENT))
        p = Outer(*left, *usage, self._kind(INPUT), splits, rows)
        if not self.settings.accumulate:
            return planned.outer(*p, self.transposed, self.weight_dtype)
        first, overwrite = self.owners[0], self.settings.overwrite
        if first.dim() == 3:
            add = not accumulation.overwrites(first, overwrite)
            planned.outer_into(*p, accumulation.main_grad_of(first), add)
            return accumulation.stand_in(first)
        pairs = zip(self.owners, planned.outer(*p, False, torch.float32), strict=True)
        dummies = [accumulation.accumulate(w, g, overwrite) for w, g in pairs if w.requires_grad]
        if all(dummy is None for dummy in dummies):
            return None
        return first.new_zeros(()).expand(p.shape())


def stage_of(options: Options, weight: Tensor, dtype: torch.dtype) -> Stage:
    return Stage(
        options.settings, options.owners, is_transposed(weight.stride()), dtype, weight.dtype
    )


def bias_gradient(dy: Tensor, scale: Any, splits: Tensor, dtype: torch.dtype) -> Any:
    """Each member's sum of its rows of dy, weighted by `scale`."""
    rows = dy.shape[0]
    weights = dy.new_ones(1).expand(rows) if scale is None else scale.to(dy.dtype)
    p = Outer(weights[:, None], None, TENSOR, dy, None, TENSOR, splits, rows)
    return planned.outer(*p, False, dtype)[:, 0]

"""An op's host logic: from the metadata of its arguments to a plan."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from steadfuse.runtime import python_executor
from steadfuse.runtime.plan import Output, Plan
from steadfuse.runtime.platform import Gpu, gpu_of
from steadfuse.runtime.signature import Signature

CACHE_CAPACITY = 4096  # Plans kept for each op


class Planner:
    def __init__(
        self,
        signature: Signature,
        outputs: Callable[..., Sequence[Output]],
        launches: Callable[..., None],
    ) -> None:
        self.signature = signature
        self._outputs = outputs
        self._launches = launches
        self.prepared = functools.lru_cache(CACHE_CAPACITY)(self._prepare)

    def validate(self, args: Sequence[Any]) -> tuple[torch.device, Sequence[Output]]:
        """Takes tensors, fake tensors or their descriptions."""
        return self.signature.device(args), self._outputs(*args)

    def plan(self, described: tuple[Any, ...], gpu_of: Callable[[torch.device], Gpu]) -> Plan:
        device, outputs = self.validate(described)
        plan = Plan(device, gpu_of(device), len(described), outputs)
        try:
            self._launches(plan, *described)
        except ModuleNotFoundError as error:
            if error.name != "triton":
                raise
            raise ModuleNotFoundError(
                f"steadfuse needs Triton to run kernels on {device}: "
                "install the version that this PyTorch asks for",
                name="triton",
            ) from error
        return plan

    def _prepare(
        self, described: tuple[Any, ...], gpu_of: Callable[[torch.device], Gpu]
    ) -> tuple[Plan, python_executor.Runner]:
        plan = self.plan(described, gpu_of)
        return plan, python_executor.prepare(plan)

    def run_in_python(self, *args: Any) -> Any:
        args = self.signature.complete(args)
        plan, run = self.prepared(self.signature.describe(args), gpu_of)
        buffers = plan.allocate()
        run((*args, *buffers))
        return self.signature.result(buffers)

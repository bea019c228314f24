"""Trains each form of the model in turn, from the same weights on the same batches."""

import itertools
import statistics
import time
from collections.abc import Sequence

import torch
from rich import box
from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from steadfuse.demo.model import GPT, Form, Size
from steadfuse.demo.text import batch
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.optim import FusedAdam
from steadfuse.runtime.environment import device_name, synchronize
from steadfuse.runtime.selection import describe_path

SIZES = {
    "cuda": Size(layers=4, width=256, heads=4, context=2048, window=128, batch=8),
    "cpu": Size(layers=2, width=64, heads=4, context=64, window=16, batch=16),
}
_REPORTED_LOSSES = 6
_LR, _DECAY, _MAX_NORM = 2e-3, 0.01, 1.0


class Trainer:
    def __init__(self, size: Size, form: Form, device: torch.device, recipe: str = "") -> None:
        torch.manual_seed(0)
        self.name = recipe or form.value
        self.model = GPT(size, form).to(device)
        self.model.set_recipe(NAMED[recipe] if recipe else None)
        self.fused = form is Form.FUSED
        self.optimizer: torch.optim.Optimizer
        params = self.model.parameters()
        if self.fused:
            self.optimizer = FusedAdam(params, _LR, weight_decay=_DECAY, max_grad_norm=_MAX_NORM)
        else:
            self.optimizer = torch.optim.AdamW(params, _LR, weight_decay=_DECAY, fused=True)
        self.losses: list[float] = []
        self.seconds: list[float] = []

    def step(self, tokens: torch.Tensor) -> None:
        synchronize(tokens.device)
        start = time.perf_counter()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
            loss = self.model(tokens)
        loss.backward()
        if not self.fused:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), _MAX_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss.item())  # Waits for the step to end.
        self.seconds.append(time.perf_counter() - start)


def train(
    text: torch.Tensor,
    steps: int,
    size: Size,
    device: torch.device,
    console: Console,
    recipes: Sequence[str] = (),
) -> list[Trainer]:
    """The fused model first, and then the same under each recipe, or else its other forms."""
    trainers = [Trainer(size, form, device) for form in ([Form.FUSED] if recipes else Form)]
    trainers += [Trainer(size, Form.FUSED, device, recipe) for recipe in recipes]
    generator = torch.Generator().manual_seed(0)
    with Progress(console=console) as progress:
        task = progress.add_task("Training", total=steps)
        for _ in range(steps):
            tokens = batch(text, size.batch, size.context + 1, generator).to(device)
            for trainer in trainers:
                trainer.step(tokens)
            description = f"Training, loss {trainers[0].losses[-1]:.3f}"
            progress.update(task, advance=1, description=description)
    return trainers


def compare(
    text: torch.Tensor,
    steps: int,
    device: torch.device,
    console: Console,
    recipes: Sequence[str] = (),
) -> None:
    size = SIZES[device.type]
    console.print(
        f"GPT of {size.layers} layers, width {size.width} and context {size.context}, "
        f"on {len(text):,} bytes of text\nDevice: {device_name(device)}"
    )
    trainers = train(text, steps, size, device, console, recipes)

    columns = [Column(t.name, justify="right", no_wrap=True) for t in trainers]
    table = Table("", *columns, box=box.HORIZONTALS, padding=0)
    # Means, since one batch's loss swings by more than many steps lower it.
    ends = torch.linspace(1, steps, _REPORTED_LOSSES).round().int().unique().tolist()
    for start, end in itertools.pairwise([0, *ends]):
        label = f"loss, step {end}" if end == start + 1 else f"loss, steps {start + 1}-{end}"
        table.add_row(label, *(f"{statistics.fmean(t.losses[start:end]):.3f}" for t in trainers))
    table.add_section()
    if recipes:
        last = [statistics.fmean(t.losses[start:]) for t in trainers]
        table.add_row("last loss, change", "", *(f"{x / last[0] - 1:+.2%}" for x in last[1:]))
    # The median step, so that the first one's compilation does not count.
    rates = [size.batch * size.context / statistics.median(t.seconds) for t in trainers]
    table.add_row("tokens/s", *(f"{rate:,.0f}" for rate in rates))
    console.print(table)
    console.print(f"steadfuse ran {describe_path(device)}.")
    console.print(
        "The first column has no FP8. Layers this narrow show what a recipe does to the loss, and "
        "are too small to gain speed from it: see `steadfuse bench linear`."
        if recipes
        else f"That is {rates[0] / rates[1]:.2f}x the speed of plain PyTorch's attention and "
        f"AdamW, and {rates[0] / rates[2]:.2f}x that with scaled_dot_product_attention (SDPA), "
        "which takes the sinks and the windows as a bias."
    )
    if device.type != "cuda":
        console.print("The fused kernels, and their speed, need a GPU.")

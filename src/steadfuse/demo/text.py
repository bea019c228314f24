"""The demo's training text. Tokens are bytes, so a file's encoding does not matter."""

from pathlib import Path
from pydoc_data.topics import topics

import torch

MAX_MIB = 256
MIN_BYTES = 64


def load(path: Path | None) -> torch.Tensor:
    """The file's bytes, or those of the language reference behind Python's `help()`."""
    if path is None:
        data = "\n".join(topics.values()).encode()
    else:
        with path.open("rb") as file:
            data = file.read((MAX_MIB << 20) + 1)
    if len(data) > MAX_MIB << 20:
        raise ValueError(f"{path} is larger than the limit of {MAX_MIB} MiB")
    if len(data) < MIN_BYTES:
        raise ValueError(f"{path} has {len(data)} bytes, and training needs {MIN_BYTES}")
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def batch(text: torch.Tensor, size: int, length: int, generator: torch.Generator) -> torch.Tensor:
    """[size, length] tokens from random places. A text that ends too soon starts again."""
    starts = torch.randint(len(text), (size, 1), generator=generator)
    return text[(starts + torch.arange(length)) % len(text)].long()

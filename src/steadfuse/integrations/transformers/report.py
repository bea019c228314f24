"""What `accelerate` replaced in a model, and what it left."""

import collections
import re
from typing import NamedTuple


class Report(NamedTuple):
    """Each maps a module's name to a few words: what it now runs, or why it was left."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __str__(self) -> str:
        lines = []
        for title, modules in zip(("Replaced", "Left"), self, strict=True):
            alike = collections.Counter(
                (re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)", words)
                for name, words in modules.items()
            )
            lines.append(f"{title}:" if alike else f"{title}: nothing")
            lines += [
                f"  {name}{f' ({n})' * (n > 1)}: {words}" for (name, words), n in alike.items()
            ]
        return "\n".join(lines)

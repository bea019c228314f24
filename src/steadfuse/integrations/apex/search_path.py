"""Puts `provided/` on Python's search path, of this process or of a new one.

The names are files in a folder, and not entries in `sys.modules`, so that every child process
finds them too, through PYTHONPATH.
"""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

FOLDER = Path(__file__).resolve().parent / "provided"


def names() -> list[str]:
    """The top-level modules."""
    return sorted(path.stem for path in FOLDER.iterdir() if not path.name.startswith("_"))


def _is_ours(name: str) -> bool:
    origin = getattr(sys.modules[name], "__file__", None)
    return origin is not None and Path(origin).resolve().is_relative_to(FOLDER)


def _export() -> None:
    others = os.environ.get("PYTHONPATH")
    entries = others.split(os.pathsep) if others else []
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(FOLDER), *entries]))


def install() -> None:
    """From now on `import apex`, `import amp_C` and the like give steadfuse's, also in children.

    Call it before importing whatever uses them. Calling it again changes nothing.
    """
    for name in names():
        if sys.modules.get(name) is not None and not _is_ours(name):
            raise RuntimeError(f"another {name} is already imported: call install() before that")
    if "megatron.core" in sys.modules and str(FOLDER) not in sys.path:
        raise RuntimeError(
            "megatron.core looks for apex when it is imported: call install() before that"
        )
    sys.path[:] = [str(FOLDER), *(entry for entry in sys.path if entry != str(FOLDER))]
    _export()


def run(arguments: Sequence[str]) -> NoReturn:
    """Replaces this process with `python *arguments`, in which the names are installed."""
    if sys.flags.ignore_environment:
        sys.exit("steadfuse run: the names are found through PYTHONPATH, which -E and -I turn off")
    _export()
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    if getattr(sys.__stdout__, "write_through", False):
        flags.append("-u")  # torchrun passes it, and sys.flags does not record it.
    os.execv(sys.executable, [sys.executable, *flags, *arguments])

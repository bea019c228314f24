"""Builds the launcher: one plain shared library, for any Python 3 and any PyTorch from 2.10."""

import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

TARGET_VERSION = "0x020a000000000000"
FIND_TORCH = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"


def find_torch() -> Path | None:
    """The folder of a PyTorch that has the 2.10 stable headers, without importing it."""
    # -E looks past pip's build isolation, so an installed PyTorch saves a download of gigabytes.
    for flags in ([], ["-E"]):
        origin = subprocess.check_output([sys.executable, *flags, "-c", FIND_TORCH], text=True)
        folder = Path(origin.strip()).parent
        if (folder / "include/torch/csrc/stable/c/shim.h").exists():
            return folder
    return None


class BuildLauncher(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + ".so"

    def build_extension(self, ext: Extension) -> None:
        torch = find_torch()
        if torch is None:
            raise SystemExit(
                "The launcher needs the headers of PyTorch 2.10 or newer. "
                "Leave out --no-build-isolation, and pip fetches them for the build alone."
            )
        ext.include_dirs.append(str(torch / "include"))
        ext.library_dirs.append(str(torch / "lib"))
        super().build_extension(ext)


class AnyPythonWheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


launcher = Extension(
    "steadfuse.runtime._launcher",
    sources=["csrc/launcher.cpp"],
    depends=["csrc/plan.h", "csrc/plan_cache.h"],
    define_macros=[("TORCH_TARGET_VERSION", TARGET_VERSION)],
    libraries=["torch_cpu"],
    extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden"],
    language="c++",
)
linux = sys.platform == "linux"  # Elsewhere there is no Triton, so nothing to launch.

setup(
    ext_modules=[launcher] if linux else [],
    setup_requires=["torch>=2.10"] if linux and find_torch() is None else [],
    cmdclass={"build_ext": BuildLauncher, "bdist_wheel": AnyPythonWheel},
)

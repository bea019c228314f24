"""The examples in the manual run."""

import re
import runpy
from pathlib import Path

import pytest
import torch
from support import randn

from steadfuse.runtime import registry

ROOT = Path(__file__).parent.parent


def run_example(page, folder):
    path = folder / "example.py"  # Triton reads a kernel's source from its file.
    path.write_text(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[0])
    return runpy.run_path(str(path))


@pytest.mark.uninterpreted
def test_readme(tmp_path):
    assert run_example("README.md", tmp_path)["sink"].grad.all()


@pytest.mark.uninterpreted
def test_attention(tmp_path):
    assert run_example("docs/attention.md", tmp_path)["sink"].grad.all()


def test_optimizers(tmp_path):
    assert run_example("docs/optimizers.md", tmp_path)["optimizer"].grad_norm > 0


def test_multi_tensor(tmp_path):
    assert run_example("docs/multi-tensor.md", tmp_path)["norm"] == 2


@pytest.mark.uninterpreted
def test_quantization_and_linear(tmp_path):
    assert 0.02 < run_example("docs/quantization.md", tmp_path)["error"] < 0.03
    assert run_example("docs/linear.md", tmp_path)["layer"].weight.grad.any()


@pytest.mark.uninterpreted
def test_layers_and_transformers(tmp_path):
    assert run_example("docs/layers.md", tmp_path)["x"].grad.any()
    pytest.importorskip("transformers", "5.17")
    assert run_example("docs/transformers.md", tmp_path)["optimizer"].grad_norm > 0


def test_adding_an_op(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(registry, "OPS", registry.Registry("manual"))
    scale = run_example("docs/architecture.md", tmp_path)["scale"]
    x = randn(3000).requires_grad_()
    y = scale(x[::2], 0.5)
    y.sum().backward()
    assert torch.equal(y, x[::2] / 2)
    assert x.grad.tolist() == [0.5, 0] * 1500

"""The example of docs/megatron.md runs."""

import pytest
from test_docs import run_example

pytestmark = pytest.mark.uninterpreted


def test_the_layer_spec(gpt, tmp_path):
    model = run_example("docs/megatron.md", tmp_path)["model"]
    gpt.losses(model, gpt.batch()).mean().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())

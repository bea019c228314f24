"""Megatron is imported by the first test that runs: that is slow, and needs apex's names first."""

import importlib.util

import pytest
from support import apex_names


@pytest.fixture
def megatron():
    if importlib.util.find_spec("megatron") is None:
        pytest.skip("needs megatron-core")
    with apex_names.provided():
        import mcore_gpt

        yield mcore_gpt


@pytest.fixture
def gpt(megatron, tmp_path):
    """`mcore_gpt`, in a world of one process."""
    with megatron.world(tmp_path / "store"):
        yield megatron

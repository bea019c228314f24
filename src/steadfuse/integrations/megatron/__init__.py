"""steadfuse's layers in Megatron-Core. See docs/megatron.md."""

from steadfuse.integrations.megatron.spec import gpt_spec

__all__ = ["gpt_spec"]

"""apex's module names, for code that imports them. See docs/migrating.md."""

from steadfuse.integrations.apex.search_path import install

__all__ = ["install"]

"""Adapters for other libraries. Each imports its library, and only when it is itself imported."""

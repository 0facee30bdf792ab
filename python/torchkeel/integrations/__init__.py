"""Adapters for other libraries, each imported by itself."""

"""The benchmark of sparse linear layers."""

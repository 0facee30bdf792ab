"""Benchmarks beside other libraries' kernels, which check both sides before they time them."""

"""Attention over many GPUs: DTensors, and context parallelism."""

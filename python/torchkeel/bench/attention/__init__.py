"""The benchmark of attention, and its oracle."""

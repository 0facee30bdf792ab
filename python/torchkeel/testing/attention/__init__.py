"""The reference of attention, and modifications to try."""

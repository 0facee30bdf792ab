"""The benchmark of the recurrent layers."""

"""The benchmark of the recurrent layers, and the reference that their tests share with it."""

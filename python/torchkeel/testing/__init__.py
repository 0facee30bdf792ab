"""Plain references and their tolerances, which the tests and the benchmarks share. Not public."""

"""Lint, tests, proofs, the demo and the benchmarks."""

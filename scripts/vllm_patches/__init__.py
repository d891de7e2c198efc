"""Builds, tests and maintains the vLLM patch series."""

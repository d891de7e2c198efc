"""Builds a wheel from a series, verifies one, and locks its dependencies."""

"""Builds a wheel from a series, and verifies one."""

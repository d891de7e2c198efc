"""Turns a patch into a pull request for upstream."""

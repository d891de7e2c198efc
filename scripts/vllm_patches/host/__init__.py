"""This machine: its files, processes, git, package index and environments."""

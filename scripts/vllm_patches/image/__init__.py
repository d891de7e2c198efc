"""The container image, and the lock files."""

"""The checks of `make accept`, which the engine tests run too. Python 3.10 runs it."""

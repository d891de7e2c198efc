"""The program inside `make patcher`'s file, which patches an installed vLLM.

It runs without this checkout, on the standard library and a copy of `packaging`.
"""

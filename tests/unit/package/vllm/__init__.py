"""The shared files as the whole package, for the unit tests and their trials."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[4] / "patches" / "files" / "vllm")]

"""Tests of `patches/files/` alone: no vLLM, no model and no network.

They need pytest, torch, numpy, llguidance, lark, jsonschema, regex, pydantic,
tokenizers, cachetools, psutil and prometheus_client.
"""

import os
import sys
from pathlib import Path

import pytest

# The shared files stand as the whole package, whether or not vLLM is installed.
sys.path.insert(0, str(Path(__file__).with_name("package")))

# An engine's environment has these. Hidden, they cannot become a requirement unnoticed.
for name in (
    "outlines_core",
    "safetensors",
    "transformers",
):
    sys.modules[name] = None


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        default=os.environ.get("DEVICE") or "cpu",
        help="where the logits are: cpu or cuda",
    )
    parser.addoption(
        "--draws", type=int, default=80, help="how many cases a differential test draws"
    )


def pytest_report_header(config):
    return f"device: {config.getoption('device')}"


def pytest_sessionstart(session):
    import torch

    if session.config.getoption("device") == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("PyTorch sees no GPU. Omit DEVICE=cuda.")


@pytest.fixture(scope="session")
def device(request):
    return request.config.getoption("device")


@pytest.fixture(scope="session")
def registry():
    from tiny import SIZE, Tokenizer
    from vllm.logits_specs import Registry, Vocabulary

    return Registry(Vocabulary(SIZE, Tokenizer))

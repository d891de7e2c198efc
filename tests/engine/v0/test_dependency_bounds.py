import importlib.metadata

import pytest
from packaging.requirements import Requirement

# Versions that an unbounded install takes, and with which the server does not import.
TOO_NEW = {
    "numpy": "2.0.0",
    "outlines": "1.0.0",
    "ray": "2.50.0",
    "transformers": "5.0.0",
    "huggingface_hub": "1.0.0",
}


@pytest.mark.parametrize("name", TOO_NEW)
def test_the_metadata_rules_out(name):
    requirements = map(Requirement, importlib.metadata.requires("vllm"))
    (bound,) = (r for r in requirements if r.name.replace("-", "_") == name)
    assert TOO_NEW[name] not in bound.specifier
    assert importlib.metadata.version(name) in bound.specifier

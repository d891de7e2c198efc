"""A pytest plugin that spares upstream's tests an hour of waiting."""

import inspect

import pytest

from vllm.transformers_utils.repo_utils import with_retry


def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    # The Hub is offline on purpose, so nothing is gained by pausing before a retry.
    parameters = inspect.signature(with_retry).parameters.values()
    with_retry.__defaults__ = tuple(
        0 if p.name == "retry_delay" else p.default
        for p in parameters
        if p.default is not p.empty
    )
    for item in items:  # None starts ranks, and each clean-up collects all garbage.
        item.add_marker("skip_global_cleanup")

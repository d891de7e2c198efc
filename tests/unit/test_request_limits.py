"""The limits that an operator can change, and the budget for masks."""

import time

import pytest

from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.limits.settings import check_limits, is_nested_too_deeply, nesting_refusal
from vllm.logits_specs import LogitsSpecError


def doubled(depth):
    """Few lists, but 2**depth paths through them."""
    value = 1
    for _ in range(depth):
        value = [value, value]
    return value


def burn(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        pass


def test_nesting(monkeypatch):
    cycle = {}
    cycle["self"] = (cycle,)
    assert not is_nested_too_deeply(doubled(64))
    assert is_nested_too_deeply(doubled(65)) and is_nested_too_deeply(cycle)
    assert not is_nested_too_deeply(doubled(66), wrapping=2)
    monkeypatch.setenv("VLLM_MAX_REQUEST_NESTING", "100")
    assert not is_nested_too_deeply(doubled(100)) and "100" in nesting_refusal("x")


@pytest.mark.parametrize("text", ["0", "-1", "many", "nan", "inf", "201"])
def test_a_wrong_value_names_its_variable(monkeypatch, text):
    monkeypatch.setenv("VLLM_MAX_REQUEST_NESTING", text)
    with pytest.raises(ValueError, match=f"VLLM_MAX_REQUEST_NESTING.*200.*'{text}'"):
        check_limits()


def test_masks_add_up_within_a_step_only():
    budget = MaskBudget(0.05)
    for step in range(3):
        budget.add_token(step)
        budget.run(burn, 0.03)
        budget.run(time.sleep, 0.03)
    with pytest.raises(LogitsSpecError, match="over 0.05 s"):
        budget.run(burn, 0.03)
    budget.add_token(3)
    with pytest.raises(LogitsSpecError):
        budget.run(pytest.fail, "The request has failed, so nothing more may run.")


def test_many_ordinary_masks_fit():
    budget = MaskBudget(0.05)
    for _ in range(500):
        budget.add_token("the same step")
        budget.run(burn, 0.0002)

"""What must hold for logits processors on every layout of the engine."""

from checkpoints import make_weights, reference_greedy, reference_model
from engines import PROMPT, greedy, run_together
from processors import (
    FAULTS,
    FAULTY,
    all_released,
    assert_one_call_per_token,
    faulty,
    recorder,
)

PADDING = range(1000, 1032)
WEIGHTS = make_weights(1032, loud=PADDING)
REFERENCE = reference_model(WEIGHTS)


def expected(prompt=PROMPT, count=6):
    return reference_greedy(WEIGHTS, prompt, count, PADDING)


def check_guarantees(llm, log, prompt=PROMPT, among=(300, 900), count=6):
    """Sequences that end in each way, beside one without a processor."""
    ends = [{"n": 2, "temperature": 1.0}, {}, {"stop_token_ids": [77]}]
    specs = [
        recorder(log, among=among),
        recorder(log, among=among, eos_at=3),
        recorder(log, among=[77, 78]),
    ]
    requests = [
        (prompt, {"logits_processors": [spec], "max_tokens": count} | end)
        for spec, end in zip(specs, ends, strict=True)
    ]
    *results, (bystander,) = run_together(llm, *requests, (prompt, {}))
    outputs = [output.token_ids for result in results for output in result]
    assert [len(ids) for ids in outputs] == [count, count, 3, 1]
    assert list(bystander.token_ids) == expected(prompt)
    greedy(llm, count=1)  # An engine in this process learns of the last end only now.
    assert_one_call_per_token(log, [(prompt, ids) for ids in outputs], REFERENCE)
    assert all_released(log)


def check_faults(llm, faults=FAULTS):
    requests = [(PROMPT, {"logits_processors": [faulty(how)]}) for how in faults]
    (bystander,), *results = run_together(llm, (PROMPT, {}), *requests)
    assert list(bystander.token_ids) == expected()
    for how, (output,) in zip(faults, results, strict=True):
        assert output.finish_reason == "error"
        assert FAULTY in output.stop_reason and FAULTS[how] in output.stop_reason
        assert list(output.token_ids) == ([] if how == "factory" else expected()[:2])

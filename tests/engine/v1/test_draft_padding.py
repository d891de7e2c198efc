"""The draft-padding patch. Unless a test says otherwise, there are 1,000 tokens."""

import shutil

import huggingface_hub
import pytest

from checkpoints import make_weights, reference_greedy
from engines import PROMPT, engine, engine_config, greedy, metric, sampled_ids

pytestmark = pytest.mark.gpu_runner


def speculate(target, draft, **options):
    options |= {"method": "draft_model", "model": draft, "num_speculative_tokens": 2}
    return {"model": target, "speculative_config": options, "disable_log_stats": False}


def draft_size(target, draft):
    spec = engine_config(**speculate(target, draft)).speculative_config
    return spec.draft_model_config.get_vocab_size()


@pytest.mark.parametrize(
    ("rows", "draft_rows", "method"),
    [(1152, 1024, "greedy"), (1024, 1152, "greedy"), (1152, 1000, "probabilistic")],
)
def test_the_draft_gets_the_targets_size(checkpoint, rows, draft_rows, method):
    """The two have the same weights, so that the target accepts every draft."""
    target, draft = (checkpoint(n, n, 1000) for n in (rows, draft_rows))
    padding = range(1000, rows)
    weights = make_weights(rows, loud=padding)
    with engine(**speculate(target, draft, draft_sample_method=method)) as llm:
        assert greedy(llm, count=7) == reference_greedy(weights, PROMPT, 7, padding)
        drafted = metric(llm, "spec_decode_num_draft_tokens")
        assert metric(llm, "spec_decode_num_accepted_tokens") == drafted > 0
        assert max(sampled_ids(llm, n=2, max_tokens=4)) < 1000
        # The draft's checkpoint may have no row for this id.
        prompt = [*PROMPT, rows - 1]
        assert greedy(llm, prompt, 4) == reference_greedy(weights, prompt, 4, padding)


def test_other_tokens_are_still_refused(checkpoint):
    target = checkpoint(1152, 1152, 1000)
    for other in (
        checkpoint(1024, 1024, 1000, style="bytes"),
        checkpoint(1024, 1024, 1024),
    ):
        with pytest.raises(ValueError, match="different tokenizers"):
            draft_size(target, other)


def test_rows_that_may_be_codes_are_refused(checkpoint):
    with pytest.raises(ValueError, match="1501 and 1024 rows.*1024-1500 are not known"):
        draft_size(checkpoint(1501, 1501, 1000), checkpoint(1024, 1024, 1000))


def test_a_draft_from_the_hubs_cache_when_offline(checkpoint, tmp_path, monkeypatch):
    cached, commit = tmp_path / "models--org--draft", "a" * 40
    shutil.copytree(checkpoint(1000, 1032, 1000), cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    # Without padding of its own to drop, the draft loads only if it is resized.
    target = checkpoint(1032, 1032, 1032)
    assert draft_size(target, "org/draft") == 1032

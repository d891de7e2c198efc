"""Each `without` list that built with a released V1 series still builds."""

import json

import pytest

from vllm_patches.series import needs, overlay, pin, series, whole
from vllm_patches.series.apply import apply

# Who needed whom in that revision, in the series' order.
NEEDED = {
    "vocab-limit": ["decode-unknown-ids"],
    "checkpoint-vocab-size": ["vocab-limit"],
    "adapter-tokens": ["checkpoint-vocab-size"],
    "vocab-updates": ["adapter-tokens"],
    "draft-padding": ["checkpoint-vocab-size"],
    "guidance-rowless-tokens": [],
    "vocab-command": ["checkpoint-vocab-size"],
    "output-errors": ["request-errors"],
    "transport-errors": ["request-errors"],
    "llm-abort-on-error": [],
    "logits-specs": ["adapter-tokens", "request-errors"],
    "logits-constraints": ["logits-specs"],
    "logits-specs-http": ["logits-constraints"],
    "sampler-limits": ["adapter-tokens", "request-errors"],
    "removed-guided-fields": ["logits-specs-http"],
    "broken-checkpoints": [],
    "stale-weight-files": [],
    "engine-death-status": [],
    "adapter-errors": ["request-errors"],
    "request-budget": ["logits-constraints", "sampler-limits"],
    "jump-forward": ["request-budget"],
}


@pytest.mark.parametrize("version", ["0.34.0", "0.35.0"])
def test_no_patch_that_stays_needs_one_that_is_left_out(version, tmp_path):
    """If one does, name in its `Goes-With:` lines the patches that it needs."""
    ours = pin.load(version)
    needed = needs.of_series(apply(ours, series.load(ours)))
    for first in ["decode-unknown-ids", "request-errors", *NEEDED]:
        without = [first]
        for name, its_needs in NEEDED.items():
            if set(its_needs) & set(without):
                without.append(name)
        settings = f'label = "acme"\nrevision = 1\nwithout = {json.dumps(without)}\n'
        (tmp_path / overlay.SETTINGS).write_text(settings)
        gone = whole.left_out(pin.load(version, overlay.load(str(tmp_path))))
        kept = [patch for patch in needed if patch.name not in gone]
        assert needs.with_all_needed(kept, needed) == kept, first

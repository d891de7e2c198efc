import pickle
import re

import pytest

from async_engines import async_engine
from engines import PROMPT, engine, ray_cluster
from processors import (
    FAULTY,
    RECORDER,
    assert_one_call_per_token,
    faulty,
    recorder,
    spec,
)
from scenarios import REFERENCE, expected
from vllm import SamplingParams


def test_the_plain_engine_gives_its_tokenizer(padded):
    with engine(padded) as llm:
        assert len(llm.llm_engine.get_tokenizer()) == 1000


class TestOnRay:
    @pytest.fixture(scope="class")
    @classmethod
    def remote(cls, padded):
        allowed = [RECORDER, FAULTY, "lm_format_enforcer"]
        options = {"engine_use_ray": True, "allowed_logits_processors": allowed}
        with ray_cluster(), async_engine(padded, **options) as remote:
            yield remote

    def test_get_tokenizer(self, remote):
        assert len(remote[0].get_tokenizer()) == 1000

    def test_lm_format_enforcer(self, remote):
        processors = [spec("lm_format_enforcer", regex="[0-9]{3}")]
        ((output,),) = remote[1]((PROMPT, {"logits_processors": processors}))
        assert re.fullmatch("[0-9]{3}", output.text)
        assert len(pickle.dumps(SamplingParams(logits_processors=processors))) < 1024

    def test_each_request_has_its_own_fate(self, remote, tmp_path):
        log = tmp_path / "events"
        (recorded,), failed, refused, (plain,) = remote[1](
            (PROMPT, {"logits_processors": [recorder(log)]}),
            (PROMPT, {"logits_processors": [faulty("raise")]}),
            (PROMPT, {"logits_processors": [spec("nope")]}),
            (PROMPT, {}),
        )
        assert_one_call_per_token(log, [(PROMPT, recorded.token_ids)], REFERENCE)
        assert isinstance(failed, ValueError) and "ZeroDivisionError" in str(failed)
        assert isinstance(refused, ValueError) and "Known names" in str(refused)
        assert plain.token_ids == expected()

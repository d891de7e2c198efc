"""Sequences that fill llguidance's lexer together are served as each is alone."""

import pytest
import regex

from engines import V1, engine, generate
from processors import spec
from vllm.constraints.compile.compiler import Compiler
from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

# Nearly every token leads to a new state, so some 500 masks fill a lexer.
CLASSES = {"A": "[a-dfg]", "B": "[ek-m]", "C": "[inpr]", "D": "[ost]", "E": "[uvz]"}
ENDS = "|".join(f"{first}[a-z ]{{40}}{last}" for last, first in CLASSES.items())
PATTERN = f"[a-z ]*({ENDS})"
REGEX = spec("regex", pattern=PATTERN)


def unchanged(output_ids, logits):
    return logits


def check_all_are_served(llm, **options):
    for output in generate(llm, n=48, seed=1, max_tokens=20, **options):
        assert output.finish_reason == "length", output
        assert regex.fullmatch(PATTERN, output.text, partial=True)


@pytest.mark.once
@pytest.mark.parametrize("library", ["outlines", "lm_format_enforcer"])
def test_other_libraries_are_kept_by_their_size(monkeypatch, library):
    monkeypatch.setenv("VLLM_MAX_CONSTRAINT_CACHE_MIB", "0.02")
    compiler = Compiler(TokenTable([*(bytes([i]) for i in range(128)), b""], [128], {}))
    small, other, large = (
        Constraint(library, "regex", pattern) for pattern in ("a", "b", "[ -~]{60}")
    )
    first = compiler.compile(small)
    compiler.compile(other)
    assert compiler.compile(small) is first
    compiler.compile(large)
    assert compiler.compile(small) is not first


@pytest.mark.once
class TestOneWideRequest:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, padded):
        options = {"structured_outputs_config": {"backend": "guidance"}} if V1 else {}
        with engine(padded, max_num_seqs=48, **options) as llm:
            yield llm

    def test_a_spec(self, llm):
        check_all_are_served(llm, logits_processors=[REGEX])

    @pytest.mark.v1
    def test_a_spec_in_the_workers_chain(self, llm):
        anything = spec("regex", pattern=".*")
        check_all_are_served(llm, logits_processors=[anything, unchanged, REGEX])

    @pytest.mark.v1
    def test_the_guidance_backend(self, llm):
        from vllm.sampling_params import StructuredOutputsParams

        standard = StructuredOutputsParams(regex=PATTERN)
        check_all_are_served(llm, structured_outputs=standard)

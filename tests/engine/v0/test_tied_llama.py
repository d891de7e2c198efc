import pytest

from checkpoints import EMBEDDING, HEAD, reference_greedy
from engines import PROMPT, engine, greedy
from scenarios import PADDING, WEIGHTS


@pytest.mark.parametrize("layout", ["safetensors", "sharded-bin"])
def test_greedy_tokens_equal_transformers(checkpoint, layout):
    tied = WEIGHTS | {HEAD: WEIGHTS[EMBEDDING]}
    with engine(checkpoint(1032, 1032, 1000, tied=True, layout=layout)) as llm:
        assert greedy(llm) == reference_greedy(tied, PROMPT, 8, PADDING)

import pytest

from checkpoints import EMBEDDING, HEAD, make_weights, reference_greedy
from engines import PROMPT, engine, greedy


@pytest.mark.parametrize("layout", ["safetensors", "sharded-bin"])
def test_greedy_tokens_equal_transformers(checkpoint, layout):
    tied = make_weights(1000)
    tied[HEAD] = tied[EMBEDDING]
    with engine(checkpoint(1000, 1000, 1000, tied=True, layout=layout)) as llm:
        assert greedy(llm) == reference_greedy(tied, PROMPT, 8)

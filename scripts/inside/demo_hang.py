"""`make demo` on the V0 engine: whether a request that cannot fit hangs, and how."""

import json
import signal
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

SECONDS = 10


def give_up(*_: object) -> None:
    raise TimeoutError(f"no answer after {SECONDS} s")


def main() -> None:
    llm = LLM("EleutherAI/pythia-70m", max_model_len=256, max_num_seqs=4, swap_space=1)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(SECONDS)
    try:
        (result,) = llm.generate("Hello", SamplingParams(best_of=5, max_tokens=1))
        report = False, result.outputs[0].text
    except (TimeoutError, ValueError) as error:
        report = isinstance(error, TimeoutError), str(error)
    signal.alarm(0)
    Path(sys.argv[1]).write_text(json.dumps(report))


if __name__ == "__main__":
    main()

"""A running server as a check sees it, and how a check fails."""

from collections.abc import Sequence
from typing import Any

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from .models import TOKENS, Models, Reference
from .setups import LORA, MODEL
from .table import ADAPTERS

PROMPT = [1, 300, 400, 500, 600]
ROUNDING = 0.3
"""By how much bfloat16 may move a score. A wrong model's choice is off by about 3."""
PATIENCE = 120
"""Seconds for one request. A first one may have to wait for kernels to compile."""


class Fault(Exception):
    """What a check has found to be wrong."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Fault(fault)


def require_model(
    reference: Reference,
    prompt: Sequence[int],
    output: Sequence[int],
    among: Sequence[int] = range(TOKENS),
) -> None:
    """Raises unless no id of `among` would have been a better greedy choice."""
    logits = reference.logits(prompt, output)
    chosen = logits[range(len(output)), output]
    gap = float((logits[:, among].amax(1) - chosen).max())
    require(gap < ROUNDING, f"A greedy token is {gap:.1f} below transformers' best.")


class Served:
    """In the adapters' column, its requests go to a plain LoRA."""

    def __init__(self, url: str, models: Models, column: str) -> None:
        self.url, self.models = url, models
        self.model = LORA if column == ADAPTERS else MODEL
        self.reference = models.with_lora if column == ADAPTERS else models.base
        self.client = openai.OpenAI(
            base_url=f"{url}/v1", api_key="-", max_retries=0, timeout=PATIENCE
        )
        self._http = httpx.Client(base_url=url, trust_env=False)

    def post(self, route: str, body: Any, patience: float = PATIENCE) -> httpx.Response:
        try:
            return self._http.post(route, json=body, timeout=patience)
        except httpx.TimeoutException:
            raise TimeoutError(f"{route} gave no answer in {patience} s.") from None

    def send(self, patience: float = PATIENCE, **fields: Any) -> httpx.Response:
        """The response to a greedy completion with these further fields."""
        body = {"model": self.model, "prompt": PROMPT, "temperature": 0}
        body |= {"max_tokens": 5, "return_token_ids": True}
        return self.post("/v1/completions", body | fields, patience)

    def choices(self, **fields: Any) -> list[dict[str, Any]]:
        """Those of `send`. Raises `Fault` if it is refused."""
        return accepted(self.send(**fields)).json()["choices"]

    def ids(self, **fields: Any) -> list[int]:
        return self.choices(**fields)[0]["token_ids"]

    def require_own_model(self) -> None:
        """Raises unless a plain request gets what the model's weights give."""
        require_model(self.reference, PROMPT, self.ids(ignore_eos=True))

    def on_ranks(self, method: str, **kwargs: str) -> list[Any]:
        """What the method of each worker returns."""
        answer = self.post("/collective_rpc", {"method": method, "kwargs": kwargs})
        return accepted(answer).json()["results"]

    def metric(self, name: str) -> float:
        """The sum of its series, or 0 if there is none."""
        text = self._http.get("/metrics", follow_redirects=True, timeout=PATIENCE).text
        families = text_string_to_metric_families(text)
        samples = (sample for family in families for sample in family.samples)
        return sum(each.value for each in samples if each.name == f"vllm:{name}")

    def steps(self) -> int:
        """How many of the engine's steps have given tokens."""
        return round(self.metric("iteration_tokens_total_count"))


def accepted(answer: httpx.Response) -> httpx.Response:
    require(answer.is_success, f"{answer.url.path} answered {described(answer)}")
    return answer


def require_refusal(answer: httpx.Response, cause: str, what: str) -> None:
    """Raises unless it is a 400 that names the cause. `what` is the request."""
    is_right = answer.status_code == 400 and cause in answer.text
    require(is_right, f"{what} got {described(answer)}")


def described(answer: httpx.Response) -> str:
    """Its status, and an error's message."""
    if answer.is_success:
        return f"{answer.status_code}, as if nothing were wrong."
    try:
        return f"{answer.status_code}: {answer.json()['error']['message']}"
    except (ValueError, KeyError, TypeError):
        return f"{answer.status_code}: {answer.text}"

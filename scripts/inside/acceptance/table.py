"""The table's rows, which are the README's features, and its columns."""

from dataclasses import dataclass

from vllm_patches.host.errors import Failure

PLAIN, SPECULATION, ADAPTERS, RANKS = "plain", "speculation", "adapters", "ranks"
COLUMNS = {
    PLAIN: "Plain",
    SPECULATION: "Speculation",
    ADAPTERS: "Adapters",
    RANKS: "Two ranks",
}


@dataclass(frozen=True)
class Row:
    check: str
    """Its function in `checks`, and the word that selects it."""
    feature: str
    """As the README has it, without links."""
    columns: tuple[str, ...] = tuple(COLUMNS)
    """Those in which the feature can be used."""


ROWS = [
    Row("response_format", "`response_format` gives valid JSON, with no key twice"),
    Row("tool_calls", "A required tool call has valid arguments, in JSON or XML"),
    Row(
        "padding", "Padding ids are never sampled, and the mask follows weight updates"
    ),
    Row("mismatched_rows", "Checkpoints whose rows differ from `vocab_size` load"),
    Row(
        "added_tokens",
        "A LoRA that adds tokens is served as peft saved it, "
        "with its tokenizer and chat template",
        (SPECULATION, ADAPTERS, RANKS),
    ),
    Row(
        "rollouts",
        "Rollouts under a constraint jump, with logprobs that a trainer can reproduce",
    ),
    Row("draft_model", "A draft model may have other padding", (SPECULATION,)),
    Row("processors", "Per-request logits processors, in Python and over HTTP"),
    Row(
        "samplers",
        "DRY, XTC, top-n-sigma, typical sampling and an n-gram ban, "
        "by llama.cpp's fields",
    ),
    Row("guided_fields", "`guided_*` fields are served"),
    Row("jump_forward", "Jump-forward appends forced text in one step"),
    Row("limits", "A request past a limit gets a 400"),
    Row("slow_constraint", "A constraint that compiles too slowly is stopped"),
    Row("failing_request", "A failing request ends alone, with its cause"),
    Row("broken_checkpoint", "Broken checkpoints are noticed"),
]


def select(words: list[str]) -> tuple[list[Row], list[str]]:
    """The rows and the columns that the words name; all, of a kind that none names."""
    names = [row.check for row in ROWS]
    for word in words:
        if word not in (*names, *COLUMNS):
            raise Failure(
                f"No row or column is called {word!r}. Choose from the rows "
                f"{', '.join(names)}, and the columns {', '.join(COLUMNS)}."
            )
    rows = [row for row in ROWS if row.check in words] or ROWS
    columns = [column for column in COLUMNS if column in words] or list(COLUMNS)
    if not any(column in row.columns for row in rows for column in columns):
        raise Failure("None of these rows is checked in these columns. Omit a word.")
    return rows, columns

"""The checks of `make accept`, on one server that has the options of a column."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from acceptance import installation, setups
from acceptance.checks import CHECKS
from acceptance.jump_ratio import cost_of_order
from acceptance.models import CAT, DOG, Models
from acceptance.served import Fault, Served
from acceptance.table import ADAPTERS, ROWS, SPECULATION
from engines import PROMPT, serve

# The GPU model runner is slow here, so it gets what only speculation shows.
CASES = [
    pytest.param(
        row.check,
        marks=pytest.mark.once if ADAPTERS in row.columns else pytest.mark.gpu_runner,
    )
    for row in ROWS
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def served(models, runner, tmp_path_factory):
    column = ADAPTERS if runner == "cpu" else SPECULATION
    checks = list(CHECKS) if runner == "cpu" else ["draft_model"]
    installed = installation.find()
    model, *flags = setups.arguments(installed, models, column, checks)
    log = tmp_path_factory.mktemp("server") / "log"
    with pytest.MonkeyPatch.context() as patch:
        for name, value in setups.variables(installed, column).items():
            patch.setenv(name, value)
        with serve(model, log, "--dtype=auto", *flags) as server:
            patch.undo()
            yield Served(str(server.http.base_url).rstrip("/"), models, column)


@pytest.mark.parametrize("check", CASES)
def test_a_row(served, check):
    CHECKS[check](served)


@pytest.mark.once
def test_what_the_report_says_of_the_engine(served):
    (rank,) = served.on_ranks("describe_rank")
    assert (rank["dtype"], rank["graphs"]) == ("bfloat16", 0)
    assert 6 <= cost_of_order(served).steps < 40


@pytest.mark.once
@pytest.mark.parametrize("check", ["mismatched_rows", "rollouts", "samplers"])
def test_an_adapter_that_had_no_effect_would_be_noticed(served, check, monkeypatch):
    monkeypatch.setattr(served, "model", setups.MODEL)
    with pytest.raises(Fault):
        CHECKS[check](served)


@pytest.mark.once
@pytest.mark.parametrize("ignored", ["old", "with_old_file"])
def test_a_reload_that_had_no_effect_would_be_noticed(served, ignored, monkeypatch):
    on_ranks = served.on_ranks

    def without_that_reload(method, weights_path):
        if weights_path != str(getattr(served.models, ignored)):
            on_ranks(method, weights_path=weights_path)

    monkeypatch.setattr(served, "on_ranks", without_that_reload)
    with pytest.raises(Fault):
        CHECKS["broken_checkpoint"](served)


@pytest.mark.once
@pytest.mark.parametrize("name", ["lora", "pets"])
def test_peft_reads_the_adapters_as_the_checks_do(models, name):
    base = AutoModelForCausalLM.from_pretrained(models.padded, dtype=torch.float32)
    loaded = PeftModel.from_pretrained(base, getattr(models, name))
    prompt = [CAT, *PROMPT, DOG]
    theirs = loaded(torch.tensor([prompt])).logits[0, -1:]
    ours = getattr(models, f"with_{name}").logits(prompt, [0])
    assert torch.allclose(ours, theirs, atol=1e-3)

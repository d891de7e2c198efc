"""The batched built-ins against their definitions, and what they cost a device."""

import math
import random
import re

import pytest
import torch

import sampler_rules
from batching import Sequence, admitting, step_of
from test_device import Scratch, no_waiting
from tiny import PIECES, SIZE, Tokenizer, spec
from vllm.logits_specs import LogitsSpecError, Registry, Vocabulary, breakers
from vllm.logits_specs.builtins.truncation import Xtc
from vllm.logits_specs.runtime import batches
from vllm.logits_specs.runtime.batches import run_batched, run_batched_now
from vllm.logits_specs.runtime.layout import Layout, Rows
from vllm.logits_specs.sampler_fields import with_sampler_specs

A, B, C, NEWLINE = (byte + 2 for byte in b"abc\n")
KE, QUOTE, USER = map(PIECES.index, ["▁ke", '":', "<|user|>"])
# Each of these has only one spelling in the drawn tokens, after its first token.
BREAKERS = ["\n", ":", "c", "ab", "abc", "ea", "eab", "\nb", "<|user|>", ">a", ""]
ARGUMENTS = {
    "no_repeat_ngram": lambda rng: {
        "size": (size := rng.randint(1, 5)),
        "window": rng.choice([None, size + rng.randint(0, 9)]),
        "include_prompt": rng.random() < 0.5,
    },
    "dry": lambda rng: {
        "multiplier": rng.choice([0, 0.01, 0.8, 3]),
        "base": rng.choice([1, 1.01, 1.75, 30]),
        "allowed_length": rng.randint(0, 4),
        "window": rng.choice([None, None, -1, rng.randint(0, 20)]),
        "sequence_breakers": rng.sample(BREAKERS, rng.randint(0, 3)),
    },
    "top_n_sigma": lambda rng: {"n": rng.choice([-1, 0, 0.01, rng.uniform(0, 4)])},
    "typical": lambda rng: {"p": rng.choice([0, 1, rng.random(), rng.random()])},
    "xtc": lambda rng: {
        "probability": rng.choice([0, 1, 1, 1]),
        "threshold": rng.choice([0, 0.6, rng.uniform(0, 0.2), rng.uniform(0, 0.05)]),
    },
}
ON = {
    "no_repeat_ngram": {"size": 3, "include_prompt": True},
    "dry": {"multiplier": 0.8, "sequence_breakers": []},
    "top_n_sigma": {"n": 1},
    "typical": {"p": 0.9},
    "xtc": {"probability": 0.5},
}


@pytest.fixture(scope="module")
def admit(registry):
    return admitting(registry)


def draw_sequence(rng, names, with_drafts):
    """Its tokens mostly repeat a pattern."""
    alphabet = rng.sample([A, A, B, B, C, NEWLINE, KE, QUOTE, USER], 4)
    pattern = rng.choices(alphabet, k=rng.randint(1, 7))
    noise = rng.choice([0, 0.05, 0.3])
    ids = [rng.choice(alphabet) if rng.random() < noise else i for i in pattern * 50]
    prompt = rng.randint(1, 12)
    output = prompt + rng.randint(0, 33)
    end = output + rng.randint(0, 3) * with_drafts
    specs = [spec(name, **ARGUMENTS[name](rng)) for name in names if rng.random() < 0.8]
    return Sequence(specs, ids[:prompt], ids[prompt:output], ids[output:end])


def draw_logits(rng, rows):
    """Flat or peaked, with ties, and with few or many masked ids."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    logits = torch.randn(rows, SIZE, generator=generator) * rng.choice([0.5, 3, 10])
    masked = torch.rand(rows, SIZE, generator=generator) < rng.choice([0, 0.1, 0.99])
    masked[:, 9] = False
    rounded = logits.bfloat16().float() if rng.random() < 0.5 else logits
    return rounded.masked_fill(masked, -math.inf)


def by_definition(registry, sequence, output, scores):
    table = registry.vocabulary.table
    texts = [*table.texts]
    for name, i in table.named_ids.items():
        texts[i] = name.encode()
    history = {"prompt": sequence.prompt, "output": output}
    more = {"no_repeat_ngram": history, "dry": history | {"texts": texts}}
    for each in sorted(sequence.specs, key=lambda s: s["name"] != "no_repeat_ngram"):
        rule = getattr(sampler_rules, each["name"])
        scores = rule(scores, **more.get(each["name"], {}), **each["args"])
    return scores


@pytest.mark.parametrize(
    "names", [*([name] for name in ARGUMENTS), [*ARGUMENTS]], ids=str
)
def test_against_its_definition(registry, admit, device, names, monkeypatch):
    """Each row has its own arguments, and under speculation its own history."""
    rng, changed = random.Random(0), 0
    for _ in range(60 if names == ["dry"] else 20):
        with_drafts = rng.random() < 0.5
        orders = (rng.sample(names, len(names)) for _ in range(rng.randint(1, 8)))
        sequences = [draw_sequence(rng, order, with_drafts) for order in orders]
        rows = [(each, output) for each in sequences for output in each.outputs()]
        given = draw_logits(rng, len(rows))
        monkeypatch.setattr(batches, "_CELLS_ON_THE_HOST", SIZE * rng.choice([3, 99]))
        steps, layout = step_of(registry, admit, sequences, device, rng.randint(0, 2))
        logits = given.to(device, copy=True)
        with no_waiting(device):
            assert not run_batched(steps, logits, layout).failures
        for row, before, after in zip(
            rows, given.tolist(), logits.tolist(), strict=True
        ):
            right = by_definition(registry, *row, before)
            assert after == pytest.approx(right, rel=1e-4, abs=1e-4), row
            changed += right != before
    assert changed > 30


def run(registry, admit, sequences, logits):
    steps, layout = step_of(registry, admit, sequences, logits.device)
    assert not run_batched_now(steps, logits, layout)
    return logits


@pytest.mark.parametrize("name", ["dry", "top_n_sigma", "typical", "xtc"])
def test_a_sampler_leaves_the_only_token_and_survives_none(
    registry, admit, device, name
):
    strongest = {
        "dry": {"multiplier": 1e300, "base": 1e300},
        "top_n_sigma": {"n": 1e-300},
        "typical": {"p": 0},
        "xtc": {"probability": 1, "threshold": 0},
    }
    logits = torch.full((4, SIZE), -math.inf, device=device)
    logits[0, A], logits[2, A], logits[3, A] = -3, math.nan, math.inf
    sequences = [Sequence([spec(name, **strongest[name])], [A] * 40)] * 4
    run(registry, admit, sequences, logits)
    assert logits[0].isfinite().nonzero().tolist() == [[A]] and logits[0, A] > -1e5


def test_an_ngram_ban_that_leaves_no_token_fails_its_sequence(registry, admit, device):
    logits = torch.full((2, SIZE), -math.inf, device=device)
    logits[:, A] = 1
    ban = [spec("xtc", probability=1), spec("no_repeat_ngram", size=1)]
    sequences = [Sequence(ban, [A], [B]), Sequence(ban, [B], [A])]
    steps, layout = step_of(registry, admit, sequences, device)
    ((place, failure),) = run_batched_now(steps, logits, layout).items()
    assert place == 1 and "[1] (no_repeat_ngram): left no token" in str(failure)
    assert logits.isfinite().any(1).all()


@pytest.mark.parametrize("name", ["dry", "no_repeat_ngram"])
def test_ids_that_have_no_score_harm_none(registry, admit, device, name):
    """A prompt may have such ids for media, and a draft that is withdrawn is -1."""
    specs = [spec(name, **ON[name])]
    sequences = [Sequence(specs, [SIZE + 9] * 9), Sequence(specs, [0], [], [-1] * 5)]
    steps, layout = step_of(registry, admit, sequences, device)
    logits = torch.zeros(7, SIZE, device=device)
    assert not run_batched(steps, logits, layout).failures and not logits.any()


def test_an_ngram_of_thousands_of_tokens(registry, admit, device):
    ids = random.Random(0).choices([A, B], k=3000)
    sizes = [3001, 3002, 2**63]
    bans = ([spec("no_repeat_ngram", size=size)] for size in sizes)
    sequences = [Sequence(ban, [A], [NEWLINE, *ids, C, *ids]) for ban in bans]
    logits = run(registry, admit, sequences, torch.zeros(3, SIZE, device=device))
    assert logits.isneginf().nonzero().tolist() == [[0, C]]


def test_a_breaker_that_is_spelled_in_bytes(registry, admit, device):
    ids = [A, B, *(byte + 2 for byte in "🙂".encode()), A]
    given = ([spec("dry", multiplier=1, sequence_breakers=[s])] for s in "🙂🙃")
    sequences = [Sequence(specs, [*ids, C, *ids]) for specs in given]
    logits = run(registry, admit, sequences, torch.zeros(2, SIZE, device=device))
    assert logits[:, C].tolist() == pytest.approx([0, -(1.75**5)], rel=1e-5)


def test_xtc_acts_as_often_as_asked_by_seed_and_position(registry, admit, device):
    def acts(sequences):
        logits = torch.full((len(sequences), SIZE), -9.0, device=device)
        logits[:, A], logits[:, B] = 9, 8
        return run(registry, admit, sequences, logits)[:, A].isneginf().tolist()

    specs = [spec("xtc", probability=0.3)]
    by_seed = [Sequence(specs, seed=seed) for seed in range(1000)]
    by_position = [Sequence(specs, output=[A] * count) for count in range(1000)]
    for sequences in by_seed, by_position:
        found = acts(sequences)
        assert 250 < sum(found) < 350
        assert 60 < sum(a and b for a, b in zip(found, found[1:], strict=False)) < 120
        assert acts(sequences[::-7]) == found[::-7]


def test_a_class_runs_once_for_the_batch(registry, admit, monkeypatch):
    sizes = []
    monkeypatch.setattr(Xtc, "process", staticmethod(lambda x, _: sizes.append(len(x))))
    lists = [["xtc"], ["dry", "xtc"], [], ["dry", "typical", "xtc"]]
    sequences = [Sequence([spec(n, **ON[n]) for n in names]) for names in lists]
    run(registry, admit, sequences, torch.zeros(4, SIZE))
    assert sizes == [3]


def test_breakers_are_found_once_and_at_admission(registry, monkeypatch):
    calls, pack = [], breakers.BreakerSearch.pack
    monkeypatch.setattr(
        breakers.BreakerSearch, "pack", lambda *args: calls.append(1) or pack(*args)
    )
    admit = admitting(registry)
    admitted = [admit([spec("dry", multiplier=n)]) for n in (0.11, 0.12)]
    assert len(calls) == 1
    run(registry, admit, [Sequence(each) for each in admitted], torch.zeros(2, SIZE))
    assert len(calls) == 1


def test_each_request_may_have_breakers_of_its_own(registry, admit, monkeypatch):
    """No step but the first unpacks them."""
    given = (
        [spec("dry", multiplier=1, sequence_breakers=[f"a{n}"])] for n in range(99)
    )
    sequences = [Sequence(specs) for specs in given]
    run(registry, admit, sequences, torch.zeros(99, SIZE))
    monkeypatch.delattr(breakers.zlib, "decompress")
    run(registry, admit, sequences, torch.zeros(99, SIZE))


@pytest.mark.parametrize("count", [20, 99], ids=["keys", "cuts"])
def test_breakers_that_span_tokens_in_too_many_ways_are_refused(count):
    tokenizer = Tokenizer()
    tokenizer.pieces |= {len(PIECES) + n: "-" * (n + 2) for n in range(99)}
    admit = admitting(Registry(Vocabulary(SIZE + 99, lambda: tokenizer)))
    rules = ["-" * 100 + str(n) for n in range(count)]
    ids = tokenizer.get_vocab()
    tokenizer.encode = lambda text, **_: [
        ids.get(piece) or ord(piece) + 2 for piece in re.findall("(?s)-+|.", text)
    ]
    admit([spec("dry", multiplier=1, sequence_breakers=rules[:5])])
    with pytest.raises(LogitsSpecError, match="span tokens in too many ways"):
        admit([spec("dry", multiplier=1, sequence_breakers=rules)])


def test_a_repeat_that_reaches_the_start(registry, admit, device):
    """Id 0 adds nothing to a hash."""
    specs = [spec("dry", multiplier=1, base=1.01, sequence_breakers=[])]
    sequences = [Sequence(specs, [token] * 260) for token in (0, A)]
    logits = run(registry, admit, sequences, torch.zeros(2, SIZE, device=device))
    assert logits.sum(1).tolist() == pytest.approx([-(1.01**257)] * 2, rel=1e-4)


def test_rows_without_a_sequence_take_no_room():
    """On 0.3.3, `prompt_logprobs` gives each token of a prompt a row."""
    layout = Layout.of_lists([[]] * 999 + [[A] * 999 + [B]], torch.device("cpu"))
    assert layout.token_ids.numel() <= 2000
    assert Rows(layout, [999]).last_tokens(2).tolist() == [[A, B]]


@pytest.mark.parametrize("name", ON)
def test_scratch_memory_is_bounded(device, monkeypatch, name):
    """At a GPU's size of a call: with many scores, and with long histories."""
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    shapes, args = [(256 << 10, 10)], ON[name]
    shapes += [(1024, 128 << 10)] if name in ("dry", "no_repeat_ngram") else []
    if name == "dry":  # No repeat is too long to count.
        args = args | {"base": 1.000001}
    for size, length in shapes:
        registry = Registry(Vocabulary(size, lambda: None))
        sequences = [Sequence([spec(name, **args)], [A, B] * (length // 2))] * 49
        steps, layout = step_of(registry, admitting(registry), sequences, device)
        logits = torch.zeros(len(sequences), size, device=device)
        with Scratch() as scratch:
            assert not run_batched(steps, logits, layout).failures
        assert 0 < scratch.peak < 256 << 20


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (spec("dry", multiplier=-1), "multiplier must be a number of at least 0"),
        (spec("dry", multiplier=1, base=0.5), "base must be a number of at least 1"),
        (spec("dry", multiplier=1, allowed_length=1.5), "an integer of at least 0"),
        (spec("dry", multiplier=1, window=-2), "window must be an integer of at"),
        (spec("dry", multiplier=1, sequence_breakers=":"), "a list of at most 256"),
        (spec("dry", multiplier=1, sequence_breakers=["a" * 257]), "256 characters"),
        (spec("xtc", probability=1.5), "probability must be a number from 0 to 1"),
        (spec("xtc", probability=1, threshold=True), "threshold must be a number from"),
        (spec("top_n_sigma", n="1"), "n must be a number, got '1'"),
        (spec("typical", p=-0.1), "p must be a number of at least 0"),
        (spec("typical"), "It takes: p"),
        (spec("no_repeat_ngram", size=2, include_prompt=1), "true or false"),
    ],
)
def test_an_argument_out_of_range_is_refused(admit, entry, message):
    with pytest.raises(LogitsSpecError, match=message):
        admit([entry])


def test_body_fields_become_specs_in_llama_cpps_order():
    body = {"xtc_probability": 0.5, "typical_p": 0.9, "top_n_sigma": 2, "model": "m"}
    body |= {"dry_multiplier": 0.8, "dry_penalty_last_n": 64.0, "dry_base": None}
    body |= {"dry_sequence_breakers": '["\\n"]', "no_repeat_ngram_size": 3}
    assert with_sampler_specs(body | {"logits_processors": [spec("own")]}) == {
        "model": "m",
        "logits_processors": [
            spec("own"),
            spec("no_repeat_ngram", size=3, include_prompt=True),
            spec("dry", multiplier=0.8, window=64, sequence_breakers=["\n"]),
            spec("top_n_sigma", n=2),
            spec("typical", p=0.9),
            spec("xtc", probability=0.5),
        ],
    }


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 0, "dry_base": 0, "dry_sequence_breakers": 7},
        {"dry_multiplier": 1, "dry_penalty_last_n": 0},
        {"dry_base": 2, "xtc_threshold": 0.2, "typical_p": None},
        {"xtc_probability": 0, "typical_p": 1, "top_n_sigma": -1},
        {"xtc_probability": 1, "xtc_threshold": 1, "top_n_sigma": 0},
        {"no_repeat_ngram_size": 0},
    ],
)
def test_fields_that_are_off_change_nothing(fields):
    beams = {"use_beam_search": True}
    assert with_sampler_specs(beams | fields) == beams

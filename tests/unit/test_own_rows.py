"""The slots that hold adapters' own rows, against a table for each request."""

import random

import pytest
import torch

from vllm.vocab.own_rows.differences import OwnRows
from vllm.vocab.own_rows.slots import EmbeddingSlots, HeadSlots, Room

FIRST, IDS, WIDTH, SLOTS = 40, 24, 8, 3


def make(device, slots):
    room = Room(FIRST, IDS, WIDTH, SLOTS, 6, 2, torch.float32, torch.device(device))
    head = HeadSlots(room, slots, has_bias=True)
    head.batch_slots = frozenset(range(SLOTS))
    return EmbeddingSlots(room, slots), head


def draw_rows(rng, may_be_whole):
    kind = rng.choice(["none", "some", "whole" if may_be_whole else "some"])
    if kind == "none":
        return None
    ids = sorted(rng.sample(range(IDS), rng.randint(1, 6)))
    if kind == "whole":
        ids = range(rng.randint(IDS - 3, IDS))
    count = len(ids)
    weight, bias = torch.randn(count, WIDTH), torch.randn(count)
    return OwnRows(torch.tensor(ids), weight, bias, kind == "whole")


@pytest.mark.parametrize("seed", range(5))
def test_each_token_and_each_score_comes_from_its_own_table(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    slots = torch.zeros(32, dtype=torch.long, device=device)
    embedding, head = make(device, slots)
    base = torch.randn(IDS, WIDTH + 1)  # The last column is the head's bias.
    tables = dict.fromkeys(range(-1, SLOTS), base)
    for slot in [*range(SLOTS), *rng.choices(range(SLOTS), k=20)]:
        own = draw_rows(rng, may_be_whole=slot < 2)
        embedding.set(slot, own, whole_slot=slot % 2)
        head.set(slot, own, whole_slot=slot % 2)
        tables[slot] = base.clone()
        if own:
            tables[slot][own.positions] = torch.cat([own.weight, own.bias[:, None]], 1)

        batch = rng.choices(range(-1, SLOTS), k=20)
        slots[:20] = torch.tensor(batch)
        chosen = torch.stack([tables[each] for each in batch])
        # Other ranks hold the ids on both sides, and this one gives zeros for them.
        ids = torch.randint(FIRST - 2, FIRST + IDS + 2, (20,))
        places = (ids - FIRST).clamp(0, IDS - 1)
        is_held = (places == ids - FIRST)[:, None]
        looked_up = (base[places, :-1] * is_held).to(device)
        embedded = embedding.replace(ids.to(device), looked_up).cpu()
        assert torch.equal(embedded, chosen[range(20), places, :-1] * is_held)

        hidden = torch.cat([torch.randn(20, WIDTH), torch.ones(20, 1)], 1)
        logits = (hidden @ base.T).to(device)
        head.replace(hidden[:, :-1].to(device), logits)
        expected = torch.einsum("bw,biw->bi", hidden, chosen)
        torch.testing.assert_close(logits.cpu(), expected, atol=1e-2, rtol=0)


def test_no_step_reads_from_the_device():
    """Tensors on the meta device have no values, so reading one raises."""
    embedding, head = make("meta", torch.zeros(32, dtype=torch.long, device="meta"))
    for slot, ids in enumerate([[1, 5], range(IDS)]):
        count = len(ids)
        own = OwnRows(
            torch.tensor(ids), torch.ones(count, WIDTH), torch.ones(count), slot
        )
        embedding.set(slot, own, 0)
        head.set(slot, own, 0)
    hidden = torch.zeros(20, WIDTH, device="meta")
    ids = torch.zeros(20, dtype=torch.int32, device="meta")
    assert embedding.replace(ids, hidden).shape == (20, WIDTH)
    head.replace(hidden, torch.zeros(20, IDS, device="meta"))
    with pytest.raises(RuntimeError):
        ids.any().item()


def test_one_graph_serves_every_adapter_of_the_embedding(device):
    slots = torch.zeros(32, dtype=torch.long, device=device)
    embedding, _ = make(device, slots)
    graphs = []
    compiled = torch.compile(
        embedding.replace,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    ids, zeros = torch.full((4,), FIRST).to(device), torch.zeros(4, WIDTH).to(device)
    for count in (0, 2, IDS):
        own = OwnRows(torch.arange(count), torch.ones(count, WIDTH), None, count == IDS)
        embedding.set(0, own if count else None, 1)
        assert compiled(ids, zeros).all() == bool(count)
    assert len(graphs) == 1

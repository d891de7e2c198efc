"""`ray.data.llm` and `ray.serve.llm`, in a network that has only loopback.

conftest.py collects this only for the release that Ray pins. ray_llm.py does all the
work at once, and the tests judge its report.
"""

import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from engines import SMALL, home_for_ray, stop
from processors import FAULTY, faulty, spec

pytestmark = [pytest.mark.once, pytest.mark.timeout(1200)]

TOKENS = 1000


def with_key(key, value):
    shape = {"type": "object", "properties": {key: value}, "required": [key]}
    return spec("json_schema", schema=shape | {"additionalProperties": False})


# Each kind of spec, with a pattern for all that it allows.
GOOD = {
    "regex": ([spec("regex", pattern="[0-9]{3}-[0-9]{4}")], r"\d{3}-\d{4}"),
    "choice": ([spec("choice", choices=["yes", "no"])], "yes|no"),
    "schema": ([with_key("a", {"type": "boolean"})], '{"a": ?(true|false)}'),
    "other schema": ([with_key("b", {"enum": [1, 2]})], '{"b": ?[12]}'),
}
SPECS = {name: specs for name, (specs, _) in GOOD.items()} | {
    "none": [],
    "broken": [spec("regex", pattern="(")],
    "raises": [faulty("raise")],
}
BROKEN = "logits_processors[0] (regex): cannot compile the regex"
RAISED = f"logits_processors[0] ({FAULTY}): ZeroDivisionError"

# Ray stores a block with a `LogitsSpec` as pickle, and the last two as Arrow structs.
BLOCKS = [[(name, False) for name in SPECS]] * 6
BLOCKS += [[("none", False)] * len(SPECS), [(name, True) for name in SPECS]]
ROWS = [row for block in BLOCKS for row in block]

# In this order, so that good requests follow bad ones.
BODIES = {name: {"logits_processors": specs} for name, specs in reversed(SPECS.items())}
BODIES["guided"] = {"guided_choice": ["yes", "no"]}
ROUTES = {
    "chat": (True, False),
    "chat stream": (True, True),
    "completion": (False, False),
    "completion stream": (False, True),
}
REQUESTS = list(itertools.product(ROUTES, BODIES))


def work_for(model):
    ids = itertools.count()
    blocks = [
        [
            {"id": next(ids), "specs": json.dumps(SPECS[name]), "as_dicts": as_dicts}
            for name, as_dicts in block
        ]
        for block in BLOCKS
    ]
    ours = {"allowed_logits_processors": [FAULTY], "jump_forward": True}
    return {
        "model": model,
        "options": SMALL | ours,
        "blocks": blocks,
        "requests": [[*ROUTES[route], BODIES[name]] for route, name in REQUESTS],
    }


@pytest.fixture(scope="module")
def report(padded, tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    work, found, log = home / "work.json", home / "report.json", home / "log"
    work.write_text(json.dumps(work_for(padded)))
    # Only root can have a network namespace without a user namespace around it.
    command = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
    command += [sys.executable, Path(__file__).with_name("ray_llm.py"), work, found]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    # The path of a socket has at most 107 bytes, too few for pytest's folders.
    with tempfile.TemporaryDirectory() as short, log.open("w") as out:
        env |= {"HOME": home_for_ray(home), "RAY_TMPDIR": short, "HF_HUB_OFFLINE": "1"}
        with subprocess.Popen(command, env=env, stdout=out, stderr=out) as process:
            try:
                process.wait()
            finally:
                stop(process)
    assert process.returncode == 0, f"{log} ends with:\n{log.read_text()[-5000:]}"
    return json.loads(found.read_text())


def rows_of(report, name, as_dicts=False):
    rows = [row for row in report["rows"] if ROWS[row["id"]] == (name, as_dicts)]
    assert len(rows) == ROWS.count((name, as_dicts)) > 0
    return rows


class TestData:
    @pytest.mark.parametrize("name", GOOD)
    def test_each_row_follows_its_own_spec(self, report, name):
        for row in rows_of(report, name):
            assert not row["error"] and re.fullmatch(GOOD[name][1], row["text"])

    def test_padding_is_never_sampled(self, report):
        free = rows_of(report, "none")
        ids = [i for row in free for i in row["ids"]]
        assert not any(row["error"] for row in free)
        assert len(ids) > 200 and max(ids) < TOKENS

    def test_two_engines_share_the_rows(self, report):
        """Each numbers its requests from 0."""
        numbers = [row["request_id"] for row in report["rows"] if not row["error"]]
        assert max(map(numbers.count, numbers)) == 2

    @pytest.mark.parametrize(
        ("name", "cause"), [("broken", BROKEN), ("raises", RAISED)]
    )
    def test_a_bad_row_fails_alone_with_its_cause(self, report, name, cause):
        assert all(cause in row["error"] for row in rows_of(report, name))

    @pytest.mark.parametrize("name", GOOD)
    def test_a_dict_that_arrow_merged_with_others_is_refused(self, report, name):
        (row,) = rows_of(report, name, as_dicts=True)
        assert "logits_processors[0]" in row["error"]


@pytest.mark.parametrize("route", ROUTES)
class TestServe:
    @pytest.fixture
    def replies(self, report, route):
        pairs = zip(REQUESTS, report["replies"], strict=True)
        return {name: reply for (own, name), reply in pairs if own == route}

    def test_specs_hold_after_requests_that_failed(self, replies):
        for name, (_, pattern) in GOOD.items():
            assert re.fullmatch(pattern, replies[name]["text"])

    def test_a_guided_field_holds(self, replies):
        assert replies["guided"]["text"] in ("yes", "no")

    def test_padding_is_never_sampled(self, replies):
        ids = replies["none"]["ids"]
        assert len(ids) > 20 and max(ids) < TOKENS

    def test_a_bad_spec_is_a_400(self, replies):
        assert replies["broken"]["status"] == 400
        assert BROKEN in replies["broken"]["error"]

    def test_a_processor_that_raises_ends_with_its_cause(self, replies, route):
        reply = replies["raises"]
        assert int(reply["event" if "stream" in route else "status"]) == 400
        assert RAISED in reply["error"]

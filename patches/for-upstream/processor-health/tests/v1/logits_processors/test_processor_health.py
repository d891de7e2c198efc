# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A health check fails while a worker is in a processor, and only then."""

import time
from types import SimpleNamespace

import pytest

from vllm.logits_specs.runtime.watch import running
from vllm.logits_specs.v1.frontend.health import check_processors, note_engine_core
from vllm.logits_specs.v1.stalls import watch_this_worker
from vllm.v1.engine.exceptions import EngineUnhealthyError

pytestmark = pytest.mark.skip_global_cleanup


class Client:
    pass


def test_a_call_that_takes_too_long(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_RPC_BASE_PATH", str(tmp_path))
    monkeypatch.setenv("VLLM_MAX_PROCESSOR_SECONDS", "0.01")
    model = SimpleNamespace(allowed_logits_processors=["a:b"])
    config, client, other = SimpleNamespace(model_config=model), Client(), Client()
    note_engine_core(client, "1")
    note_engine_core(other, "2")
    watch_this_worker("1")
    with running("a:b"):
        time.sleep(0.02)
        check_processors(other, config)
        with pytest.raises(EngineUnhealthyError, match="a:b has not returned"):
            check_processors(client, config)
    check_processors(client, config)

"""TRL's server mode reads /server_info, which runs pip in the server's environment."""

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from engines import engine_config
from vllm.entrypoints.serve.dev.server_info.api_router import attach_router


@pytest.mark.once
def test_it_answers_in_the_environment_of_make_env(padded):
    app = FastAPI()
    app.state.vllm_config = engine_config(padded)
    attach_router(app)
    client = TestClient(app, raise_server_exceptions=False)
    answer = client.get("/server_info", params={"config_format": "json"})
    assert answer.status_code == 200
    assert "torch==" in answer.json()["system_env"]["pip_packages"]

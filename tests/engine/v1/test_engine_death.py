"""That a requested shutdown still gives 0 is checked by the `server` fixture."""

import pytest

from engines import serve


@pytest.mark.once
def test_the_server_exits_non_zero(padded, tmp_path):
    with serve(padded, tmp_path / "log") as server:
        assert server.complete().is_success
        (core,) = (p for p in server.family() if "EngineCore" in " ".join(p.cmdline()))
        core.kill()
        assert server.process.wait(120) == 1
    assert "The engine died" in server.log.read_text()

"""The CPU wheel has no Rust binary, so a script answers its dry run."""

import os

import pytest

pytestmark = [pytest.mark.once, pytest.mark.since("0.36.0")]


@pytest.fixture
def choose(padded, tmp_path, monkeypatch, log):
    """Gives the choice of `vllm serve` for a setting and flags, and its warnings."""
    from vllm import envs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    binary = tmp_path / "vllm-rs"
    binary.write_text("#!/bin/sh\necho '{\"supported\": true}'\n")
    binary.chmod(0o755)
    monkeypatch.setenv("VLLM_RUST_FRONTEND_PATH", str(binary))
    monkeypatch.setenv("VLLM_PLUGINS", "")
    envs.disable_envs_cache()  # An earlier test's engine has turned it on.

    def chosen(setting, *flags):
        monkeypatch.setenv("VLLM_USE_RUST_FRONTEND", setting)
        command, parser = ServeSubcommand(), FlexibleArgumentParser()
        command.subparser_init(parser.add_subparsers(dest="subparser"))
        command.validate(parser.parse_args(["serve", padded, *flags]))
        return os.environ["VLLM_USE_RUST_FRONTEND"], len(log("front end bypasses"))

    return chosen


@pytest.mark.parametrize("setting", ["0", "auto"])
def test_python_serves_unless_rust_is_asked_for(choose, setting):
    assert choose(setting) == ("0", 0)


@pytest.mark.parametrize(
    "asked", [["1"], ["1", "--headless"], ["auto", "--grpc-port=1"]], ids=" ".join
)
def test_rust_comes_with_a_warning(choose, asked):
    assert choose(*asked) == ("1", 1)

"""Runs uv against the index that pip is configured for."""

import os
from pathlib import Path

from uv import find_uv_bin

from . import paths, pip_config, process


def run(what: str, *args: str | Path, main_index_only: bool = False) -> None:
    """Run uv quietly. Raises `Failure`, which names the step as `what`."""
    env = process.environment(
        UV_CACHE_DIR=os.environ.get("UV_CACHE_DIR") or str(paths.CACHE / "uv"),
        UV_NO_CONFIG="1",
        UV_PYTHON_DOWNLOADS="never",
        **index_settings(main_only=main_index_only),
    )
    command = [find_uv_bin(), *args]
    if args[0] == "pip" and not pip_config.configured().main:
        command.append("--no-index")
    process.run_logged(what, command, env)


def index_settings(
    *, main_only: bool = False, remote_only: bool = False
) -> dict[str, str]:
    """pip's index settings, as variables for uv.

    As variables, where credentials in URLs are not on show.
    """
    config = pip_config.configured()

    def usable(place: str) -> bool:
        local = "://" in place or Path(place).exists()
        return is_remote(place) or (local and not remote_only)

    settings = {
        "UV_DEFAULT_INDEX": config.main,
        "UV_INSECURE_HOST": " ".join(config.trusted_hosts),
        "UV_HTTP_TIMEOUT": str(max(60, int(config.timeout))),
        "SSL_CERT_FILE": config.cert,
        "SSL_CLIENT_CERT": config.client_cert,
        "HTTP_PROXY": config.proxy,
        "HTTPS_PROXY": config.proxy,
    }
    if not main_only:
        settings |= {
            "UV_INDEX": " ".join(filter(usable, config.extra)),
            "UV_FIND_LINKS": ",".join(filter(usable, config.find_links)),
            # pip's rule for several indexes. The locked hashes make it safe.
            "UV_INDEX_STRATEGY": "unsafe-first-match",
        }
    return {name: value for name, value in settings.items() if value}


def is_remote(place: str) -> bool:
    return place.startswith(("http://", "https://"))

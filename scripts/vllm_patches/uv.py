"""Runs uv against the index that pip is configured for."""

import os
from pathlib import Path

from uv import find_uv_bin

from . import index, process, project


def run(what: str, *args: str | Path, main_index_only: bool = False) -> None:
    config = index.configured()
    # Settings go in the environment, where credentials in URLs are not on show.
    settings = {
        "UV_CACHE_DIR": os.environ.get("UV_CACHE_DIR") or str(project.CACHE / "uv"),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
        "UV_DEFAULT_INDEX": config.main,
        "UV_INSECURE_HOST": " ".join(config.trusted_hosts),
        "UV_HTTP_TIMEOUT": str(max(60, int(config.timeout))),
        "SSL_CERT_FILE": config.cert,
        "SSL_CLIENT_CERT": config.client_cert,
        "HTTP_PROXY": config.proxy,
        "HTTPS_PROXY": config.proxy,
    }
    if not main_index_only:
        settings |= {
            "UV_INDEX": " ".join(config.extra),
            "UV_FIND_LINKS": ",".join(
                place
                for place in config.find_links
                if "://" in place or Path(place).exists()
            ),
            # pip's rule for several indexes. The locked hashes make it safe.
            "UV_INDEX_STRATEGY": "unsafe-first-match",
        }
    env = process.environment(**{k: v for k, v in settings.items() if v})
    offline = ["--no-index"] if args[0] == "pip" and not config.main else []
    process.run_logged(what, [find_uv_bin(), *args, *offline], env)

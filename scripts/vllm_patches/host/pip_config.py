"""The package index that pip is configured for."""

import ast
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

from .errors import Failure


@dataclass(frozen=True)
class Index:
    main: str | None
    """None if pip is set to use no index."""
    extra: list[str]
    find_links: list[str]
    trusted_hosts: list[str]
    cert: str | None
    client_cert: str | None
    proxy: str | None
    timeout: float


@cache
def configured() -> Index:
    """pip's settings, from its files and variables. Raises if pip cannot read them."""
    done = subprocess.run(
        [sys.executable, "-Im", "pip", "config", "list"], capture_output=True, text=True
    )
    if done.returncode:
        cause = (done.stdout + done.stderr).strip()
        raise Failure(f"pip cannot read its configuration. Correct it:\n{cause}")
    listed = dict(line.split("=", 1) for line in done.stdout.splitlines())

    def get(*keys: str) -> str:
        for section in (":env:", "download", "install", "global"):
            for key in keys:
                if value := listed.get(f"{section}.{key}"):
                    return ast.literal_eval(value)
        return ""

    offline = get("no-index").lower() in ("1", "true", "yes", "on")
    return Index(
        main=None if offline else get("index-url") or _pip_default(),
        extra=[] if offline else get("extra-index-url").split(),
        find_links=get("find-links").split(),
        trusted_hosts=get("trusted-host").split(),
        cert=get("cert") or None,
        client_cert=get("client-cert") or None,
        proxy=get("proxy") or None,
        timeout=float(get("timeout", "default-timeout") or 60),
    )


def _pip_default() -> str:
    from unearth import PackageFinder

    return PackageFinder().sources[0]["url"]

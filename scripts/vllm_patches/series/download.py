"""Pinned files, downloaded once and verified on every use."""

import logging
import os
import ssl
from collections.abc import Iterator
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..host import files, paths, pip_config
from ..host.errors import Failure, say
from .pin import Artifact

if TYPE_CHECKING:
    from unearth import Link
    from unearth.fetchers import PyPIClient


def fetch(artifact: Artifact) -> Path:
    """The path of the verified file. Raises `Failure` if it cannot be had."""
    path = paths.CACHE / "downloads" / artifact.file
    with files.exclusive(artifact.file):
        if path.exists():
            if files.sha256(path) == artifact.sha256:
                return path
            # It stays until a download is verified: the pin may be what is wrong.
            say(f"The cached {artifact.file} does not match the pin; downloading again")
        with files.replacing(path) as partial:
            _stream(artifact.file, partial)
            if (actual := files.sha256(partial)) != artifact.sha256:
                raise Failure(
                    f"{artifact.file} ({partial.stat().st_size:,} bytes) has the wrong "
                    f"SHA-256.\n  pinned:     {artifact.sha256}\n"
                    f"  downloaded: {actual}\nIt was discarded. Check release.toml, "
                    "and that your index serves upstream's whole file."
                )
    return path


def listed() -> dict[str, str | None]:
    """The index's files, with their SHA-256 where it states one."""
    with _client() as client:
        links = list(_links(client, causes := list[str]()))
    if not links:
        raise Failure(
            f"Cannot list vLLM's files:{''.join(causes)}\nCheck `pip config list`."
        )
    return {
        link.filename: (link.hash_option or {}).get("sha256", [None])[0]
        for link in reversed(links)
    }


def digest(file: str) -> str:
    """Download a file that is not pinned yet, and return its SHA-256."""
    path = paths.CACHE / "downloads" / file
    with files.exclusive(file), files.replacing(path) as partial:
        _stream(file, partial)
    return files.sha256(path)


def _stream(file: str, target: Path) -> None:
    # Imported here, as a build with a warm cache should not pay for them.
    import httpx2
    from tqdm import tqdm

    with _client() as client, target.open("wb") as out:
        link = _find(client, file)
        try:
            with client.get_stream(link.normalized) as response:
                if response.status_code != 200:
                    raise Failure(
                        f"The index answered {response.status_code} for "
                        f"{file}. Check pip's index settings, or try again."
                    )
                size = int(response.headers.get("Content-Length", 0)) or None
                with tqdm(desc=file, total=size, unit="B", unit_scale=True) as progress:
                    for chunk in response.iter_bytes():
                        progress.update(out.write(chunk))
        except httpx2.HTTPError as error:
            raise Failure(
                f"The download of {file} was cut off after {out.tell():,} "
                f"bytes ({error}). Run the command again."
            ) from None


def _client() -> "PyPIClient":
    from unearth.auth import MultiDomainBasicAuth
    from unearth.fetchers import PyPIClient

    config = pip_config.configured()
    tls = ssl.create_default_context(cafile=config.cert)
    if config.client_cert:
        tls.load_cert_chain(config.client_cert)
    if config.proxy:
        os.environ["http_proxy"] = os.environ["https_proxy"] = config.proxy
    client = PyPIClient(
        trusted_hosts=config.trusted_hosts,
        verify=tls,
        timeout=config.timeout,
        follow_redirects=True,
    )
    client.auth = MultiDomainBasicAuth(prompting=False, index_urls=_index_urls())
    return client


def _index_urls() -> list[str]:
    config = pip_config.configured()
    return [config.main, *config.extra] if config.main else []


def _links(client: Any, causes: list[str]) -> Iterator["Link"]:
    """The files of each index and folder. Adds a line to `causes` after each place."""
    import httpx2
    from unearth import Link
    from unearth.collector import collect_links_from_location

    # unearth logs why it passed over a page, instead of raising.
    complaints = BufferingHandler(capacity=1000)
    complaints.setLevel(logging.WARNING)
    logging.getLogger("unearth").addHandler(complaints)

    pages = [Link(f"{url.rstrip('/')}/vllm/") for url in _index_urls()]
    folders = [
        Link(place) if "://" in place else Link.from_path(Path(place).resolve())
        for place in pip_config.configured().find_links
    ]
    for place in folders + pages:
        try:
            yield from collect_links_from_location(client, place, place in folders)
            cause = complaints.buffer[-1].getMessage() if complaints.buffer else None
        except httpx2.HTTPError as error:
            cause = str(error)
        complaints.flush()
        causes.append(f"\n  {place.redacted}: {cause or 'not listed'}")


def _find(client: Any, file: str) -> "Link":
    causes: list[str] = []
    for link in _links(client, causes):
        if link.filename == file:
            return link
    raise Failure(
        f"Cannot get {file}:{''.join(causes)}\nCheck pip's index settings "
        f"(`pip config list`), or put the file in "
        f"{paths.shown(paths.CACHE / 'downloads')}."
    )

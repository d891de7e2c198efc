"""Pins a release from what the package index lists."""

import re
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePosixPath

from packaging.utils import (
    InvalidSdistFilename,
    InvalidWheelFilename,
    parse_sdist_filename,
    parse_wheel_filename,
)

from ..host.errors import Failure, say
from ..series import download, sdist
from ..series.pin import Artifact, Release


def newest() -> str:
    """The highest final release whose source the index lists."""
    versions = []
    for name in download.listed():
        with suppress(InvalidSdistFilename):
            versions.append(parse_sdist_filename(name)[1])
    if not (final := [version for version in versions if not version.is_prerelease]):
        raise Failure("The index lists no source of vLLM. Check pip's index settings.")
    return str(max(final))


def find(version: str, like: Release) -> Release:
    """A pin with the architectures and the optional keys of `like`, less companions."""
    listed = download.listed()
    source = f"vllm-{version}.tar.gz"
    if source not in listed:
        raise Failure(
            f"The index lists no {source}. Check TO=, and pip's index settings."
        )
    wheels = {}
    for arch in like.wheels:
        if names := [name for name in listed if _is_wheel(name, version, arch)]:
            wheels[arch] = Artifact(
                names[-1], listed[names[-1]] or download.digest(names[-1])
            )
    if not wheels:
        raise Failure(
            f"The index lists no wheel of {version} to repack. Choose another TO=."
        )
    release = replace(
        like,
        version=version,
        tag=f"v{version}",
        revision=1,
        companions=(),
        sdist=Artifact(source, listed[source] or download.digest(source)),
        wheels=wheels,
    )
    stated, tests = b"", set[PurePosixPath]()
    for path, file in sdist.read(release):
        if path == like.version_file:
            stated = file.data
        elif path.startswith("tests/"):
            test = PurePosixPath(path.removeprefix("tests/"))
            tests.update([test, *test.parents])
    kept = tuple(
        each
        for each in like.upstream_tests
        if PurePosixPath(each.partition("::")[0]) in tests
    )
    if gone := [each for each in like.upstream_tests if each not in kept]:
        say(f"Left out of upstream_tests, as {version} lacks them: {', '.join(gone)}")
    commit = re.search(rb"commit_id = ['\"]g([0-9a-f]+)", stated)
    return replace(
        release, commit=commit[1].decode() if commit else None, upstream_tests=kept
    )


def _is_wheel(name: str, version: str, arch: str) -> bool:
    try:
        _, found, _, tags = parse_wheel_filename(name)
    except InvalidWheelFilename:
        return False
    platforms = {tag.platform for tag in tags if "linux" in tag.platform}
    return str(found) == version and any(p.endswith(arch) for p in platforms)

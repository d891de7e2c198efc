"""What `make image` refuses or hands to its tool. tests/image/ builds for real."""

import json
import platform
import shutil
import sys

import pytest

from team import lock_dependencies
from toy import REPO

LOCK = "patches/0.35.0/requirements-image-cuda.txt"
RECORD = "patches/base-images.txt"
FIRST, SECOND = ("sha256:" + digit * 64 for digit in "12")

# Stands in for a container tool, whose registry's one tag is in the file `digest`.
TOOL = f"""#!{sys.executable}
import json, pathlib, sys
here, (command, *args) = pathlib.Path(sys.argv[0]).parent, sys.argv[1:]
digest = (here / "digest").read_text()
if command == "info" and (here / (pathlib.Path(sys.argv[0]).name + ".down")).exists():
    sys.exit("Cannot connect to the daemon")
if command == "pull" and not digest:
    sys.exit("no such host")
if command == "inspect":
    print("other@sha256:" + "0" * 64, "debian@" + digest)
if command == "build":
    secrets = [a.split(",src=")[1] for a in args if a.startswith("--secret")]
    files = [p for p in pathlib.Path(args[-1]).rglob("*.*")]
    (here / "build").write_text(json.dumps({{
        "command": sys.argv,
        "secrets": "".join(pathlib.Path(p).read_text() for p in secrets),
        "lock": pathlib.Path(args[-1], "requirements.txt").read_text(),
        "context": [p.name for p in files],
    }}))
"""


@pytest.fixture
def checkout(checkout):
    shutil.copy(REPO / "Containerfile", checkout.root)
    fastapi = "fastapi[standard]==1.5 ; os_name == 'posix' \\\n  --hash=x\n"
    checkout.write(LOCK, f"{fastapi}aiohttp==3.14.4\ntorch==2.14.0\n")
    checkout.write("bin/digest", FIRST)
    for name in ("docker", "podman", "buildah"):
        checkout.write(f"bin/{name}", TOOL)
        (checkout.root / "bin" / name).chmod(0o755)
    checkout.env["PATH"] = f"{checkout.root / 'bin'}:{checkout.env['PATH']}"
    return checkout


def built(checkout, *variables):
    checkout.make("image", *variables)
    return json.loads((checkout.root / "bin/build").read_text())


def refusal(checkout, *variables):
    message = checkout.fails("image", *variables)
    assert not (checkout.root / "bin/build").exists()
    return message


def test_a_tag_is_resolved_once(checkout):
    assert f"--build-arg=BASE_IMAGE=debian@{FIRST}" in built(checkout)["command"]
    record = (checkout.root / RECORD).read_text()
    assert f"debian:bookworm-slim {platform.machine()} {FIRST}\n" in record
    checkout.write("bin/digest", SECOND)
    checkout.write(RECORD, "\ufeff" + record.replace("\n", "\r\n\r\n"))
    assert f"--build-arg=BASE_IMAGE=debian@{FIRST}" in built(checkout)["command"]
    checkout.write(RECORD, "")
    assert f"--build-arg=BASE_IMAGE=debian@{SECOND}" in built(checkout)["command"]


def test_an_overlays_image(checkout, team, index):
    lock_dependencies(checkout, index)
    team.set('requires = ["aiohttp>=3.14.5"]')
    team.make("image")
    build = json.loads((checkout.root / "bin/build").read_text())
    assert {
        f"--tag=vllm-patched:{team.wheel.name.split('-')[1].replace('+', '-')}",
        "--label=org.opencontainers.image.vendor=acme",
        "--label=vllm-patches.overlay=acme.2",
    } <= set(build["command"])
    assert "\naiohttp==3.14.5 " in build["lock"]
    assert build["lock"] == team.read("0.35.0/requirements-image-cuda.txt")
    assert FIRST in team.read("base-images.txt")


def test_a_digest_is_used_as_given(checkout):
    command = built(checkout, f"BASE_IMAGE=host:5000/os:12@{SECOND}")["command"]
    assert f"--build-arg=BASE_IMAGE=host:5000/os@{SECOND}" in command
    assert not (checkout.root / RECORD).exists()


def test_credentials_are_only_in_secrets(checkout, index):
    checkout.env["PIP_INDEX_URL"] = index.url.replace("//", "//me:hunter2@")
    checkout.env["PIP_FIND_LINKS"] = "patches"
    build = built(checkout)
    secrets = build.pop("secrets")
    assert "me:hunter2@" in secrets and "hunter2" not in str(build)
    assert "FIND_LINKS" not in secrets, "The build cannot see this host's folders."


def test_a_tool_that_does_not_work_is_passed_over(checkout):
    checkout.write("bin/docker.down", "")
    command = built(checkout)["command"]
    assert command[0].endswith("podman") and "--format=docker" in command
    assert built(checkout, "CONTAINER_TOOL=buildah")["command"][0].endswith("buildah")


def test_no_tool(checkout, index):
    shutil.rmtree(checkout.root / ".cache/downloads")
    for name in ("docker", "podman", "buildah"):
        checkout.write(f"bin/{name}.down", "")
    message = refusal(checkout)
    assert "docker: Cannot connect" in message and "install buildah" in message
    assert not index.requests


def test_a_base_that_cannot_be_pinned(checkout, index):
    shutil.rmtree(checkout.root / ".cache/downloads")
    checkout.write("bin/digest", "")
    assert "Cannot pin the base image debian:bookworm-slim:\n  no such host" in refusal(
        checkout
    )
    assert not index.requests and not (checkout.root / RECORD).exists()


@pytest.mark.parametrize(
    ("lock", "message"),
    [
        ("", "needs fastapi[standard]>=1; locked: nothing"),
        ("fastapi[standard]==0.9\n", "locked: fastapi[standard]==0.9"),
        ("fastapi==1.5\n", "locked: fastapi==1.5"),
        ("fastapi[standard]==1.5 ; os_name == 'nt'\n", "locked: nothing"),
        ("fastapi 1.5\n", "is stale"),
    ],
)
def test_a_stale_lock(checkout, lock, message):
    checkout.write(LOCK, lock)
    found = refusal(checkout)
    assert message in found and "Run `make lock RELEASE=0.35.0`" in found


def test_a_missing_lock(checkout):
    (checkout.root / LOCK).unlink()
    assert "it is missing" in refusal(checkout)


def test_other_bad_input(checkout):
    for variable, message in [
        ("TAG=vllm:1+patched", "is not an image's name"),
        ("BASE_IMAGE=debian@sha256:12", "64 hex digits"),
        ("CONTAINER_TOOL=kaniko", "Use: docker, podman, buildah"),
        ("DEVICE=tpu", "Choose from: cuda, cpu"),
        ("PIP_NO_INDEX=1", "Serve them over HTTP"),
    ]:
        assert message in refusal(checkout, variable)
    checkout.write(RECORD, "debian:bookworm-slim latest\n")
    assert "base-images.txt, line 1" in refusal(checkout)

"""Builds a real image with buildah, in storage of its own: see `make test-image`."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from builder import REPO, Builder, free_port, running, wait_for

NEEDED = ("buildah", "mmdebstrap", "docker-registry")


def pytest_addoption(parser):
    parser.addoption("--release", default="0.35.0")
    parser.addoption("--device", default="cpu")


def pytest_configure(config):
    config.addinivalue_line("markers", "serves: needs an engine that runs on a CPU")
    config.addinivalue_line("markers", "nvcc: needs an image whose lock has nvcc")


def pytest_collection_modifyitems(config, items):
    release, device = map(config.getoption, ("release", "device"))
    lock = REPO / "patches" / release / f"requirements-image-{device}.txt"
    met = {
        "serves": device == "cpu",
        "nvcc": lock.exists() and "\nnvidia-cuda-nvcc==" in lock.read_text(),
    }
    items[:] = [
        item
        for item in items
        if all(met.get(marker.name, True) for marker in item.iter_markers())
    ]


@pytest.fixture(scope="session")
def cache():
    if not all(map(shutil.which, NEEDED)) or os.geteuid():
        pytest.exit(f"Run this as root, after: apt-get install {' '.join(NEEDED)}", 1)
    path = Path(os.environ.get("VLLM_PATCHES_CACHE") or REPO / ".cache")
    (path / "image").mkdir(parents=True, exist_ok=True)
    return path


@pytest.fixture(scope="session")
def work(cache):
    """Not under the cache, whose parents the image's user may be unable to enter."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(scope="session")
def registry(work):
    address = f"127.0.0.1:{free_port()}"
    config = work / "registry.yml"
    config.write_text(
        f"version: 0.1\nhttp: {{addr: '{address}'}}\n"
        f"storage: {{filesystem: {{rootdirectory: '{work / 'registry'}'}}}}\n"
    )
    with running(["docker-registry", "serve", config], work / "registry.log") as child:
        wait_for(f"http://{address}/v2/", child)
        yield address


@pytest.fixture(scope="session")
def base(cache, work, registry):
    """A tag in the registry: Debian without Python or a compiler."""
    tar = cache / "image" / "bookworm.tar"
    if not tar.exists():
        partial = tar.with_suffix(".partial.tar")
        command = ["mmdebstrap", "--quiet", "--variant=apt", "bookworm", partial]
        subprocess.run(command, check=True)
        partial.rename(tar)
    with Builder(work / "base", registry) as builder:
        container = builder.buildah("from", "scratch")
        builder.buildah("add", "--quiet", container, tar, "/")
        target = f"docker://{registry}/base:12"
        builder.buildah("commit", "--quiet", "--tls-verify=false", container, target)
    return f"{registry}/base:12"


@pytest.fixture(scope="session")
def image(request, work, registry, base):
    """Built by `make image`, in a copy of the checkout."""
    release, device = map(request.config.getoption, ("release", "device"))
    with Builder(work / "build", registry) as builder:
        yield builder.image(release, device, base)

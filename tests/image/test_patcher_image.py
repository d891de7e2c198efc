"""The patcher in a team's Dockerfile, on a base image that has the official wheel."""

import shutil
import subprocess

import pytest

from builder import Builder, Image, only_loopback
from vllm_patches.checks import engine_env
from vllm_patches.series import download, pin
from vllm_patches.wheel import patcher, recipe

# Its packages are too large to copy, so they are mounted. vLLM itself is in a layer.
VENDOR = """\
FROM {base}
RUN apt-get update -qq && apt-get install -qqy --no-install-recommends python3-venv
RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=type=bind,target=/in pip install -q --no-deps --no-index /in/*.whl
RUN echo /packages > "$(echo /opt/venv/lib/*/site-packages)/packages.pth"
"""
TEAM = """\
FROM vendor
COPY vllm-*.pyz /opt/vllm.pyz
RUN python /opt/vllm.pyz apply
"""
CONTENTS = (
    "cd /opt/venv && find . -printf '%p %y %m %U\\n' | sort | sha256sum && "
    "find . -type f -print0 | sort -z | xargs -0 sha256sum | sha256sum"
)
SHOW = "import vllm.logits_specs; print(vllm.__version__)"


@pytest.fixture(scope="module")
def release(request):
    return pin.load(request.config.getoption("release"))


@pytest.fixture(scope="module")
def packages(release):
    """The folder of vLLM's dependencies, by its place in a container."""
    (folder,) = engine_env.dependencies(release).parents[1].glob("lib/*/site-packages")
    return {"/packages:ro": folder}


@pytest.fixture(scope="module")
def images(work, registry, base, release, packages):
    """The vendor's image, and the team's, which is built without a network."""
    with Builder(work / "patcher", registry) as builder:
        context = builder.home / "context"
        patcher.build(release, context)
        shutil.copy(download.fetch(release.wheel_for(recipe.host())), context)

        def build(name, text, *options):
            (context / "Containerfile").write_text(text)
            print(builder.buildah("build", f"--tag={name}", *options, context))
            return Image(builder, name)

        vendor = build("vendor", VENDOR.format(base=base))
        mounts = [f"--volume={path}:{at}" for at, path in packages.items()]
        with only_loopback():
            team = build("team", TEAM, "--pull-never", *mounts)
        yield vendor, team


def test_any_user_gets_the_patched_vllm(images, packages, release):
    def run(*args):
        return images[1].run("python", *args, shared=packages, user="10001")

    assert run("/opt/vllm.pyz", "check").endswith("files are intact.")
    version = run("-c", SHOW).splitlines()[-1]
    assert version.startswith(f"{release.version}+patched.")
    assert version.endswith(".inplace")


def test_its_layer_holds_no_copy_of_the_kernels(images):
    vendor, team = images
    assert team.layers[:-1] == vendor.layers
    layers = team.builder.home / "graph" / "overlay"
    (state,) = layers.glob("*/diff/opt/venv/lib/*/*/vllm-*/patcher/state.json")
    size = subprocess.check_output(["du", "-sm", state.parents[2]], text=True)
    print(f"\nThe layer: {size.split()[0]} MB")
    assert int(size.split()[0]) < 30


def test_revert_and_uninstall_in_a_later_layer(images):
    vendor, team = images
    reverted = team.run("sh", "-c", f"python /opt/vllm.pyz revert >&2 && {CONTENTS}")
    assert reverted == vendor.run("sh", "-c", CONTENTS)
    left = "pip uninstall -qy vllm && find /opt/venv -iname '*vllm*'"
    assert team.run("sh", "-c", left) == ""

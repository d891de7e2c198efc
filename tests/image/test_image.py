import contextlib
import json
import re
import subprocess
import urllib.error

import pytest

from builder import (
    PASSWORD,
    REPO,
    Builder,
    Image,
    fetch,
    free_port,
    only_loopback,
    wait_for,
)

TOKENS = 1000
SHOW = (
    "import importlib.metadata as m, vllm; from vllm import LLM, logits_specs; "
    "import vllm.entrypoints.openai.api_server; print(m.version('vllm'))"
)


def test_it_says_what_it_is(image, base, request):
    labels, checkout = image.config["Labels"], image.builder.home / "checkout"
    version = image.run("python", "-c", SHOW).splitlines()[-1]
    assert labels["org.opencontainers.image.version"] == version
    upstream = labels["vllm-patches.upstream-version"]
    revision = labels["org.opencontainers.image.revision"]
    assert upstream == request.config.getoption("release")
    assert version.startswith(f"{upstream}+patched.{revision}")
    report = image.builder.make("verify", "WHEEL=dist/*.whl")
    assert f"Series digest  {labels['vllm-patches.series-digest']}\n" in report
    assert report.endswith(f"sha256:{labels['vllm-patches.wheel-sha256']}")
    recorded = (checkout / "patches/base-images.txt").read_text().split()
    assert recorded[-3] == labels["org.opencontainers.image.base.name"] == base
    assert recorded[-1] == labels["org.opencontainers.image.base.digest"]
    assert "No broken requirements" in image.run("pip", "check")


def test_its_user_is_not_root_and_can_compile(image):
    assert image.run("id", "-u") == "10001"
    build = (
        "echo '#include <Python.h>' > a.c && gcc -shared -o .cache/a.so a.c "
        "-I$(python -c 'import sysconfig; print(sysconfig.get_path(\"include\"))')"
    )
    assert (
        image.run("sh", "-c", f"{build} && test ! -w /opt/vllm/bin && echo ok") == "ok"
    )


def test_no_layer_keeps_a_credential(image):
    assert PASSWORD not in json.dumps(image.info)
    layers = image.builder.home / "graph" / "overlay"
    found = subprocess.run(["grep", "-rlF", PASSWORD, layers], capture_output=True)
    assert (found.returncode, found.stdout) == (1, b"")


def test_a_patch_edit_rebuilds_only_the_last_layer(image):
    added = image.builder.home / "checkout/patches/files/vllm/vocab/limit.py"
    original = added.read_text()
    added.write_text(f"{original}EDITED = 'yes'\n")
    try:
        edited = Image(image.builder, image.builder.make("image", "TAG=edited"))
    finally:
        added.write_text(original)
    assert edited.layers[:-1] == image.layers[:-1]
    assert edited.layers[-1] != image.layers[-1]
    show = "from vllm.vocab.limit import EDITED; print(EDITED)"
    assert edited.run("python", "-c", show).endswith("yes")


def test_it_is_pulled_by_digest(image, registry, work):
    digest = work / "digest"
    push = [
        "push",
        "--quiet",
        "--tls-verify=false",
        f"--digestfile={digest}",
        image.name,
    ]
    image.builder.buildah(*push, f"docker://{registry}/vllm:test")
    with Builder(work / "another-host", registry) as other:
        name = f"{registry}/vllm@{digest.read_text()}"
        other.buildah("pull", "--quiet", name)
        pulled = Image(other, name)
        assert pulled.layers == image.layers
        assert "+patched." in pulled.run("python", "-c", SHOW)
        stored = json.loads(
            (other.home / "graph/overlay-layers/layers.json").read_text()
        )
    for kind in ("diff-size", "compressed-size"):
        sizes = [layer.get(kind, 0) / 1e6 for layer in stored]
        print(f"\n{kind}: {sum(sizes):,.0f} MB in layers of {[*map(round, sizes)]}")


@pytest.fixture(scope="module")
def shared(image, work):
    """A model with 1,032 rows, which favours the 32 that have no token."""
    (work / "model").mkdir()
    (work / "model").chmod(0o777)
    helper = work / "checkpoints.py"
    helper.write_text((REPO / "scripts/inside/checkpoints.py").read_text())
    helper.chmod(0o644)
    shared = {"/model": work / "model", "/home/vllm/checkpoints.py": helper}
    make = f"import checkpoints as c; c.save_checkpoint('/model', 1000, 1032, {TOKENS})"
    image.run("python", "-c", make, shared=shared)
    return shared


def is_v1(image):
    return "SERVER=vllm serve" in image.config["Env"]


@contextlib.contextmanager
def served(image, shared, *flags, before="true", **env):
    """The image's own entry point. Yields its address."""
    port = free_port()
    model = ["/model", f"--kv-cache-memory-bytes={64 << 20}", "--enforce-eager"]
    if not is_v1(image):
        model = ["--model=/model", "--swap-space=1"]
    command = [*image.config["Entrypoint"], *model, "--dtype=float32", *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-num-seqs=8"]
    script = f'{before} && exec "$@"'
    with image.start("sh", "-c", script, "-", *command, shared=shared, **env) as child:
        wait_for(f"http://127.0.0.1:{port}/health", child)
        yield f"http://127.0.0.1:{port}"


def complete(url, **body):
    body = {"model": "/model", "prompt": [1, 300, 400], "max_tokens": 16} | body
    return json.loads(fetch(f"{url}/v1/completions", body))["choices"]


def padding_sampled(url):
    """Out of one token and the padding ids, which show as empty tokens."""
    among = {"name": "allow_tokens", "args": {"ids": [500, *range(TOKENS, 1032)]}}
    choices = complete(url, n=4, seed=1, logprobs=1, logits_processors=[among])
    tokens = [token for choice in choices for token in choice["logprobs"]["tokens"]]
    assert len(tokens) == 64
    return tokens.count("")


def check_the_patches(url):
    assert padding_sampled(url) == 0
    spec = {"name": "regex", "args": {"pattern": r"\d{3}-\d{4}"}}
    (choice,) = complete(url, logits_processors=[spec])
    assert re.fullmatch(r"\d{3}-\d{4}", choice["text"])
    with pytest.raises(urllib.error.HTTPError, match="400"):
        complete(url, logits_processors=[{"name": "unknown"}])


@pytest.mark.serves
def test_it_serves(image, shared):
    kind, *health = image.config["Healthcheck"]["Test"]
    with served(image, shared) as url:
        check_the_patches(url)
        assert kind == "CMD" and image.run(*health, HEALTH_URL=f"{url}/health") == ""
    with pytest.raises(subprocess.CalledProcessError):
        image.run("sh", "-c", '"$@" 2>/dev/null', "-", *health, HEALTH_URL=url)


@pytest.mark.serves
def test_without_the_mask_that_model_gives_padding(image, shared):
    with served(image, shared, "--vocab-limit=off") as url:
        assert padding_sampled(url) > 0


@pytest.mark.serves
def test_it_serves_on_a_ray_cluster(image, shared):
    """Two containers are the nodes. The server runs in the head's."""
    node = 'ray start --node-ip-address="$VLLM_HOST_IP" --num-cpus=1 --num-gpus=1'
    node += " --object-store-memory=100000000"
    # With --block, Ray's processes stay in the family that the test ends.
    head = f"{{ {node} --head --include-dashboard=false --port=6379 --block & }}"
    head += " && until ray status >/dev/null 2>&1; do sleep 1; done"
    worker = f"until {node} --address=127.0.0.2:6379 --block; do sleep 1; done"
    flags = ["--tensor-parallel-size=2"]
    if is_v1(image):
        flags += ["--distributed-executor-backend=ray"]
    # Ray takes a second node only in a mode that listens on every interface.
    cluster = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    # Under chroot the ranks share /dev/shm, and so expect to share Unix sockets too.
    cluster["VLLM_RPC_BASE_PATH"] = "/model"
    cluster["TORCHDYNAMO_DISABLE"] = "1"  # Each rank would compile for minutes.
    with (
        only_loopback(),
        image.start(
            "sh", "-c", worker, shared=shared, VLLM_HOST_IP="127.0.0.3", **cluster
        ),
        served(
            image, shared, *flags, before=head, VLLM_HOST_IP="127.0.0.2", **cluster
        ) as url,
    ):
        check_the_patches(url)

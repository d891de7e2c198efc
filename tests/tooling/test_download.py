import os
import resource
import shutil
import signal

import pytest

from toy import FILES, OFFICIAL


@pytest.fixture
def checkout(checkout):
    shutil.rmtree(checkout.root / ".cache/downloads")
    return checkout


def downloads(checkout):
    return set(checkout.snapshot(".cache/downloads"))


def test_a_warm_cache_needs_no_index(checkout, index):
    assert f"{OFFICIAL}: 100%" in checkout.make("wheel")
    index.requests.clear()
    checkout.make("wheel")
    assert not index.requests


def test_the_cache_is_verified_on_every_use(checkout):
    checkout.make("wheel")
    before = checkout.wheel.read_bytes()
    (checkout.root / ".cache/downloads" / OFFICIAL).write_bytes(FILES[OFFICIAL] + b"x")
    assert "does not match the pin" in checkout.make("wheel")
    assert checkout.wheel.read_bytes() == before


def test_a_damaged_excerpt_of_the_sdist_is_made_again(checkout):
    checkout.make("wheel")
    before = checkout.wheel.read_bytes()
    (excerpt,) = (checkout.root / ".cache/excerpts").iterdir()
    excerpt.write_bytes(excerpt.read_bytes().replace(b"line_2 = 2", b"line_2 = 0"))
    checkout.make("wheel")
    assert checkout.wheel.read_bytes() == before


def test_pips_config_file_names_the_index(checkout, index):
    del checkout.env["PIP_INDEX_URL"]
    checkout.write("pip.conf", f"[global]\nindex-url = {index.url}\n")
    checkout.env["PIP_CONFIG_FILE"] = str(checkout.root / "pip.conf")
    checkout.env["PIP_EXTRA_INDEX_URL"] = f"{index.url}/other"
    checkout.make("wheel")
    assert f"/files/{OFFICIAL}" in index.requests


def test_find_links_without_an_index(checkout, index, tmp_path):
    for name, data in FILES.items():
        (tmp_path / name).write_bytes(data)
    checkout.env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    checkout.make("wheel")
    assert checkout.wheel.exists() and not index.requests


def test_a_wrong_hash(checkout, index):
    index.files[OFFICIAL] += b"tampered"
    assert f"{OFFICIAL} (" in (message := checkout.refuses("wheel"))
    assert "wrong SHA-256" in message
    assert OFFICIAL not in "".join(downloads(checkout))


def test_a_cut_off_download(checkout, index):
    index.mode = "cut"
    assert "was cut off after 100 bytes" in checkout.refuses("wheel")
    assert OFFICIAL not in "".join(downloads(checkout))
    index.mode = None
    checkout.make("wheel")


def test_a_file_that_the_index_lacks(checkout, index):
    del index.files[OFFICIAL]
    assert f"Cannot get {OFFICIAL}" in checkout.refuses("wheel")


def test_an_index_that_is_down_and_its_password(checkout, index):
    checkout.env["PIP_INDEX_URL"] = index.url.replace("//", "//me:secret@")
    index.shutdown()
    index.server_close()
    message = checkout.refuses("wheel")
    assert "refused" in message and "secret" not in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt(checkout, index, number):
    index.mode = "stall"
    build = checkout.start(
        "wheel",
        start_new_session=True,
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert index.stalled.wait(30)
    os.killpg(build.pid, number)
    output = build.communicate()[0]
    assert "Interrupted" in output and "Traceback" not in output
    assert OFFICIAL not in "".join(downloads(checkout))
    assert not checkout.snapshot("dist")


def test_two_builds_at_once(checkout, index):
    index.mode = "stall"
    first = checkout.start("wheel")
    assert index.stalled.wait(30)
    second = checkout.start("wheel")
    assert "Waiting for another command" in second.stdout.readline()
    index.resume.set()
    for build in (first, second):
        build.communicate()
        assert build.returncode == 0
    assert index.requests.count(f"/files/{OFFICIAL}") == 1
    assert list(checkout.snapshot("dist")) == [checkout.wheel.name]


def test_a_failed_write_keeps_the_last_wheel(checkout):
    checkout.make("wheel")
    before = checkout.snapshot("dist")
    limit = checkout.wheel.stat().st_size // 2
    build = checkout.start(
        "wheel",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit,) * 2),
    )
    output = build.communicate()[0]
    assert "File too large" in output and "Traceback" not in output
    assert checkout.snapshot("dist") == before

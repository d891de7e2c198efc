import io
import subprocess
import sys
import zipfile

import pytest

from toy import (
    FILES,
    INFO,
    KERNEL,
    OFFICIAL,
    Checkout,
    edit,
    line_hunk,
    mail,
    record_line,
)


def test_contents(checkout):
    assert checkout.make("wheel").endswith(f"dist/{checkout.wheel.name}\n")
    old = zipfile.ZipFile(io.BytesIO(FILES[OFFICIAL]))
    with zipfile.ZipFile(checkout.wheel) as new:
        assert new.testzip() is None
        assert new.read("vllm/sampler.py") == b"MASK = True\n"
        assert new.read("vllm/engine.py").count(b"'patched'") == 2
        assert new.read("vllm/mask.py") == b"IDS = [1]\n"
        assert {name.split("/")[0] for name in new.namelist()} == {"vllm", INFO}

        kernel = new.getinfo("vllm/_C.abi3.so")
        assert new.read(kernel) == KERNEL and kernel.external_attr >> 16 == 0o100755
        assert kernel.compress_size == old.getinfo(kernel.filename).compress_size
        for name in ("WHEEL", "licenses/LICENSE"):
            assert new.read(f"{INFO}/{name}") == old.read(
                f"vllm-0.35.0.dist-info/{name}"
            )

        assert new.read(f"{INFO}/METADATA").decode().splitlines()[2:] == [
            "Version: 0.35.0+patched.1",
            "License-File: LICENSE",
            "License-File: NOTICE",
            "Requires-Dist: fastapi[standard]>=1",
            "Requires-Dist: aiohttp>=3.14.4",
            "Requires-Dist: torch==2.14.0",
            "Provides-Extra: audio",
            "Requires-Dist: colorama; os_name == 'nt'",
            "",
            "Version: prose",
        ]
        notice = new.read(f"{INFO}/licenses/NOTICE").decode()
        assert "mask.patch: [Bugfix] Mask the padding, naïvely" in notice
        assert "adds vllm/mask.py" in notice and OFFICIAL in notice

        *members, record = new.namelist()
        expected = [record_line(name, new.read(name)) for name in members]
        assert new.read(record).decode().splitlines() == [*expected, f"{record},,"]


def test_it_is_reproducible(checkout, index, tmp_path):
    checkout.make("wheel")
    other = Checkout(tmp_path / "elsewhere", index)
    (other.root / "patches/files/vllm/mask.py").chmod(0o600)
    other.env["TZ"] = "Pacific/Kiritimati"
    other.make("wheel", umask=0o077)
    assert other.wheel.read_bytes() == checkout.wheel.read_bytes()


def test_the_tree_is_no_input(checkout):
    checkout.make("wheel")
    before = checkout.wheel.read_bytes()
    checkout.make("tree")
    checkout.commit("Unexported", {"vllm/sampler.py": "MASK = None\n"})
    checkout.make("wheel")
    assert checkout.wheel.read_bytes() == before


def pip(checkout, *args):
    command = [sys.executable, "-m", "pip", *args]
    return subprocess.run(command, env=checkout.env, capture_output=True, text=True)


@pytest.mark.parametrize("source", ["folder", "git"])
def test_pip_installs_the_repository(checkout, tmp_path, source):
    checkout.make("wheel")
    target = str(checkout.root)
    if source == "git":
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
            checkout.git(*step, cwd=checkout.root)
        checkout.env["VLLM_PATCHES_CACHE"] = str(checkout.root / ".cache")
        target = f"git+{checkout.root.as_uri()}"
    settings = ["-Crelease=0.35.0", "-Cdevice=cuda"]
    checkout.env["PIP_NO_DEPS"] = "1"
    done = pip(
        checkout, "wheel", "--no-cache-dir", "-w", tmp_path / "out", target, *settings
    )
    assert done.returncode == 0, done.stderr
    built = tmp_path / "out" / checkout.wheel.name
    assert built.read_bytes() == checkout.wheel.read_bytes()

    site = tmp_path / "site"
    assert pip(checkout, "install", "--target", site, target).returncode == 0
    checkout.env["PYTHONPATH"] = str(site)
    assert "Version: 0.35.0+patched.1\n" in pip(checkout, "show", "vllm").stdout
    show = "import vllm; print(vllm.__version__, vllm.__version_tuple__)"
    shown = subprocess.check_output([sys.executable, "-c", show], cwd=site, text=True)
    assert shown == "0.35.0+patched.1 (0, 35, 0)\n"


@pytest.mark.parametrize(
    ("setting", "message"),
    [("release=9", "Unknown release '9'"), ("devise=cpu", "Bad config setting devise")],
)
def test_pip_shows_a_bad_setting(checkout, tmp_path, setting, message):
    done = pip(checkout, "wheel", "-w", tmp_path, checkout.root, "-C", setting)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        (["RELEASE=0.99"], "Unknown release '0.99'. Choose RELEASE= from: 0.35.0"),
        (["DEVICE=tpu"], "Choose from: cuda, cpu"),
        (["ARCH=s390x"], "no pinned wheel for s390x"),
        (["DEVICE=cpu", "CXX=no-such-g++"], "no-such-g++ was not found. Install g++"),
    ],
)
def test_bad_variables(checkout, variables, message):
    assert message in checkout.refuses("wheel", *variables)


@pytest.mark.parametrize(
    ("diff", "message"),
    [
        (
            edit("vllm/engine.py", line_hunk(20) + line_hunk(30)),
            "vllm/engine.py: hunk #2 does not match",
        ),
        (
            edit("vllm/engine.py", line_hunk(20, at=18)),
            "vllm/engine.py: hunk #1 matches only with offset 2 lines",
        ),
        (
            edit("vllm/engine.py", line_hunk(20).replace(" line_23 = 23", " fuzz")),
            "vllm/engine.py: hunk #1 does not match",
        ),
        (edit("vllm/gone.py", line_hunk(20)), "vllm/gone.py: hunk #1 has no such file"),
        (edit("vllm/engine.py", line_hunk(20)[:-30]), "is damaged"),
        (edit("../outside.py", line_hunk(20)), "must lie in upstream's tree"),
        ("", "has no diff"),
        (
            edit("csrc/attention.cu", "@@ -1 +1 @@\n-// tuned\n+// retuned\n"),
            "changes csrc/attention.cu, which takes effect only in a build from source",
        ),
        (
            edit("setup.py", "@@ -1 +1 @@\n-build = 'portable'\n+build = 'mine'\n"),
            "would silently lack that change",
        ),
        (
            edit("vllm/unshipped.txt", "@@ -1 +1 @@\n-only in the sdist\n+changed\n"),
            "not the same in upstream's sdist and wheel",
        ),
    ],
)
def test_a_bad_patch(checkout, diff, message):
    checkout.add_patch("bad.patch", mail("Bad", diff))
    refusal = checkout.refuses("wheel")
    assert "bad.patch" in refusal and message in refusal


@pytest.mark.parametrize(
    ("path", "message"),
    [("vllm/lost.py", "is missing"), ("vllm/mask.py", "earlier patch already has")],
)
def test_a_bad_added_file(checkout, path, message):
    checkout.add_patch("bad.patch", mail("Bad", "", adds=[path]))
    assert message in checkout.refuses("wheel")


def test_an_empty_series_gives_no_patched_wheel(checkout):
    checkout.write("patches/0.35.0/series", "")
    assert "series is empty" in checkout.refuses("wheel")


def test_an_sdist_is_refused_with_what_to_run(checkout):
    script = "from vllm_patches import backend\ntry: backend.build_sdist('.')\n"
    said = checkout.python(script + "except SystemExit as end: print(end)")
    assert "Run `python -m build --wheel`" in said


def test_make_env_leaves_other_folders_alone(checkout):
    script = (
        "from vllm_patches.host import errors, paths, venvs\n"
        "with errors.reported(): venvs.ensure(paths.PATCHES, paths.DEV_LOCK)"
    )
    before = checkout.snapshot("patches")
    done = subprocess.run(
        [sys.executable, "-c", script],
        cwd=checkout.root / "scripts",
        env=checkout.env,
        capture_output=True,
        text=True,
    )
    assert "was not made by `make env`" in done.stderr
    assert checkout.snapshot("patches") == before

"""A toy upstream, an index that serves it, and a checkout that patches it."""

import base64
import hashlib
import http.server
import io
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from pathlib import Path

REPO = Path(__file__).resolve().parents[2]
SDIST = "vllm-0.35.0.tar.gz"
TAGS = f"cp38-abi3-manylinux_2_17_{platform.machine()}"
OFFICIAL = f"vllm-0.35.0-{TAGS}.whl"
NEW_WHEEL = OFFICIAL.replace("0.35.0", "0.36.0")
PATCHED = f"vllm-0.35.0+patched.1-{TAGS}.whl"
INFO = "vllm-0.35.0+patched.1.dist-info"
MASK = "[Bugfix] Mask the padding, naïvely"
"""The subject of mask.patch."""

NUMBERED = "".join(f"line_{n} = {n}\n" for n in range(1, 41))
SOURCE = {
    "setup.py": "build = 'upstream'\n",
    "csrc/attention.cu": "// tuned\n",
    "csrc/cpu/attention.cpp": "// plain\n",
    ".gitignore": "_version.py\n",
    "vllm/__init__.py": "from ._version import __version__, __version_tuple__\n",
    "vllm/_version.py": (
        "__version__ = version = '0.35.0'\n__version_tuple__ = (0, 35, 0)\n"
    ),
    "vllm/api.py": "from . import routes\n",
    "vllm/routes.py": "ROUTES = []\n",
    "vllm/engine.py": NUMBERED,
    "vllm/sampler.py": "MASK = False\n",
    "vllm/sampling_params.py": "class Params:\n    max_tokens: int | None = 16\n",
    "requirements/common.txt": "fastapi[standard] >= 1 # why\naiohttp >= 3.14.4\n",
    "vllm/platform.py": (
        "from vllm._rocm import ops\n\n\nclass Config:\n    size: int = 'wrong'\n"
    ),
    "vllm/windows.py": "a = 1\r\nb = 2\r\n",
    ".github/PULL_REQUEST_TEMPLATE.md": (
        "### Motivation\n<!-- Why? -->\n### Result\n- [ ] AI assistance was used\n"
    ),
    "ruff.toml": "lint.select = ['F', 'I', 'T20']\nformat.quote-style = 'preserve'\n",
    "vllm/unshipped.txt": "only in the sdist\n",
}
KERNEL = hashlib.shake_128(b"kernel").digest(100_000) * 3


def mail(subject, diff, adds=()):
    fields = ["Upstream-Status: Pending", "Test: Makefile"]
    fields += [*(f"Adds: {path}" for path in adds), "Drop-When: never"]
    head = (
        f"From: Maintainers <maintainers@example.org>\nSubject: {subject}\n\nWhy.\n\n"
    )
    return head + "\n".join(fields) + "\n---\n" + diff


def edit(path, hunks):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n{hunks}"


def line_hunk(n, at=None):
    """Changes line `n` of engine.py; `at` misstates where that is."""
    start = (at or n) - 3
    lines = [f" line_{i} = {i}\n" for i in range(n - 3, n + 4)]
    lines[3] = f"-line_{n} = {n}\n+line_{n} = 'patched'\n"
    return f"@@ -{start},7 +{start},7 @@ line_{n - 4} = {n - 4}\n" + "".join(lines)


PATCHES = {
    "cpu-build.patch": mail(
        "[CPU] Build anywhere",
        edit("csrc/cpu/attention.cpp", "@@ -1 +1 @@\n-// plain\n+// portable\n")
        + edit("setup.py", "@@ -1 +1 @@\n-build = 'upstream'\n+build = 'portable'\n"),
    ),
    "mask.patch": mail(
        MASK,
        edit("vllm/engine.py", line_hunk(10))
        + edit("vllm/sampler.py", "@@ -1 +1 @@\n-MASK = False\n+MASK = True\n"),
        adds=["vllm/mask.py"],
    ),
    "late.patch": mail("Change a late line", edit("vllm/engine.py", line_hunk(30))),
}
DIGEST = "801afe6860de7f4b957d0fc5b2f9fffffbb56b9a5bab1263ccb46551c38f371c"
"""Of these patches, which the toy checkout has released as revision 1."""


def make_sdist(version="0.35.0", source=SOURCE):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as tar:
        for path, text in source.items():
            member = tarfile.TarInfo(f"vllm-{version}/{path}")
            member.size = len(text.encode())
            tar.addfile(member, io.BytesIO(text.encode()))
    return out.getvalue()


def record_line(name, data):
    digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=")
    return f"{name},sha256={digest.decode()},{len(data)}"


def make_wheel():
    info = "vllm-0.35.0.dist-info"
    members = {p: t.encode() for p, t in SOURCE.items() if p.startswith("vllm/")}
    del members["vllm/unshipped.txt"]
    members |= {
        "vllm/_C.abi3.so": KERNEL,
        f"{info}/licenses/LICENSE": b"Apache\n",
        f"{info}/METADATA": (
            b"Metadata-Version: 2.4\nName: vllm\nVersion: 0.35.0\n"
            b"License-File: LICENSE\nRequires-Dist: fastapi[standard]>=1\n"
            b"Requires-Dist: aiohttp>=3.14.4\nRequires-Dist: torch==2.14.0\n"
            b"Provides-Extra: audio\n"
            b"Requires-Dist: colorama; os_name == 'nt'\n\nVersion: prose\n"
        ),
        f"{info}/WHEEL": (
            "Wheel-Version: 1.0\nRoot-Is-Purelib: false\n"
            f"Tag: cp38-abi3-linux_{platform.machine()}\n"
        ).encode(),
    }
    record = [record_line(*member) for member in members.items()]
    members[f"{info}/RECORD"] = "\n".join([*record, f"{info}/RECORD,,\n"]).encode()
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as wheel:
        for name, data in members.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = (0o100755 if name.endswith(".so") else 0o100644) << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)
    return out.getvalue()


def empty_wheel(stem, requires=(), files=()):
    name, version = stem.split("-")
    about = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    about += "".join(f"Requires-Dist: {each}\n" for each in requires)
    info = {
        "METADATA": f"{about}Provides-Extra: standard\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "RECORD": "",
    }
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w") as wheel:
        for path, text in dict(files).items():
            wheel.writestr(path, text)
        for path, text in info.items():
            wheel.writestr(f"{stem}.dist-info/{path}", text)
    return out.getvalue()


FILES = {SDIST: make_sdist(), OFFICIAL: make_wheel()}


class Index(http.server.ThreadingHTTPServer):
    """`mode` makes the wheel's download fail: "cut" ends it, "stall" holds it."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/simple"
        self.files, self.requests, self.mode = dict(FILES), [], None
        self.stalled, self.resume = threading.Event(), threading.Event()

    def publish(self, name, version, *requires):
        """Adds an empty package, for a lock to resolve."""
        stem = f"{name.replace('-', '_')}-{version}"
        self.files[f"{stem}-py3-none-any.whl"] = empty_wheel(stem, requires)

    def handle_error(self, request, client_address):
        """Tests kill clients on purpose."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        index, name = self.server, self.path.rpartition("/")[2]
        index.requests.append(self.path)
        project = self.path.removeprefix("/simple/").strip("/").replace("-", "_")
        listed = [f for f in index.files if f.startswith(f"{project}-")]
        page = "".join(f'<a href="/files/{f}">{f}</a>' for f in listed).encode()
        data = page or index.files.get(name)
        if data is None:
            self.send_error(404)
            return
        self.send_response(200)
        self.send_header("Content-Type", "application/zip" if name else "text/html")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data[:100])
        if name == OFFICIAL and index.mode == "cut":
            return
        if name == OFFICIAL and index.mode == "stall":
            index.stalled.set()
            index.resume.wait(60)
        self.wfile.write(data[100:])

    def log_message(self, *args):
        pass


class Checkout:
    """This repository's tooling, with the toy's series in place of the real one."""

    def __init__(self, root, index):
        self.root, self.release = root, root / "patches" / "0.35.0"
        self.tree = root / "vllm"
        shutil.copytree(REPO / "scripts", root / "scripts")
        for name in ("Makefile", "pyproject.toml", ".gitignore", ".gitmodules"):
            shutil.copy(REPO / name, root)
        shutil.copy(REPO / "LICENSE", root)
        # The real checkout's tools, as the toy index cannot install them.
        cache = Path(os.environ.get("VLLM_PATCHES_CACHE") or REPO / ".cache")
        (root / ".cache").mkdir()
        (root / ".cache" / "tools").symlink_to(cache.resolve() / "tools")
        # A warm cache, as a download is a third of a first command's time.
        (root / ".cache" / "downloads").mkdir()
        for name, data in FILES.items():
            (root / ".cache" / "downloads" / name).write_bytes(data)

        sha = {name: hashlib.sha256(data).hexdigest() for name, data in FILES.items()}
        self.write(
            "patches/0.35.0/release.toml",
            'format = 2\nversion = "0.35.0"\ntag = "v0.35.0"\nrevision = 1\n'
            'engine = "v1"\nserver = "vllm serve"\nrunners = ["cpu", "gpu"]\n'
            'upstream_tests = ["test_engine.py"]\n'
            f'[sdist]\nfile = "{SDIST}"\nsha256 = "{sha[SDIST]}"\n'
            f"[wheels.{platform.machine()}]\n"
            f'file = "{OFFICIAL}"\nsha256 = "{sha[OFFICIAL]}"\n',
        )
        self.write("patches/0.35.0/series", "".join(f"{name}\n" for name in PATCHES))
        self.write("patches/files/vllm/mask.py", "IDS = [1]\n")
        for name, text in PATCHES.items():
            self.write(f"patches/0.35.0/{name}", text)
        self.write("patches/0.35.0/released.txt", f"1 sha256:{DIGEST}\n")

        ours = ("PIP_", "MAKE", "MFLAGS", "GIT_", "VLLM_", "RELEASE", "DEVICE", "ARCH")
        ours += ("PATCH", "ONTO", "UPSTREAM", "SUITE", "TAG", "BASE_IMAGE", "CONTAINER")
        ours += ("OVERLAY", "FROM")
        self.env = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": index.url,
            "PYTHON": sys._base_executable,
            "no_proxy": "127.0.0.1",
        }

    @property
    def wheel(self):
        """The newest one in dist/ that has no overlay."""
        found = (path for path in self.wheels() if ".acme." not in path.name)
        return next(found, self.root / "dist" / PATCHED)

    def wheels(self):
        """Those in dist/, newest first."""
        return sorted(self.root.glob("dist/*.whl"), key=os.path.getmtime, reverse=True)

    def write(self, path, text):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        (self.root / path).write_bytes(text.encode())

    def replace(self, path, old, new):
        text = (self.root / path).read_bytes().decode()
        assert old in text
        self.write(path, text.replace(old, new))

    def move(self, old, new):
        (self.root / new).parent.mkdir(parents=True, exist_ok=True)
        (self.root / old).rename(self.root / new)

    def read_wheel(self, name):
        """One file of a newly built wheel."""
        self.make("wheel")
        return texts(self.wheel)[name]

    def borrow_pytest(self):
        """Make the toy engine's lock lend it this environment's packages."""
        wheel = self.root.parent / "borrow-1-py3-none-any.whl"
        link = {"borrow.pth": sysconfig.get_path("purelib")}
        wheel.write_bytes(empty_wheel("borrow-1", files=link))
        digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
        lock = f"borrow @ {wheel.as_uri()} --hash=sha256:{digest}\n"
        self.write("patches/0.35.0/requirements-engine.txt", lock)

    def borrow_ruff(self):
        """From the real checkout's environment: the toy index has none."""
        path = "scripts/vllm_patches/host/ruff.py"
        self.replace(path, "venvs.dev()", f"Path({sys.executable!r})")

    def problems(self, function):
        """What one of lint's checks says."""
        return self.python(
            "from vllm_patches.checks import series_rules\n"
            f"print(*series_rules.{function}(), sep='\\n')"
        )

    def python(self, script):
        """What a script that uses the tooling prints."""
        command, scripts = [sys.executable, "-c", script], self.root / "scripts"
        return subprocess.check_output(
            command, cwd=scripts, env=self.env, text=True
        ).strip()

    def add_patch(self, name, text):
        self.write(f"patches/0.35.0/{name}", text)
        with (self.release / "series").open("a") as series:
            series.write(f"{name}\n")

    def start(self, *args, **options):
        return subprocess.Popen(
            ["make", "--no-print-directory", *args],
            cwd=self.root,
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **options,
        )

    def make(self, *args, **options):
        process = self.start(*args, **options)
        output = process.communicate()[0]
        assert process.returncode == 0, output
        return output

    def fails(self, *args):
        process = self.start(*args)
        output = process.communicate()[0]
        assert process.returncode != 0 and "Traceback" not in output, output
        return output

    def refuses(self, *args):
        """Runs a command that must fail briefly and change nothing of the user's."""
        before = self.snapshot("patches"), self.snapshot("dist"), self.snapshot("vllm")
        output = self.fails(*args)
        after = self.snapshot("patches"), self.snapshot("dist"), self.snapshot("vllm")
        assert after == before
        message = output[output.index("error: ") :]
        assert len(message.splitlines()) <= 8, message
        return message

    def snapshot(self, folder):
        return snapshot(self.root / folder)

    def git(self, *args, cwd=None):
        identity = ["-c", "user.name=Tester", "-c", "user.email=tester@example.org"]
        env = self.env | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_SEQUENCE_EDITOR": ":"}
        env["GIT_EDITOR"] = ":"
        command = ["git", *identity, *args]
        return subprocess.check_output(
            command, cwd=cwd or self.tree, env=env, text=True
        )

    def commit(self, message, changes):
        for path, text in changes.items():
            self.write(f"vllm/{path}", text)
        self.git("add", "--all")
        self.git("commit", "-qm", message)

    def amend(self, subject, changes):
        self.commit(f"fixup! {subject}", changes)
        self.git("rebase", "-qi", "--autosquash", "upstream")


def snapshot(folder):
    """Each file's bytes and executable bit, less the files that tools keep."""
    return {
        str(path.relative_to(folder)): (path.read_bytes(), os.access(path, os.X_OK))
        for path in folder.rglob("*")
        if path.is_file()
        and not {".git", ".pc", "__pycache__"} & set(path.relative_to(folder).parts)
    }


def texts(wheel):
    """A wheel's text files. Its dist-info folder goes without the version."""
    with zipfile.ZipFile(wheel) as archive:
        return {
            re.sub(r"^vllm-[^/]*\.(?=dist-info/)", "", name): archive.read(
                name
            ).decode()
            for name in archive.namelist()
            if not name.endswith(".so")
        }


def verdicts(output):
    return dict(re.findall(r"(?m)^(\S+)\.patch +(.*)", re.sub(" +", " ", output)))

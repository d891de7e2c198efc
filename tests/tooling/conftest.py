import compileall
import threading

import pytest

from patchers import Install, Patchers
from team import Team
from toy import NEW_WHEEL, REPO, SOURCE, Checkout, Index, make_sdist


@pytest.fixture(scope="session", autouse=True)
def bytecode():
    """Each toy checkout copies it, and would otherwise compile the tooling anew."""
    compileall.compile_dir(REPO / "scripts" / "vllm_patches", quiet=1)


@pytest.fixture
def index():
    with Index() as index:
        threading.Thread(target=index.serve_forever, args=(0.01,)).start()
        yield index
        index.resume.set()
        index.shutdown()


@pytest.fixture
def checkout(tmp_path, index):
    return Checkout(tmp_path / "a checkout", index)


@pytest.fixture
def team(checkout):
    return Team(checkout)


@pytest.fixture(scope="session")
def patchers(tmp_path_factory):
    return Patchers(tmp_path_factory.mktemp("patchers"))


@pytest.fixture
def install(tmp_path, patchers):
    return Install(tmp_path / "an [env]", patchers)


@pytest.fixture
def publish(index):
    """Gives the index a 0.36.0: the toy upstream with these changes."""

    def publish(changes):
        source = SOURCE | {"vllm/_version.py": "commit_id = 'gabc123'\n"} | changes
        source = {path: text for path, text in source.items() if text is not None}
        index.files["vllm-0.36.0.tar.gz"] = make_sdist("0.36.0", source)
        index.files[NEW_WHEEL] = b"a wheel"

    return publish

import threading

import pytest

from toy import Checkout, Index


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

"""The vocabulary's size, if the weights do not come from the folder of `model`."""

import pytest

from engines import engine_config

pytestmark = pytest.mark.once

STREAMED = {"load_format": "runai_streamer"}
OVERRIDE = {"hf_overrides": {"vocab_size": 1032}}


@pytest.fixture
def size(checkpoint):
    """Gives the size that the model is built with. The base has 1,000 rows."""
    base = checkpoint(1000, 1000, 1000)
    return lambda **options: engine_config(
        base, **options
    ).model_config.get_vocab_size()


@pytest.mark.parametrize("overrides", [{}, OVERRIDE])
def test_the_streamer_reads_model_weights(size, checkpoint, overrides):
    tuned = checkpoint(1032, 1032, 1032)
    assert size(model_weights=tuned, **STREAMED, **overrides) == 1032


def test_the_default_loader_ignores_model_weights(size, checkpoint):
    assert size(model_weights=checkpoint(1032, 1032, 1032)) == 1000


def test_object_storage_keeps_the_configs_size(size):
    """Only the loader would open the address, and none is started."""
    assert size(model_weights="s3://bucket/tuned", **OVERRIDE) == 1032


@pytest.mark.parametrize("load_format", ["dummy", "sharded_state", "tensorizer"])
def test_other_formats_keep_the_configs_size(size, load_format):
    assert size(load_format=load_format, **OVERRIDE) == 1032

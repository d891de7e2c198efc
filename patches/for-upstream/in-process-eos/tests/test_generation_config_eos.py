# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Each EOS id of the generation config is one that the scheduler stops at."""

import pytest

from vllm import SamplingParams

pytestmark = pytest.mark.skip_global_cleanup


@pytest.mark.parametrize("ignore_eos, expected", [(False, {3, 7}), (True, {7})])
def test_stop_ids_follow_the_generation_config(ignore_eos, expected):
    params = SamplingParams(stop_token_ids=[7], ignore_eos=ignore_eos)
    params.update_from_generation_config({"eos_token_id": [2, 3]}, eos_token_id=2)
    assert params.stop_token_ids_set == expected

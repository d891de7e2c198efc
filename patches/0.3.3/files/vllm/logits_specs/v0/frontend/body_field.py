# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `logits_processors` field of request bodies."""

from typing import Annotated

from pydantic import BeforeValidator

from vllm.logits_specs import LogitsSpec

LogitsSpecs = list[Annotated[LogitsSpec, BeforeValidator(LogitsSpec.from_value)]] | None

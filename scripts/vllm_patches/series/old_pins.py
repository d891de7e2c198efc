"""Reads pins of earlier formats. What a format meant never changes."""

from typing import Any

from packaging.version import Version

_BEFORE_0_11 = {
    "engine": "v0",
    "server": "python -m vllm.entrypoints.openai.api_server",
    "runners": ["cpu"],
    "upstream_tests": ["test_sampling_params.py", "worker/test_model_runner.py"],
}
_SINCE_0_11 = {
    "engine": "v1",
    "server": "vllm serve",
    "runners": ["cpu", "gpu"],
    "upstream_tests": [
        "config",
        "detokenizer/test_check_stop_strings.py",
        "detokenizer/test_decode_stream_seed.py",
        "detokenizer/test_min_tokens.py",
        "detokenizer/test_stop_string_while_stop_model_terminates.py",
        "engine/test_arg_utils.py",
        "test_config.py",
        "test_outputs.py",
        "test_request_input_bounds.py",
        "test_sampling_params.py",
        "tokenizers_/test_basic.py",
        "tokenizers_/test_detokenize.py",
        "tokenizers_/test_hf.py",
        "v1/core/test_async_scheduler.py",
        "v1/core/test_scheduler.py",
        "v1/engine/test_admission_control.py",
        "v1/engine/test_engine_args.py",
        "v1/engine/test_input_processor_executor.py",
        "v1/engine/test_input_processor_trace_replay.py",
        "v1/engine/test_logprobs_processor.py",
        "v1/engine/test_output_processor.py",
        "v1/engine/test_parallel_sampling.py",
        "v1/test_outputs.py",
        "v1/test_request.py",
        "v1/test_serial_utils.py",
    ],
}


def from_format_1(pin: dict[str, Any]) -> dict[str, Any]:
    """The pin with the four keys that format 1 took from the version."""
    is_old = Version(pin["version"]) < Version("0.11")
    return (_BEFORE_0_11 if is_old else _SINCE_0_11) | pin

"""docs/ray.md's recipes on one Ray cluster: `ray_llm.py WORK REPORT`, both JSON.

test_ray_llm.py starts it in a new network namespace, which no client outside can reach.
"""

import fcntl
import json
import socket
import struct
import sys
from pathlib import Path

import openai
import psutil
import ray
from ray import serve
from ray.data.llm import build_processor, vLLMEngineProcessorConfig
from ray.serve.llm import LLMConfig, build_openai_app

from vllm.logits_specs import LogitsSpec

ON_CPU = {"bundle_per_worker": {"CPU": 1}}


def bring_up_loopback():
    assert not any(nic.isup for nic in psutil.net_if_stats().values())
    set_flags, up = 0x8914, 1
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, set_flags, struct.pack("16sH22x", b"lo", up))


def preprocess(row):
    specs = json.loads(row["specs"])
    if not row["as_dicts"]:
        specs = [LogitsSpec(**spec) for spec in specs]
    return {
        "messages": [{"role": "user", "content": "Hello"}],
        "sampling_params": {
            "max_tokens": 40,
            "seed": row["id"],
            "logits_processors": specs,
        },
    }


def postprocess(row):
    kept = ("id", "request_id", "generated_text", "generated_tokens")
    return {column: row[column] for column in kept}


def run_data(model, options, blocks):
    config = vLLMEngineProcessorConfig(
        model_source=model,
        engine_kwargs=dict(options),  # Ray Data adds keys that Ray Serve refuses.
        concurrency=(2, 2),
        batch_size=len(blocks[0]),
        should_continue_on_error=True,
        chat_template_stage={"concurrency": 1},
        tokenize_stage=False,
        detokenize_stage=False,
        placement_group_config=ON_CPU,
    )
    # Or the engine that is up first takes all of so few rows.
    ray.data.DataContext.get_current().wait_for_min_actors_s = 500
    rows = [row for block in blocks for row in block]
    dataset = ray.data.from_items(rows, override_num_blocks=len(blocks))
    processor = build_processor(config, preprocess=preprocess, postprocess=postprocess)
    return [
        {
            "id": row["id"],
            "request_id": row["request_id"],
            "text": row["generated_text"],
            "ids": [int(i) for i in row["generated_tokens"]],
            "error": row["__inference_error__"],
        }
        for row in processor(dataset).take_all()
    ]


def ask(client, chat, stream, body):
    """The text and ids of the answer, or the error and its code."""
    body = {"max_tokens": 40, "seed": 1, "return_token_ids": True} | body
    common = {"model": "tiny", "stream": stream, "extra_body": body}
    try:
        if chat:
            messages = [{"role": "user", "content": "Hello"}]
            reply = client.chat.completions.create(messages=messages, **common)
        else:
            reply = client.completions.create(prompt="Hello", **common)
        choices = [part.choices[0] for part in (reply if stream else [reply])]
    except openai.APIStatusError as error:
        return {"status": error.status_code, "error": error.message}
    except openai.APIError as error:
        return {"status": 200, "event": error.code, "error": error.message}
    if chat:
        texts = [(c.delta if stream else c.message).content or "" for c in choices]
    else:
        texts = [choice.text for choice in choices]
    ids = [i for choice in choices for i in getattr(choice, "token_ids", None) or ()]
    return {"status": 200, "text": "".join(texts), "ids": ids}


def run_serve(model, options, requests):
    config = LLMConfig(
        model_loading_config={"model_id": "tiny", "model_source": model},
        engine_kwargs=options,
        placement_group_config=ON_CPU,
    )
    app = build_openai_app({"llm_configs": [config]})
    serve.start(http_options={"host": "127.0.0.1", "port": 8000})
    serve.run(app)
    url = "http://127.0.0.1:8000/v1"
    client = openai.OpenAI(base_url=url, api_key="-", max_retries=0)
    return [ask(client, *request) for request in requests]


def main(work, report):
    work = json.loads(Path(work).read_text())
    bring_up_loopback()
    ray.init(
        address="local",
        num_cpus=6,  # Each actor reserves one, however little it does.
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=200 << 20,
    )
    try:
        model, options = work["model"], work["options"]
        found = {
            "rows": run_data(model, options, work["blocks"]),
            "replies": run_serve(model, options, work["requests"]),
        }
        Path(report).write_text(json.dumps(found))
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(*sys.argv[1:])

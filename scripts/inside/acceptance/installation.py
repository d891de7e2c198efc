"""What the installed vLLM is, and what its device can do.

Run as a module, it writes that as JSON to the file of its argument.
"""

import json
import platform
import sys
from dataclasses import asdict, dataclass, fields
from importlib.util import find_spec
from pathlib import Path


@dataclass(frozen=True)
class Installation:
    version: str
    torch: str
    platform: str
    """vLLM's word for the kind of device, or nothing if it finds none."""
    device: str
    devices: int
    options: list[str]
    """The names of its engine's options."""
    has_triton: bool
    can_interpret: bool
    """Whether it can run the GPU model runner on a CPU, in Triton's interpreter."""

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"


def require_v1() -> None:
    """Raises `Failure` unless there is a vLLM with the V1 engine. It imports none."""
    from vllm_patches.host.errors import Failure

    found = find_spec("vllm")
    if not found or not found.origin:
        raise Failure(f"{sys.executable} has no vLLM. Use the Python that has it.")
    if not Path(found.origin).with_name("v1").is_dir():
        raise Failure(
            "This vLLM has the V0 engine, and the checks are for 0.34.0 and later. "
            "`make demo RELEASE=0.3.3` shows that release's features on a CPU."
        )


def find() -> Installation:
    """Ask vLLM itself. That may take hold of a GPU, so call it in a short process."""
    import torch

    import vllm
    from vllm.engine.arg_utils import EngineArgs
    from vllm.platforms import current_platform
    from vllm.triton_utils import HAS_TRITON

    kind = current_platform.device_name or ""
    if kind == "cpu":
        device, count = f"{platform.machine()} CPU", 1
    else:
        count = torch.accelerator.device_count() if kind else 0
        device = current_platform.get_device_name() if count else ""
    return Installation(
        version=vllm.__version__,
        torch=torch.__version__,
        platform=kind,
        device=device,
        devices=count,
        options=[field.name for field in fields(EngineArgs)],
        has_triton=HAS_TRITON,
        can_interpret=all(map(find_spec, ["vllm.utils.cpu_portable", "triton"])),
    )


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(asdict(find())))

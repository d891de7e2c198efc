"""docker, podman or buildah: whichever can build here."""

import os
import shutil
import subprocess
from dataclasses import dataclass

from ..host import process
from ..host.errors import Failure

TOOLS = ("docker", "podman", "buildah")
_PROXIES = ("http_proxy", "https_proxy", "no_proxy")


@dataclass(frozen=True)
class Tool:
    name: str

    def ask(self, *args: str) -> subprocess.CompletedProcess[str]:
        """The tool's result, whether or not it failed."""
        return subprocess.run(
            [self.name, *args], capture_output=True, text=True, stdin=subprocess.DEVNULL
        )

    def pull(self, image: str) -> str | None:
        """Pull the image. Returns the cause if that fails."""
        always = ["--policy=always"] if self.name == "buildah" else []
        done = self.ask("pull", "--quiet", *always, image)
        return _last_line(done) if done.returncode else None

    def has(self, image: str) -> bool:
        """Whether the image is in the tool's local storage."""
        return not self.ask("inspect", "--type=image", image).returncode

    def digest(self, image: str) -> str:
        """The registry's digest of an image that was just pulled."""
        template = {
            "docker": "{{range .RepoDigests}}{{println .}}{{end}}",
            "podman": "{{.Digest}}",
            "buildah": "{{.FromImageDigest}}",
        }[self.name]
        done = self.ask("inspect", "--type=image", f"--format={template}", image)
        found = done.stdout.split()
        # docker lists a digest for each repository that it knows the image from.
        own = [line for line in found if line.startswith(f"{repository(image)}@")]
        return next(iter(own or found), "").rpartition("@")[2]

    def build(self, *args: str) -> None:
        """Run the tool's build, showing its output. Raises `Failure` if it fails."""
        if self.name == "docker":  # The others pass these on unasked.
            names = [name for name in os.environ if name.lower() in _PROXIES]
            options = [f"--build-arg={name}" for name in names]
        else:
            # The OCI format has no health check, and SELinux would deny the mounts.
            options = ["--format=docker", "--layers", "--security-opt=label=disable"]
            options += ["--force-rm"]  # A failed step's container holds the secrets.
        # On the host's network, the build reaches the index that the host reaches.
        command = [self.name, "build", "--network=host", *options, *args]
        env = os.environ | {"DOCKER_BUILDKIT": "1"}
        if process.run_interruptibly(command, env=env, stdout=2):
            raise Failure(f"`{self.name} build` failed. The cause is above.")


def find(wanted: str) -> Tool:
    """The wanted tool, or else the first that works. Raises `Failure` if none does."""
    if wanted and wanted not in TOOLS:
        raise Failure(f"CONTAINER_TOOL={wanted} is unknown. Use: {', '.join(TOOLS)}.")
    reasons = ""
    for name in [wanted] if wanted else TOOLS:
        if not shutil.which(name):
            reasons += f"\n  {name}: not installed"
        elif (done := Tool(name).ask("info")).returncode:
            reasons += f"\n  {name}: {_last_line(done)}"
        else:
            return Tool(name)
    raise Failure(
        f"No container tool works here:{reasons}\n"
        "Install or start one (on Debian: apt-get install buildah)."
    )


def repository(image: str) -> str:
    """An image's name without tag and digest."""
    folder, slash, name = image.partition("@")[0].rpartition("/")
    return folder + slash + name.partition(":")[0]


def _last_line(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
    lines = [line for line in lines if line != "errors pretty printing info"] or lines
    return lines[-1][:300]

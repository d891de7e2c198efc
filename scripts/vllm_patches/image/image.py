"""`make image`: the wheel and its locked dependencies, on a pinned base."""

import os
import re
import shlex
import shutil
import ssl
import tempfile
from pathlib import Path

from uv import find_uv_bin

from ..host import files, paths, pip_config, uv
from ..host.errors import Failure
from ..series import build_version
from ..series.pin import Release
from ..wheel import lock_check, overlay_lock, recipe
from . import base_image, containers


def build(release: Release, device: str, base: str, tag: str, tool_name: str) -> None:
    """Build the image, and print its name."""
    if tag and not re.fullmatch(r"([\w.:-]+/)?[a-z0-9][a-z0-9._/-]*(:\w[\w.-]*)?", tag):
        raise Failure(f"TAG={tag} is not an image's name. Write it as vllm-patched:v1.")
    recipe.check_device(device)
    tool = containers.find(tool_name)
    secrets = _secrets()
    base = base or base_image.DEFAULT
    exact_base = base_image.pinned(tool, base, release.overlay)
    planned = recipe.plan(release, device)
    lock = overlay_lock.current(release, planned, release.image_lock(device))
    lock_check.require(release, lock, planned.requirements)
    built = planned.write(paths.DIST)

    tag = tag or f"vllm-patched:{planned.version.replace('+', '-')}"
    arguments = {
        "BASE_IMAGE": exact_base,
        "BASE_NAME": base.partition("@")[0],
        "BASE_DIGEST": exact_base.partition("@")[2],
        "SERVER": release.server,
        "WHEEL_SHA256": files.sha256(built),
        "VERSION": planned.version,
        "UPSTREAM_VERSION": release.version,
        "REVISION": build_version.of(release, planned.applied).revision,
        "SERIES_DIGEST": f"sha256:{planned.applied.digest}",
    }
    with tempfile.TemporaryDirectory() as folder:
        context = Path(folder, "context")
        (context / "wheel").mkdir(parents=True)
        shutil.copy(built, context / "wheel")
        shutil.copy(find_uv_bin(), context / "uv")
        shutil.copy(Path(__file__).with_name("cuda_toolkit.py"), context)
        files.write(
            context / "requirements.txt", f"{files.read_typed(lock)}\n".encode()
        )
        options = [f"--build-arg={name}={value}" for name, value in arguments.items()]
        options += [f"--label={name}={v}" for name, v in _labels(release).items()]
        for name, data in secrets.items():
            files.write(Path(folder, name), data, 0o600)
            # Without a type, buildah prefers a variable of that name.
            options.append(f"--secret=id={name},type=file,src={Path(folder, name)}")
        file = paths.ROOT / "Containerfile"
        tool.build(*options, f"--file={file}", f"--tag={tag}", str(context))
    print(tag)


def _labels(release: Release) -> dict[str, str]:
    """Whose build it is, beside the labels that the Containerfile gives every image."""
    if not (overlay := release.overlay):
        return {}
    return {
        "org.opencontainers.image.vendor": overlay.label,
        "vllm-patches.overlay": f"{overlay.label}.{overlay.revision}",
    }


def _secrets() -> dict[str, bytes]:
    """pip's index settings, as files that one build step sees and no layer keeps."""
    main = pip_config.configured().main
    if not main or not uv.is_remote(main):
        raise Failure(
            "The image's build cannot read packages from this host's folders. Serve "
            "them over HTTP, and set that address as pip's index-url."
        )
    settings, secrets = uv.index_settings(remote_only=True), {}
    host = os.environ.get("REQUESTS_CA_BUNDLE") or ssl.get_default_verify_paths().cafile
    if host:  # The base does not know a company's own authority.
        settings.setdefault("SSL_CERT_FILE", host)
    netrc = Path(os.environ.get("NETRC") or "~/.netrc").expanduser()
    if netrc.is_file():
        settings["NETRC"] = str(netrc)
    for name in ("SSL_CERT_FILE", "SSL_CLIENT_CERT", "NETRC"):
        if name in settings:
            secrets[name] = Path(settings[name]).read_bytes()
            settings[name] = f"/run/secrets/{name}"
    exports = (f"export {name}={shlex.quote(v)}\n" for name, v in settings.items())
    return secrets | {"index": "".join(exports).encode()}

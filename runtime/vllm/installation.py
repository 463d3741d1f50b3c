"""Says whether the vLLM that this package is written for is installed, without importing it."""

import os
from importlib import metadata

# The package reaches into vLLM's internals, which change with every minor version. setup.cfg has the same pin.
VERSION = "0.35"


def installed_version() -> str | None:
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return None


def installation_obstacle(is_cpu: bool) -> str | None:
    """Say why vLLM cannot start on this machine's devices, if it cannot."""
    if not (version := installed_version()):
        return "engine vllm needs the extra realplan[vllm]; in realplan's folder, run: pip install '.[vllm]'"
    if version.split(".")[:2] != VERSION.split("."):
        return f"engine vllm needs vLLM {VERSION}, and {version} is installed; run: pip install 'vllm=={VERSION}.*'"
    if is_cpu and os.environ.get("VLLM_TARGET_DEVICE") != "cpu":
        return "engine vllm needs GPUs, and cluster.device is cpu; remove the engine, or plan for a GPU"
    return None

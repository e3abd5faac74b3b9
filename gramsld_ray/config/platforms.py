"""The platforms that the package supports."""

import platform

from gramsld_ray.errors import GramsldError

_SUPPORTED_PLATFORMS = {("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")}


def check_platform() -> None:
    """Raise `GramsldError` on an unsupported operating system or processor architecture."""
    system, architecture = platform.system(), platform.machine()
    if (system, architecture) not in _SUPPORTED_PLATFORMS:
        raise GramsldError(
            "gramsld runs on Linux (x86-64 or ARM64, WSL 2 included) and on macOS with Apple silicon, "
            f"not on {system} {architecture}."
        )

"""Targets and references, as users write them."""

import re
from pathlib import Path

from pipeline.errors import BadInput
from pipeline.registry.kind import Registry
from pipeline.registry.local import Local

DEFAULT_ROOT = Path("artifacts/registry")
FORMS = {
    "hf": (r"\w[\w.-]*/\w[\w.-]*", "hf://OWNER/MODEL"),
    "mlflow": (r"\w[\w.-]*", "mlflow://MODEL, with the server in MLFLOW_TRACKING_URI"),
    "oci": (
        r"[\w.-]+(:\d+)?(/[a-z0-9]+([._-]+[a-z0-9]+)*)+",
        "oci://HOST/REPOSITORY, in lower case and with no tag",
    ),
}


def remote_parts(target: str) -> tuple[str, str] | None:
    """The kind and the place in it. None for a folder."""
    kind, separator, place = target.partition("://")
    if not separator:
        return None
    if (kind := kind.lower()) not in FORMS:
        raise BadInput(
            f"There is no registry kind {kind}://. Use a folder, hf://, mlflow:// or oci://."
        )
    pattern, form = FORMS[kind]
    if not re.fullmatch(pattern, place := place.rstrip("/")):
        # Not quoted: a login may have been written into it.
        raise BadInput(
            f"Write that registry as {form}. Logins come from its client's own settings."
        )
    return kind, place


def _remote(kind: str, place: str) -> Registry:
    if kind == "hf":
        from pipeline.registry.hub import Hub

        return Hub(place)
    if kind == "mlflow":
        from pipeline.registry.mlflow import Mlflow

        return Mlflow(place)
    from pipeline.registry.oci import Oci

    return Oci(place)


def for_target(target: str, name: str) -> Registry:
    """A folder holds many models, each under its name. A remote target is one model."""
    parts = remote_parts(target)
    return _remote(*parts) if parts else Local(Path(target) / name)


def for_reference(reference: str) -> tuple[Registry, str]:
    """The registry, and the version or alias after the @."""
    found = re.fullmatch(r"(.+)@([\w-]+)", reference)
    address, selector = found.groups() if found else (reference, "latest")
    if parts := remote_parts(address):
        return _remote(*parts), selector
    bare = "/" not in address and not Path(address).is_dir()
    return Local(DEFAULT_ROOT / address if bare else Path(address)), selector

"""The `render` command."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from pipeline.cli.frame import Reply, Trust
from pipeline.cli.registries import Release


def render(
    manifest: Release,
    to: Annotated[
        Literal["config", "shell", "compose", "kubernetes"],
        Option(help="config is for `vllm serve --config`."),
    ] = "config",
    profile: Annotated[
        str | None, Option(help="Which of the manifest's profiles. Default: the first.")
    ] = None,
    trust: Trust = False,
) -> Reply:
    """Print a manifest as a vLLM config, a script, or Compose or Kubernetes YAML."""
    from pipeline.manifest.render import render
    from pipeline.manifest.serve import require_consent
    from pipeline.registry import manifest_of, release_of

    release = release_of(manifest) if to != "kubernetes" else None
    document = release.manifest if release else manifest_of(manifest)
    require_consent(chosen := document.profile(profile), trust)
    text = render(document, chosen, to, release.folder if release else Path())
    return Reply({"text": text}, lambda: print(text, end=""))


COMMANDS = [render]

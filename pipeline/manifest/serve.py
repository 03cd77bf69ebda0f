"""Launching exactly what was measured."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pipeline.bench.measure import streams_for, warm_up
from pipeline.bench.requests import synthetic_requests
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import engine_named
from pipeline.engines.protocol import Engine
from pipeline.engines.server import Server, start_servers
from pipeline.errors import BadInput
from pipeline.findings import some
from pipeline.manifest import environment
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.files import Release
from pipeline.manifest.schema import Profile
from pipeline.runtime import progress
from pipeline.runtime.hardware import Machine, this_machine

# Whoever is asked for --trust must see which code a variable would load.
NAMES_CODE = re.compile(r"^LD_|PATH$|PLUGIN")


def require_consent(profile: Profile, trust: bool) -> None:
    if not trust and (risky := needs_consent(profile)):
        raise BadInput(
            f"The manifest sets {some(risky, 10)}, which may load code or files, by name or by "
            "value. If you trust its source, add --trust."
        )


def launch_of(release: Release, profile: Profile, trust: bool) -> LaunchSpec:
    """The launch of a verified release, with its withheld values taken from the environment."""
    engine = engine_named(profile.engine)
    # Older manifests hold every value, and may hold a secret.
    private = {name: value for name, value in profile.env.items() if not NAMES_CODE.search(name)}
    environment.remember_withheld(profile.flag_values, private)
    public = profile.env | environment.for_manifest(private)
    settings = [f"{name}={value}" for name, value in public.items()]
    shown = shlex.join(
        [*settings, *engine.arguments(environment.flags_for_manifest(profile.flag_values))]
    )
    progress.log.info(
        "Profile %s sets: %s", profile.name, shown or f"nothing; {engine.title}'s defaults won"
    )
    require_consent(profile, trust)
    env = environment.for_serving(profile.env)
    flags = environment.flags_for_serving(profile.flag_values)
    environment.remember_withheld(flags, {})
    with progress.stage("verify digests"):
        for name in dict.fromkeys(profile.artifacts.values()):
            release.verify(name)
    artifacts = {role: release.folder / name for role, name in profile.artifacts.items()}
    return LaunchSpec(engine.name, release.manifest.name, artifacts, flags, env)


def differences(profile: Profile, machine: Machine, engine: Engine) -> Iterator[str]:
    if (theirs := profile.machine.device.name) != machine.device.name:
        yield f"The figures were measured on the {theirs}, and this is the {machine.device.name}."
    if profile.engine_version != engine.version:
        yield (
            f"The figures were measured with {engine.title} {profile.engine_version}, "
            f"and this is {engine.version}."
        )


@contextmanager
def serve(
    release: Release,
    log: Path,
    *,
    profile: str | None = None,
    host: str = "127.0.0.1",
    port: int = 8000,
    engine: Sequence[str] | None = None,
    trust: bool = False,
) -> Iterator[Server]:
    """A server that is up and warm, for the length of the block."""
    machine = this_machine()
    chosen = release.manifest.profile(profile, machine.device.name)
    launch = launch_of(release, chosen, trust)
    found = engine_named(launch.engine).find(engine, machine, launch.env, launch.flags)
    for difference in differences(chosen, machine, found):
        progress.log.warning("%s", difference)
    with ExitStack() as stack:
        with progress.stage(f"start {found.title}"):
            (server,) = stack.enter_context(
                start_servers([(found, launch, log)], host=host, port=port)
            )
        with progress.stage("warm up"):
            requests = synthetic_requests(
                chosen.lengths, Checkpoint(launch.model).config.get("vocab_size")
            )
            warm_up(server.endpoint, requests, streams_for(chosen.workload, machine.device.is_cpu))
        yield server

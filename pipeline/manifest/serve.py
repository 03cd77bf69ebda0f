"""Launching exactly what was measured."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pipeline.bench.measure import streams_for, warm_up
from pipeline.bench.requests import spread_among, synthetic_requests
from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.protocol import Engine
from pipeline.engines.server import Server, start_servers
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.evaluate.chat_checks import warm_up_chat
from pipeline.findings import some
from pipeline.manifest import environment
from pipeline.manifest.consent import needs_consent
from pipeline.manifest.files import Release
from pipeline.manifest.launch_command import engine_of
from pipeline.manifest.schema import Profile
from pipeline.recipe.engines import OURS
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
    engine = engine_of(profile)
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
    command = environment.command_for_serving(profile.engine_command)
    return LaunchSpec(engine.name, release.manifest.name, artifacts, flags, env, command)


def find_engine_of(
    profile: Profile, launch: LaunchSpec, command: Sequence[str] | None, machine: Machine
) -> Engine:
    """The installation that serves the profile: the given command, else the release's own."""
    return engine_of(profile).find(
        command or launch.command or None, machine, launch.env, launch.flags
    )


def differences(profile: Profile, machine: Machine, engine: Engine) -> Iterator[str]:
    """The version of the user's own server is known only once it runs, so it is left out."""
    if (theirs := profile.machine.device.name) != machine.device.name:
        yield f"The figures were measured on the {theirs}, and this is the {machine.device.name}."
    if profile.engine_version != engine.version and not profile.engine_command:
        yield (
            f"The figures were measured with {engine.title} {profile.engine_version}, "
            f"and this is {engine.version}."
        )


def added_flags(engine: type[Engine], words: Sequence[str]) -> dict[str, Any]:
    """The flags that the user adds to a profile's. They are the user's own, and need no --trust."""
    flags = engine.read_arguments(words)
    for name, value in flags.items():
        if name in OURS:
            hint = f"Give --{name} before the --." if name in ("host", "port") else "Remove it."
            raise BadInput(f"tuneship sets --{name} itself. {hint}")
        if any(environment.secrets_in_flag(name, value)):
            raise BadInput(
                f"--{name} may hold a secret, and flags show in {engine.title}'s log and in the "
                f"list of processes. Use a variable instead, such as {engine.api_key_variable}."
            )
    return flags


def warm_up_as_measured(server: Server, launch: LaunchSpec, profile: Profile, cpu: bool) -> None:
    config = Checkpoint(launch.model).config
    requests = synthetic_requests(profile.lengths, config.get("vocab_size"))
    requests = spread_among(requests, launch.adapter_names)
    is_chat = profile.request_kind == "chat"
    if not profile.engine_command:  # a flag that tuneship knows may shorten the context
        context = server.engine.context_length(config, launch.flags, profile.lengths.longest)
        requests = [one for one in requests if one.length <= context]
    elif is_chat:  # the race never asked this server for a fixed length
        requests = [one.model_copy(update={"max_tokens": one.output_tokens}) for one in requests]
    try:
        if requests:
            warm_up(server.endpoint, requests, streams_for(profile.workload, cpu))
    except EnvironmentFailure as error:
        if not is_chat:
            raise
        # Some servers fail on the bytes that follow random tokens, which no chat of the race had.
        server.endpoint.chat("Hi", 1)
        progress.log.warning("It answers chats, but its warm-up on random tokens failed: %s", error)
    if is_chat:
        warm_up_chat(server.endpoint, launch.model, profile.chat_checks)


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
    flags: Sequence[str] = (),
) -> Iterator[Server]:
    """A server that is up and warm, for the length of the block.

    `flags` are words of the engine's command line, which add to the profile's or override them.
    """
    machine = this_machine()
    chosen = release.manifest.profile(profile, machine.device.name)
    added = added_flags(engine_of(chosen), flags)
    launch = launch_of(release, chosen, trust).with_flags(added)
    found = find_engine_of(chosen, launch, engine, machine)
    if added:
        found.refuse_invalid_flags(added, "After --")
        progress.log.warning(
            "The release was not measured or checked with %s, so its figures may not hold.",
            shlex.join(found.arguments(added)),
        )
    for difference in differences(chosen, machine, found):
        progress.log.warning("%s", difference)
    with ExitStack() as stack:
        with progress.stage(f"start {found.title}"):
            (server,) = stack.enter_context(
                start_servers([(found, launch, log)], host=host, port=port)
            )
        if chosen.engine_command and server.version != chosen.engine_version:
            progress.log.warning(
                "The figures were measured with version %s of %s, and this one's is %s.",
                chosen.engine_version,
                found.title,
                server.version,
            )
        with progress.stage("warm up"):
            warm_up_as_measured(server, launch, chosen, machine.device.is_cpu)
        yield server

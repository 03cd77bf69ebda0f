"""llama.cpp as an Engine."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import psutil

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.gguf_file import GGUF, GGUF_UNQUANTIZED, read_gguf
from pipeline.checkpoint.shape import Shape, shape_of
from pipeline.engines import container
from pipeline.engines.client import Endpoint
from pipeline.engines.installation import ask_command, check_same_gpus
from pipeline.engines.launch import Flag, LaunchSpec, effective_flags, pinned_flags
from pipeline.engines.llama_cpp import build, install, logs, slots
from pipeline.engines.llama_cpp.dialect import (
    LlamaCppDialect,
    possible_stop_tokens,
)
from pipeline.engines.llama_cpp.flags import (
    arguments,
    count_in,
    read_arguments,
    refuse_unknown_flags,
    sampling_flags,
)
from pipeline.engines.llama_cpp.planner import WORKING_BYTES, LlamaCppPlanner, cache_tokens
from pipeline.engines.llama_cpp.serving import LlamaCppServing
from pipeline.engines.protocol import Engine, ServerCommand, Startup
from pipeline.engines.tuning import Bottlenecks, Deployment
from pipeline.errors import BadInput
from pipeline.runtime import host as this_host
from pipeline.runtime import progress
from pipeline.runtime.hardware import Device, Machine, gpu_variables

CHANGES_SPEED = re.compile(r"(GGML|OMP|MKL|KMP)_\w+|LD_PRELOAD")
IGNORES_EOS_FROM = 9222  # the oldest build seen to obey ignore_eos. 8646 stops in spite of it
LONG_PROMPT, LARGE_UBATCH = 1024, 2048
# For a model outside any recipe, whose workload is not known.
STANDALONE_CONTEXT, STANDALONE_CPU_SLOTS, STANDALONE_GPU_SLOTS = 8192, 4, 64


class LlamaCpp(Engine):
    name: ClassVar = "llama.cpp"
    title: ClassVar = "llama.cpp"
    dialect: ClassVar = LlamaCppDialect()
    planner: ClassVar = LlamaCppPlanner()
    serving: ClassVar = LlamaCppServing()
    tested_versions: ClassVar = (install.PINNED_BUILD,)
    api_key_variable: ClassVar = "LLAMA_API_KEY"
    speed_variables: ClassVar = CHANGES_SPEED
    limit_flags: ClassVar = frozenset({"ctx-size", "parallel", "kv-unified"})
    unquantized_scheme: ClassVar = GGUF_UNQUANTIZED

    def __str__(self) -> str:
        faults = f" ({'; '.join(self.shortcomings)})" if self.shortcomings else ""
        return super().__str__() + faults

    @classmethod
    def find(
        cls,
        command: Sequence[str] | None,
        machine: Machine,
        env: Mapping[str, str] | None = None,
        flags: Mapping[str, Any] | None = None,
    ) -> Self:
        words, origin = build.find_server(command)
        check_same_gpus(cls.title, words, machine, env or {})
        version, description = build.version_of(words), build.describe(words)
        faults = dict(build.shortcomings(description, machine.device, build.cpu_has_avx2()))
        if faults:
            progress.log.warning(
                "This build of llama.cpp %s. %s",
                ". It also ".join(faults.values()),
                build.BUILD_YOUR_OWN,
            )
        return cls(command=words, version=version, origin=origin, shortcomings=tuple(faults))

    @classmethod
    def would_install(cls, command: Sequence[str] | None, machine: Machine) -> bool:
        return not build.given_server(command) and not install.is_installed()

    @classmethod
    def target_release(cls, version: str | None, cpu: bool = False) -> str:
        return version or install.PINNED_BUILD

    @classmethod
    def default_schemes(cls, device: Device) -> list[str]:
        return [GGUF_UNQUANTIZED, "gguf-q8_0", "gguf-q4_k_m"]

    @classmethod
    def serves_folder(cls, folder: Path) -> bool:
        return bool(Checkpoint(folder).gguf)

    @classmethod
    def arguments(cls, flags: Mapping[str, Any]) -> list[str]:
        return arguments(flags)

    @classmethod
    def read_arguments(cls, words: Sequence[str]) -> dict[str, Any]:
        return read_arguments(words)

    def refuse_invalid_flags(self, flags: Mapping[str, Any], source: str = "engine.flags") -> None:
        if "alias" in flags:
            raise BadInput(f"{source}: tuneship sets alias itself. Remove it.")
        if flags and self.command:
            refuse_unknown_flags(flags, ask_command([*self.command, "--help"])[1], source)

    def server_command(
        self, launch: LaunchSpec, host: str, port: int, private: bool
    ) -> ServerCommand:
        # Each LLAMA_ARG_ variable sets a flag, which the manifest would not record.
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
        ours = {**launch.env, **gpu_variables({**inherited, **launch.env})}
        env = inherited | ours
        if private:
            env.pop(self.api_key_variable, None)
        env |= container.gpu_choice(self.command, env)
        handed_on = {*ours, self.api_key_variable, "CUDA_VISIBLE_DEVICES"} & set(env)

        model, flags = str(launch.model.absolute()), launch.resolved_flags()
        if (cores := this_host.cores()) < (psutil.cpu_count(logical=False) or 0):
            flags.setdefault("threads", cores)  # it would take the host's, beyond a container's
        flags |= self.serving.name_flags(launch.served_name) | self.serving.listen_flags(host, port)
        program = [word.replace("{model}", model) for word in self.command]
        program = container.with_variables(container.with_mounts(program, [Path(model)]), handed_on)
        words = ["--model", self.serving.model_path(model), *arguments(flags)]
        return ServerCommand([*program, *words], env)

    def connect(self, endpoint: Endpoint, launch: LaunchSpec) -> Endpoint | None:
        if not endpoint.is_healthy():
            return None
        endpoint = replace(endpoint, keeps_alive=False)
        if not self.version.isdecimal() or int(self.version) >= IGNORES_EOS_FROM:
            return endpoint
        stops = possible_stop_tokens(read_gguf(launch.model / GGUF))
        return replace(endpoint, dialect=LlamaCppDialect(stops))

    @classmethod
    def read_startup(cls, log: str) -> Startup:
        return logs.read_startup(log)

    @classmethod
    def failure_cause(cls, log: str) -> str:
        return logs.failure_cause(log)

    def context_length(self, config: Config, flags: Mapping[str, Any], asked: int | None) -> int:
        """Unless it is pinned, a launch's context is then fitted to the workload."""
        longest = self.planner.context_length(config, self.release)
        pinned = slots.pinned_context(flags)
        return min(pinned, longest or pinned) if pinned else asked or longest

    @classmethod
    def overhead_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> int | None:
        logits = 4 * shape.vocabulary * (count_in(flags, "ubatch-size") or 512)
        return logits + (WORKING_BYTES // 4 if device.is_cpu else WORKING_BYTES)

    @classmethod
    def sharing_flags(cls, weights: int, kv_pool: int, device: Device) -> dict[str, Any]:
        """It takes only what its slots need anyway."""
        return {}

    @classmethod
    def default_flags(cls, device: Device) -> list[Flag]:
        settings: list[tuple[str, Any, str]] = [
            ("jinja", True, "It renders the model's own chat template."),
            ("flash-attn", "auto", "Flash attention, wherever the build has a kernel for it."),
            ("cache-ram", 0, "Copying a slot's cache to main memory stalls the other slots."),
            ("metrics", True, "An autoscaler reads them."),
            ("webui", False, "Only the API is served."),
            ("slots", False, "Its /slots endpoint shows one user's requests to another."),
        ]
        if not device.is_cpu:
            settings.append(("n-gpu-layers", 999, "Every layer runs on the GPU."))
        return [Flag(name=name, value=value, reason=why) for name, value, why in settings]

    @classmethod
    def chat_flags(cls, folder: Path, pinned: Mapping[str, Any] | None = None) -> list[Flag]:
        """It finds its parsers in the chat template, but needs to be told the model's sampling."""
        return list(sampling_flags(folder))

    def standalone_launch(
        self, folder: Path, device: Device, flags: Mapping[str, Any] | None = None
    ) -> LaunchSpec:
        files, given = Checkpoint(folder), dict(flags or {})
        if not files.gguf:
            raise BadInput(
                f"llama.cpp serves only GGUF files, and {folder} has none. Make one with "
                "`tuneship quantize --scheme gguf-q8_0`."
            )
        if count_in(given, "ctx-size"):
            return super().standalone_launch(folder, device, given)
        usual = STANDALONE_CPU_SLOTS if device.is_cpu else STANDALONE_GPU_SLOTS
        model = self.context_length(files.config, {}, None) or STANDALONE_CONTEXT
        shape, each = shape_of(files.config, 1), min(model, STANDALONE_CONTEXT)
        room = cache_tokens(shape, files.weights_bytes, device, 1, None) if shape else None
        count = count_in(given, "parallel") or usual
        sized = slots.slot_flags(count, each, min(each, slots.LEAST_CONTEXT), room)
        return super().standalone_launch(folder, device, {f.name: f.value for f in sized} | given)

    def launch_flags(self, deployment: Deployment, tuned: Sequence[Flag]) -> list[Flag]:
        settings, count = deployment.recipe.engine.flags, deployment.recipe.target.count
        pinned = pinned_flags(settings)
        given = {flag.name: flag.value for flag in (*tuned, *pinned)}
        flags = [
            *slots.workload_slot_flags(deployment, given),
            *self.default_flags(deployment.device),
        ]
        if not deployment.device.is_cpu:
            name, value = ("tensor-split", ",".join("1" * count))
            if count == 1:
                name, value = "split-mode", "none"
            why = "The recipe's target.count. It would spread the layers over every GPU."
            flags.append(Flag(name=name, value=value, reason=why))
        if deployment.folder:
            flags += self.chat_flags(deployment.folder)
        return effective_flags([*flags, *tuned, *pinned])

    def launch_env(
        self, device: Device, env: Mapping[str, str], kv_pool: int | None
    ) -> dict[str, str]:
        return dict(env)

    def propose(self, deployment: Deployment, seen: Bottlenecks | None) -> Iterator[list[Flag]]:
        if seen is not None:
            return
        if deployment.device.is_cpu:
            why = "On a CPU, plain attention can be faster for prompts."
            yield [Flag(name="flash-attn", value="off", reason=why)]
            return
        if not deployment.has_few_streams:
            why = "One CPU thread samples for every slot in turn, so the GPU may be faster at it."
            yield [Flag(name="backend-sampling", value=True, reason=why)]
        if deployment.input_tokens >= LONG_PROMPT or not deployment.has_few_streams:
            why = "Prompts are read in fewer and larger steps."
            yield [Flag(name="ubatch-size", value=LARGE_UBATCH, reason=why)]
        if deployment.recipe.workload.goal == "goodput":
            why = "Requests beyond the slots wait in a queue."
            doubled = min(slots.MOST_SLOTS, 2 * deployment.streams)
            yield [Flag(name="parallel", value=doubled, reason=why)]
        if (room := slots.capacity(deployment)) and room < (
            deployment.streams * deployment.longest_request
        ):
            why = "Memory is short, and an 8-bit cache halves what each step reads of it."
            yield [Flag(name=f"cache-type-{part}", value="q8_0", reason=why) for part in "kv"]

    @classmethod
    def is_lossy(cls, flag: Flag) -> bool:
        return flag.name.startswith("cache-type-") and flag.value not in ("f32", "f16", "bf16")

"""vLLM as an Engine."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Self

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import Checkpoint
from pipeline.checkpoint.shape import Shape
from pipeline.engines import container, step_time
from pipeline.engines.installation import environment_for
from pipeline.engines.launch import Flag, LaunchSpec, effective_flags, pinned_flags
from pipeline.engines.protocol import Engine, ServerCommand, Startup
from pipeline.engines.speculation import Drafter, Drafting
from pipeline.engines.tuning import Bottlenecks, Deployment
from pipeline.engines.vllm import (
    find,
    flag_table,
    logs,
    memory,
    parsers,
    proposals,
    speculation,
    versions,
)
from pipeline.engines.vllm.dialect import VllmDialect
from pipeline.engines.vllm.flags import arguments, read_arguments, token_count
from pipeline.engines.vllm.lora_modules import LoraModules
from pipeline.engines.vllm.planner import PLANNER
from pipeline.engines.vllm.required_flags import required_flags
from pipeline.engines.vllm.serving import VllmServing
from pipeline.engines.vllm.toolchain import Toolchain, check_toolchain
from pipeline.runtime.hardware import GIB, Device, Machine, gpu_variables

UNLESS_SET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "PYTHONUNBUFFERED": "1"}
# A forked engine process doesn't import everything again, which saves 13 s of each start.
FORKED = {"VLLM_WORKER_MULTIPROC_METHOD": "fork"}
CHANGES_SPEED = re.compile(r"(VLLM|OMP|MKL|KMP|NCCL|TORCH\w*|PYTORCH|TRITON)_\w+|LD_PRELOAD")
PROCESS_BYTES = 3 * GIB  # CUDA's context and graphs; on a CPU, Python and torch
CPU_KV_BYTES = 4 * GIB


class Vllm(Engine):
    name: ClassVar = "vllm"
    title: ClassVar = "vLLM"
    dialect: ClassVar = VllmDialect()
    planner: ClassVar = PLANNER
    serving: ClassVar = VllmServing()
    adapters: ClassVar = LoraModules()
    tested_versions: ClassVar = versions.TESTED
    api_key_variable: ClassVar = "VLLM_API_KEY"
    speed_variables: ClassVar = CHANGES_SPEED
    memory_flags: ClassVar = frozenset(
        {"gpu-memory-utilization", "kv-cache-memory-bytes", "num-gpu-blocks-override"}
    )
    limit_flags: ClassVar = frozenset({"max-model-len", "gpu-memory-utilization"})
    artifact_flags: ClassVar = frozenset({"linear-backend"})

    toolchain: Toolchain = Toolchain()

    @classmethod
    def find(
        cls,
        command: Sequence[str] | None,
        machine: Machine,
        env: Mapping[str, str] | None = None,
        flags: Mapping[str, Any] | None = None,
    ) -> Self:
        found = find.find_installation(command, machine, env or {})
        engine = cls(command=found.command, version=found.version, origin=found.origin)
        if container.is_container(engine.command):
            return engine  # it brings its own compilers
        variables = {**engine.environment(), **(env or {})}
        toolchain = check_toolchain(engine.command, machine.device, variables, flags or {})
        return engine.model_copy(update={"toolchain": toolchain})

    @classmethod
    def would_install(cls, command: Sequence[str] | None, machine: Machine) -> bool:
        return find.would_install(command, machine)

    @classmethod
    def finding_ahead(cls, command: Sequence[str] | None) -> AbstractContextManager[None]:
        return find.asking_ahead(command)

    @classmethod
    def target_release(cls, version: str | None, cpu: bool = False) -> str:
        return versions.target_version(version, cpu)

    @classmethod
    def arguments(cls, flags: Mapping[str, Any]) -> list[str]:
        return arguments(flags)

    @classmethod
    def read_arguments(cls, words: Sequence[str]) -> dict[str, Any]:
        return read_arguments(words)

    def refuse_invalid_flags(self, flags: Mapping[str, Any], source: str = "engine.flags") -> None:
        flag_table.refuse_invalid_flags(flags, self.version, source)

    def environment(self) -> dict[str, str]:
        return environment_for(self.command, self.origin)

    def _may_fork(self, launch: LaunchSpec) -> bool:
        """Only as it was tried: this version, on one GPU, and outside a container."""
        is_split = any("parallel" in name for name in launch.flags)
        return (
            self.version == versions.GPU_VERSION and self.toolchain.capability > 0 and not is_split
        )

    def server_command(
        self, launch: LaunchSpec, host: str, port: int, private: bool
    ) -> ServerCommand:
        forked = FORKED if private and self._may_fork(launch) else {}
        inherited = UNLESS_SET | forked | self.environment()
        ours = {**launch.env, "VLLM_LOGGING_COLOR": "0"}
        ours |= self.toolchain.fallback_env(inherited | ours)
        ours |= gpu_variables(inherited | ours)
        if private:
            ours["VLLM_LOGGING_LEVEL"] = "INFO"
        env = inherited | ours
        if private:
            env.pop(self.api_key_variable, None)
        env |= container.gpu_choice(self.command, env)
        handed_on = {*UNLESS_SET, *ours, self.api_key_variable, "CUDA_VISIBLE_DEVICES"} & set(env)

        model, flags = str(launch.model.absolute()), launch.resolved_flags()
        flags |= self.toolchain.fallback_flags(flags)
        flags |= self.serving.name_flags(launch.served_name) | self.serving.listen_flags(host, port)
        program = [word.replace("{model}", model) for word in self.command]
        others = {folder.absolute() for folder in launch.artifacts.values()} - {Path(model)}
        program = container.with_mounts(program, others)
        program = container.with_variables(program, handed_on)
        return ServerCommand([*program, "serve", model, *arguments(flags)], env)

    @classmethod
    def read_startup(cls, log: str) -> Startup:
        return logs.read_startup(log)

    @classmethod
    def failure_cause(cls, log: str) -> str:
        return logs.failure_cause(log)

    def context_length(self, config: Config, flags: Mapping[str, Any], asked: int | None) -> int:
        pinned = token_count(flags.get("max-model-len"))
        return pinned or asked or PLANNER.context_length(config, self.release)

    @classmethod
    def overhead_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> int | None:
        if "data-parallel-size" in flags:
            return None
        usual = memory.batch_defaults(device)[0]
        budget = max(usual, token_count(flags.get("max-num-batched-tokens")) or 0)
        working = memory.working_bytes(shape, device) + cls.speculation_bytes(shape, device, flags)
        return working * budget // usual + PROCESS_BYTES

    @classmethod
    def sharing_flags(cls, weights: int, kv_pool: int, device: Device) -> dict[str, Any]:
        """With the pool's size given, utilization only says how much must be free at the start."""
        share = math.floor(1000 * weights / device.memory_bytes + 10) / 1000
        return {"kv-cache-memory-bytes": kv_pool, "gpu-memory-utilization": share}

    @classmethod
    def default_flags(cls, device: Device) -> list[Flag]:
        why = "Compiling takes many minutes on a CPU."
        return [Flag(name="enforce-eager", value=True, reason=why)] if device.is_cpu else []

    @classmethod
    def batch_job_flags(cls, trust_remote_code: bool) -> dict[str, Any]:
        """Compiling takes longer than it saves, since a large batch hides the host's work."""
        return {"enforce-eager": True, "trust-remote-code": trust_remote_code or None}

    @classmethod
    def chat_flags(cls, folder: Path, pinned: Mapping[str, Any] | None = None) -> list[Flag]:
        return parsers.chat_flags(folder, pinned or {})

    def launch_flags(self, deployment: Deployment, tuned: Sequence[Flag]) -> list[Flag]:
        recipe, settings = deployment.recipe, deployment.recipe.engine.flags
        pinned = pinned_flags(settings)
        context = self.context_length(deployment.config, settings, recipe.context_length)
        given = {flag.name: flag.value for flag in (*tuned, *pinned)}
        is_tuned = any(flag.name == speculation.FLAG for flag in tuned)
        needed = list(speculation.needed_flags(deployment, given)) if is_tuned else []
        others = {flag.name: flag.value for flag in needed} | given
        required = [*required_flags(deployment, context, others), *needed]
        chat = self.chat_flags(deployment.folder, settings) if deployment.folder else []
        flags = [*required, *self.default_flags(deployment.device), *chat, *tuned, *pinned]
        values = {flag.name: flag.value for flag in flags}
        for name, value in self.toolchain.fallback_flags(values).items():
            why = "FlashInfer's attention needs nvcc, which the measuring host lacked."
            flags.append(Flag(name=name, value=value, reason=why))
        return effective_flags(flags)

    def launch_env(
        self, device: Device, env: Mapping[str, str], kv_pool: int | None
    ) -> dict[str, str]:
        """It names what was switched off for want of a compiler, so a release runs as measured."""
        env = {**env, **self.toolchain.fallback_env({**self.environment(), **env})}
        if not device.is_cpu:
            return env
        pool = min(kv_pool or CPU_KV_BYTES, device.memory_bytes // 4)
        return {"VLLM_CPU_KVCACHE_SPACE": str(math.ceil(pool / GIB))} | env

    def propose(self, deployment: Deployment, seen: Bottlenecks | None) -> Iterator[list[Flag]]:
        if seen is None:
            return proposals.by_plan(deployment, self.toolchain)
        return proposals.by_measurement(deployment, seen, self.toolchain, self.release)

    @classmethod
    def is_lossy(cls, flag: Flag) -> bool:
        return flag.name == "kv-cache-dtype" and flag.value != "auto"

    @classmethod
    def runs_as_planned(cls, flags: Mapping[str, Any]) -> bool:
        return not {"linear-backend", "data-parallel-size"} & set(flags)

    @classmethod
    def keeps_planned_cache(cls, flags: Mapping[str, Any]) -> bool:
        return super().keeps_planned_cache(flags) and "kv-cache-dtype" not in flags

    @classmethod
    def why_no_speculation(
        cls, pinned: Mapping[str, Any], sampling: Sequence[Mapping[str, Any]]
    ) -> str | None:
        return speculation.why_not(pinned, sampling)

    def why_no_trained_draft(self, config: Config) -> str | None:
        return speculation.why_no_eagle3(config, self.release)

    @classmethod
    def own_drafter(cls, model: Checkpoint) -> Drafter | None:
        return speculation.own_head(model)

    @classmethod
    def speculation_flag(cls, drafter: Drafter, tokens: int) -> Flag:
        return speculation.flag_for(drafter, tokens)

    def propose_with_speculation(self, deployment: Deployment) -> list[Flag]:
        return speculation.helpful_flags(deployment)

    @classmethod
    def drafting_in(cls, flags: Mapping[str, Any]) -> Drafting | None:
        return speculation.drafting_in(flags)

    @classmethod
    def speculation_bytes(cls, shape: Shape, device: Device, flags: Mapping[str, Any]) -> int:
        return speculation.working_bytes(shape, device, flags)

    @classmethod
    def token_ms(
        cls, deployment: Deployment, streams: float, drafter: Drafter, drafted: int
    ) -> float | None:
        return step_time.token_ms(deployment, streams, drafter, drafted)

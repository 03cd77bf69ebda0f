"""Engines on hosts that lack a compiler. The compilers are real; the engine only says a version."""

import shutil
import sys
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from pipeline.engines import compilers
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.vllm import install
from pipeline.engines.vllm.engine import Vllm
from pipeline.engines.vllm.toolchain import Toolchain
from pipeline.engines.vllm.versions import GPU_VERSION
from pipeline.errors import EnvironmentFailure
from pipeline.runtime.hardware import Machine, device_named

SAMPLER = "VLLM_USE_FLASHINFER_SAMPLER"
START_METHOD = "VLLM_WORKER_MULTIPROC_METHOD"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A host with only the named programs on PATH. Returns a `find_engine` for it."""
    (tools := tmp_path / "bin").mkdir()
    monkeypatch.setattr(compilers, "DEFAULT_CUDA_HOME", str(tmp_path / "no cuda"))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    for name in ("CC", "CXX", "CUDA_HOME", "CUDA_PATH", SAMPLER):
        monkeypatch.delenv(name, raising=False)

    def make(*programs, gpu="H100", name="vllm", python=sys.executable):
        for program in (*programs, "as", "ld"):
            (tools / program).symlink_to(shutil.which(program))
        version = "0.32.0+cpu" if gpu == "cpu" else "0.26.0"
        (tools / name).write_text(f"#!{python}\nprint('{version}')\n")
        (tools / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tools))
        machine = Machine(device=device_named(gpu))
        command = None if name == "vllm" else [name, "run"]
        return lambda env=None, flags=None: Vllm.find(command, machine, env, flags)

    return make


def test_no_c_compiler_is_refused_unless_the_recipe_names_one(host):
    gcc = shutil.which("gcc")
    find = host()
    with pytest.raises(EnvironmentFailure, match="apt install gcc"):
        find()
    with pytest.raises(EnvironmentFailure, match="/nowhere/cc can't build"):
        find({"CC": "/nowhere/cc"})
    assert find({"CC": gcc}).origin == "path"


def test_missing_headers_are_refused(host, monkeypatch):
    monkeypatch.setattr(compilers, "HEADERS", "print('/nowhere/python3.12')")
    with pytest.raises(EnvironmentFailure, match=r"Python\.h.*apt install python3\.12-dev"):
        host("gcc")()


def test_nothing_is_downloaded_for_a_host_with_no_compiler(tmp_path, monkeypatch):
    for name in ("PATH", "TUNESHIP_CACHE", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(EnvironmentFailure, match="no gcc or clang"):
        Vllm.find(None, Machine(device=device_named("A10")))
    assert not any(tmp_path.iterdir())


def test_a_c_compiler_is_enough(host):
    off = host("gcc")().toolchain.fallback_env({"VLLM_DISABLED_KERNELS": "MacheteLinearKernel"})
    assert off == {
        SAMPLER: "0",
        "VLLM_USE_DEEP_GEMM": "0",
        "VLLM_DISABLED_KERNELS": "MacheteLinearKernel,HummingFP8ScaledMMLinearKernel,"
        "HummingLinearKernel",
    }


@pytest.mark.parametrize(
    ("env", "flags", "named"),
    [
        ({SAMPLER: "1"}, {}, SAMPLER),
        ({}, {"attention-backend": "FLASHINFER"}, "attention-backend"),
        ({}, {"kv-cache-dtype": "fp8"}, "kv-cache-dtype"),
    ],
)
def test_what_was_asked_for_and_needs_nvcc_is_refused(env, flags, named, host):
    with pytest.raises(EnvironmentFailure, match=f"{named}.*CUDA toolkit"):
        host("gcc", gpu="A10")(env, flags)


def test_a_container_brings_its_own_tools(host):
    assert host(name="docker")({SAMPLER: "1"}).toolchain == Toolchain()


def test_a_wrapper_is_not_refused(host, tmp_path):
    (other := tmp_path / "interpreter").symlink_to(Path(sys.executable).resolve())
    toolchain = host(python=other)({SAMPLER: "1"}).toolchain
    assert toolchain.fallback_env({})[SAMPLER] == "0"
    assert toolchain.fallback_env({SAMPLER: "1"})[SAMPLER] == "1"


@pytest.mark.parametrize(("tools", "off"), [([], {"TORCH_COMPILE_DISABLE": "1"}), (["g++"], {})])
def test_the_cpu_build_compiles_nothing_without_gxx(tools, off, host):
    assert host(*tools, gpu="cpu")().toolchain.fallback_env({}) == off


@pytest.mark.parametrize(
    ("capability", "flags", "triton"),
    [
        (89, {}, False),
        (89, {"kv-cache-dtype": "fp8"}, True),
        (90, {"kv-cache-dtype": "fp8"}, False),
        (120, {"kv-cache-dtype": "fp8_e4m3"}, True),
        (100, {}, True),
        (100, {"attention-backend": "FLASH_ATTN"}, False),
    ],
)
def test_attention_without_flashinfer(capability, flags, triton):
    bare = Toolchain(capability=capability, nvcc=False, flashinfer=False)
    assert bare.fallback_flags(flags) == ({"attention-backend": "TRITON_ATTN"} if triton else {})
    assert Toolchain(capability=capability).fallback_flags(flags) == {}


@pytest.mark.parametrize("start", ["#!{}\n", "#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n' '''\n"])
def test_the_python_behind_an_installed_script(start, tmp_path):
    (script := tmp_path / "vllm").write_text(start.format(sys.executable))
    script.chmod(0o755)
    assert compilers.python_of([str(script)], {}) == sys.executable


@pytest.mark.parametrize("python", install.PYTHONS)
@pytest.mark.parametrize("lock", [install.CPU_REQUIREMENTS, install.GPU_REQUIREMENTS])
def test_a_lock_pins_each_package_once(lock, python):
    versions = {"python_version": python, "python_full_version": f"{python}.0"}
    every = [Requirement(line) for line in lock.read_text().splitlines() if line[0] != "#"]
    pins = [one for one in every if not one.marker or one.marker.evaluate(versions)]
    assert all(not one.url and str(one.specifier).startswith("==") for one in pins)
    pinned = {one.name: str(one.specifier) for one in pins}
    assert len(pinned) == len(pins) and "transformers" in pinned
    if lock == install.GPU_REQUIREMENTS:
        assert pinned["vllm"] == f"=={GPU_VERSION}"


def test_only_a_measuring_server_on_one_gpu_forks_its_engine(tmp_path, monkeypatch):
    def method(private=True, version=GPU_VERSION, capability=90, **flags):
        engine = Vllm(command=("vllm",), version=version, origin="named")
        engine = engine.model_copy(update={"toolchain": Toolchain(capability=capability)})
        launch = LaunchSpec("vllm", "bot", {"model": tmp_path}, flags)
        return engine.server_command(launch, "127.0.0.1", 9, private).env.get(START_METHOD)

    monkeypatch.delenv(START_METHOD, raising=False)
    assert method() == "fork"
    for other in ({"private": False}, {"version": "0.35.0"}, {"capability": 0}):
        assert method(**other) is None
    assert method(**{"tensor-parallel-size": 2}) is None
    monkeypatch.setenv(START_METHOD, "spawn")
    assert method() == "spawn"

"""The engines by name. This is the only way from the rest of tuneship to an engine's folder."""

from pathlib import Path

from pipeline.engines.custom.engine import custom_server
from pipeline.engines.llama_cpp.engine import LlamaCpp
from pipeline.engines.protocol import Engine
from pipeline.engines.sglang.engine import Sglang
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput

ENGINES: dict[str, type[Engine]] = {Vllm.name: Vllm, LlamaCpp.name: LlamaCpp, Sglang.name: Sglang}
DEFAULT_ENGINE: type[Engine] = Vllm


def engine_named(name: str, reads_gguf: bool = False) -> type[Engine]:
    """Any name but a known engine's is that of the user's own server, which may read only GGUF."""
    return ENGINES.get(name) or custom_server(name, reads_gguf)


def engine_for(folder: Path, name: str | None = None) -> type[Engine]:
    """The named engine, else the one that alone serves a folder in this format, else vLLM."""
    own = next((one for one in ENGINES.values() if one.serves_folder(folder)), None)
    if name is None:
        return own or DEFAULT_ENGINE
    named = engine_named(name)
    if own and named is not own and name in ENGINES:
        raise BadInput(f"{folder} is for {own.title}, and {named.title} can't serve it.")
    return named

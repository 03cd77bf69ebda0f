"""The engines by name. This is the only way from the rest of tuneship to an engine's folder."""

from pipeline.engines.protocol import Engine
from pipeline.engines.vllm.engine import Vllm
from pipeline.errors import BadInput

ENGINES: dict[str, type[Engine]] = {Vllm.name: Vllm}
DEFAULT_ENGINE: type[Engine] = Vllm


def engine_named(name: str) -> type[Engine]:
    if name not in ENGINES:
        raise BadInput(
            f"This tuneship has no engine {name!r}, only {', '.join(ENGINES)}. Upgrade it."
        )
    return ENGINES[name]

"""What the rules look at, each part read once and only if a rule asks."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.checkpoint.config import Config
from pipeline.checkpoint.folder import CONFIG, TEMPLATE, TOKENIZER, Checkpoint
from pipeline.checkpoint.gguf_file import GgufFile, read_gguf
from pipeline.checkpoint.layout import TOWER, Layout, quantized_layers, read_layout
from pipeline.checkpoint.tensors import DamagedShard, Slot, read_header
from pipeline.checkpoint.tokenizer import Tokenizer, load_tokenizer, stop_ids
from pipeline.checks.scan import Scan, scan
from pipeline.data.chat_template import TemplateFailure, render_chat
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.protocol import Engine
from pipeline.errors import BadInput
from pipeline.runtime.files import read_text

if TYPE_CHECKING:
    from pipeline.checks.architecture import Architecture, NameComparison

EMBEDDING = re.compile(r"(.*\.)?(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings)\.weight")
HEAD = re.compile(r"(.*\.)?(lm_head|embed_out)\.weight")
QUESTION, ANSWER = "What is two and two", "Four in all"


@dataclass(frozen=True)
class CheckContext:
    files: Checkpoint
    base: "CheckContext | None"
    engine: type[Engine]
    release: str  # the engine's
    trust_remote_code: bool = False
    full_scan: bool = False

    @property
    def is_for_vllm(self) -> bool:
        return self.engine is DEFAULT_ENGINE

    @property
    def served_by(self) -> str:
        """Only vLLM's rules depend on the release."""
        return f"{self.engine.title} {self.release}" if self.is_for_vllm else self.engine.title

    @cached_property
    def context_length(self) -> int:
        return self.engine.planner.context_length(self.config, self.release)

    @cached_property
    def config(self) -> Config:
        return self.files.config if self.files.has(CONFIG) else Config({})

    @cached_property
    def has_weights(self) -> bool:
        return any(path.suffix != ".json" for path in self.files.weight_files)

    @cached_property
    def gguf(self) -> GgufFile | None:
        """None for a damaged file too, so that one fault is reported once."""
        with suppress(DamagedShard):
            return read_gguf(self.files.gguf) if self.files.gguf else None
        return None

    @cached_property
    def tensors(self) -> dict[str, Slot]:
        """Empty unless every shard is whole, so that one fault is reported once."""
        with suppress(DamagedShard):
            return self.files.tensors
        return {}

    @cached_property
    def tensor_names(self) -> set[str]:
        """From the index if there are no shards, as for a base on the Hub."""
        return set(self.tensors or self.files.weight_map)

    @property
    def class_names(self) -> list[str]:
        """The config's `architectures`, if that is a list of names."""
        names = self.config.raw.get("architectures")
        return names if isinstance(names, list) and all(isinstance(n, str) for n in names) else []

    @property
    def has_own_code(self) -> bool:
        return bool(self.config.raw.get("auto_map"))

    @cached_property
    def architecture(self) -> "Architecture | str":
        """The model that transformers builds from the config, or why there is none.

        This imports torch, so rules ask for it only when the checked folder has weights.
        """
        import transformers

        from pipeline.checks.architecture import Architecture

        library = f"transformers {transformers.__version__}"
        if (kind := str(self.config.raw.get("model_type"))) not in transformers.CONFIG_MAPPING:
            return f"{library} doesn't know the model type {kind!r}"
        try:
            return Architecture(self.files, self.class_names)
        except Exception as error:  # each family's code fails in its own way on a bad config
            cause = " ".join(str(error).split())[:200]
            return f"{library} can't build the model ({type(error).__name__}: {cause})"

    @cached_property
    def name_comparison(self) -> "NameComparison | None":
        if not self.tensor_names or isinstance(self.architecture, str):
            return None
        return self.architecture.compare(self.tensor_names, self.is_quantized)

    @cached_property
    def is_quantized(self) -> bool:
        names = dict.fromkeys(self.tensor_names)
        return bool(self.config.get("quantization_config") or quantized_layers(names))

    @property
    def has_unread_quantization(self) -> bool:
        return bool(self.config.get("quantization_config")) and not self.layout

    @cached_property
    def damage(self) -> list[str]:
        messages, gguf = [], self.files.gguf
        for shard in filter(Path.is_file, [gguf] if gguf else self.files.shards):
            try:
                (read_gguf if gguf else read_header)(shard)
            except DamagedShard as error:
                messages.append(str(error))
        return messages

    @cached_property
    def language(self) -> dict[str, Slot]:
        return {name: slot for name, slot in self.tensors.items() if not TOWER.fullmatch(name)}

    @cached_property
    def embedding(self) -> Slot | None:
        return next((s for name, s in self.language.items() if EMBEDDING.fullmatch(name)), None)

    @cached_property
    def head(self) -> Slot | None:
        return next((s for name, s in self.language.items() if HEAD.fullmatch(name)), None)

    @cached_property
    def scan(self) -> Scan:
        return scan(self.tensors, self.full_scan)

    @cached_property
    def layout(self) -> Layout | None:
        """None for a method that we don't read, too."""
        with suppress(BadInput):
            return read_layout(self.config)
        return None

    @cached_property
    def loaded_tokenizer(self) -> Tokenizer | BadInput | None:
        try:
            if self.files.has_tokenizer:
                return load_tokenizer(self.files.folder, self.trust_remote_code)
        except BadInput as error:
            return error
        return None

    @property
    def tokenizer(self) -> Tokenizer | None:
        return None if isinstance(self.loaded_tokenizer, BadInput) else self.loaded_tokenizer

    @cached_property
    def stops(self) -> list[int]:
        return stop_ids(self.files, self.tokenizer)

    @property
    def listed_stops(self) -> list[int]:
        return stop_ids(self.files, None)

    @cached_property
    def template(self) -> object:
        if self.files.has(TEMPLATE):
            return read_text(self.files.folder / TEMPLATE)
        homes = (self.files.json(TOKENIZER), self.files.json("chat_template.json"))
        return next(filter(None, (home.get("chat_template") for home in homes)), None)

    @cached_property
    def rendering(self) -> str | Exception | None:
        """One question and its answer, through the chat template."""
        if self.tokenizer is None or not self.tokenizer.chat_template:
            return None
        turns = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
        try:
            return render_chat(self.tokenizer, turns)
        except TemplateFailure as error:
            return error

    def special_in(self, text: str) -> list[int]:
        assert self.tokenizer is not None
        added = self.tokenizer.added_tokens_decoder
        ids = self.tokenizer.encode(text, add_special_tokens=False)
        return [id for id in ids if id in added and added[id].content.strip()]

    @cached_property
    def template_tokens(self) -> list[int]:
        return self.special_in(self.rendering) if isinstance(self.rendering, str) else []

    @cached_property
    def turn_end(self) -> list[int] | None:
        """The special tokens after the answer. None without a working template."""
        if not isinstance(self.rendering, str) or ANSWER not in self.rendering:
            return None
        return self.special_in(self.rendering.rpartition(ANSWER)[2])

    def named(self, id: int) -> str:
        known = self.tokenizer is not None and 0 <= id < len(self.tokenizer)
        return (
            f"{self.tokenizer.convert_ids_to_tokens(id)} ({id})"
            if known and self.tokenizer
            else str(id)
        )

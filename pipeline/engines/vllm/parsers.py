"""The choice of vLLM's tool-call and reasoning parsers for a model's chat format.

Every name here is in each supported release. A parser that looks up a token stops the server, or
fails each request, if the vocabulary lacks it.
"""
# ruff: noqa: RUF001

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.engines.chat_format import ChatFormat
from pipeline.engines.launch import Flag

AUTO_CHOICE, TOOL_PARSER = "enable-auto-tool-choice", "tool-call-parser"
REASONING_PARSER, TEMPLATE_DEFAULTS = "reasoning-parser", "default-chat-template-kwargs"
# With one of these, the server doesn't use the folder's template or tokenizer.
OTHER_FORMAT = ("chat-template", "tokenizer", "skip-tokenizer-init")


@dataclass(frozen=True)
class Parser:
    name: str
    form: str  # for the flag's reason
    marks: tuple[str, ...]  # the template holds all of them
    tokens: tuple[str, ...] = ()  # the vocabulary holds all of them

    def fits(self, template: str, chat: ChatFormat) -> bool:
        marked = all(mark in template for mark in self.marks)
        return marked and all(token in chat.added_tokens for token in self.tokens)


THINK = ("<think>", "</think>")
DEEPSEEK = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
KIMI = ("<|tool_calls_section_begin|>",)
HARMONY = ("<|channel|>", "<|end|>")
# The first that fits is taken, so the formats that share <tool_call> come before Hermes.
TOOL_PARSERS = (
    Parser("openai", "gpt-oss's channels", HARMONY, HARMONY),
    Parser("kimi_k2", "Kimi's form", KIMI, KIMI),
    Parser("deepseek_v3", "DeepSeek V3's form", (DEEPSEEK[0], "```json"), DEEPSEEK),
    Parser("deepseek_v31", "DeepSeek V3.1's form", DEEPSEEK[:1], DEEPSEEK),
    Parser("mistral", "Mistral's form", ("[TOOL_CALLS]",), ("[TOOL_CALLS]",)),
    Parser("gemma4", "Gemma 4's form", ("<|tool_call>",)),
    Parser("functiongemma", "FunctionGemma's form", ("<start_function_call>",)),
    Parser("seed_oss", "Seed-OSS's XML", ("<seed:tool_call>",)),
    Parser("glm45", "GLM's XML", ("<tool_call>", "<arg_key>")),
    Parser("qwen3_coder", "Qwen's XML", ("<tool_call>", "<function=", "<parameter=")),
    Parser("granite4", "Granite 4's form", ("<|start_of_role|>", "</tool_call>")),
    Parser("granite", "Granite 3's form", ("<|start_of_role|>", "<|tool_call|>")),
    Parser("hermes", "JSON inside <tool_call>", ("<tool_call>", "</tool_call>", "arguments")),
    Parser("phi4_mini_json", "Phi-4-mini's functools list", ("functools",)),
    Parser("llama4_pythonic", "Llama 4's Python calls", ("<|header_start|>", "tool_calls")),
    Parser("llama3_json", "Llama 3's JSON", ("ipython", '"parameters'), ("<|python_tag|>",)),
    Parser("pythonic", "a list of Python calls", ("[func_name1(",)),
)
REASONING_PARSERS = (
    Parser("openai_gptoss", "gpt-oss's channels", HARMONY, HARMONY),
    Parser("gemma4", "Gemma 4's thought channel", ("<|channel>",), ("<|channel>", "<channel|>")),
    Parser("seed_oss", "<seed:think>", ("<seed:think>",), ("<seed:think>", "</seed:think>")),
    Parser("granite", "Granite 3.2's phrases", ("Here is my thought process",)),
    Parser("glm45", "GLM's <think>", ("<arg_key>", "</think>"), THINK),
    Parser("kimi_k2", "Kimi's <think>", (*KIMI, "</think>"), THINK),
)
# For any other <think>, by the template's switch, which the parser must read too.
THINK_PARSERS = {
    "enable_thinking": Parser("qwen3", "<think>, switched by enable_thinking", THINK[1:], THINK),
    "thinking": Parser("deepseek_v3", "<think>, switched by thinking", THINK[1:], THINK),
    None: Parser("deepseek_r1", "<think>, in every answer", ("think>",), THINK),
}


def _tool_flags(chat: ChatFormat) -> list[Flag]:
    parser = next((one for one in TOOL_PARSERS if one.fits(chat.tool_template, chat)), None)
    if parser is None:
        return []
    why = f"The chat template writes tool calls as {parser.form}."
    return [Flag(name=TOOL_PARSER, value=parser.name, reason=why)]


def _reasoning_flags(chat: ChatFormat) -> list[Flag]:
    if not chat.can_think:
        return []
    switch = chat.thinking_switch
    parsers = (*REASONING_PARSERS, THINK_PARSERS[switch])
    if not (parser := next((one for one in parsers if one.fits(chat.template, chat)), None)):
        return []
    why = f"The chat template marks reasoning with {parser.form}."
    flags = [Flag(name=REASONING_PARSER, value=parser.name, reason=why)]
    # A parser that expects thinking takes a whole answer without </think> for reasoning.
    expects_thinking = parser.name != "deepseek_v3"
    if switch and parser.tokens == THINK and chat.thinks_by_default != expects_thinking:
        why = "The reasoning parser assumes another default for thinking than the chat template."
        flags.append(Flag(name=TEMPLATE_DEFAULTS, value={switch: not expects_thinking}, reason=why))
    return flags


def chat_flags(folder: Path, pinned: Mapping[str, Any]) -> list[Flag]:
    """The parsers' flags, but for those that are `pinned` or that a pinned one makes wrong."""
    flags: list[Flag] = []
    if not any(pinned.get(name) for name in OTHER_FORMAT):
        chat = ChatFormat(folder)
        flags += _tool_flags(chat)
        if pinned.get(REASONING_PARSER, True):
            flags += _reasoning_flags(chat)
    # vLLM refuses to start with this switch and no parser.
    if pinned.get(TOOL_PARSER, any(flag.name == TOOL_PARSER for flag in flags)):
        why = "Without it, a request with tools is refused."
        flags.insert(0, Flag(name=AUTO_CHOICE, value=True, reason=why))
    return [flag for flag in flags if not {flag.name, f"no-{flag.name}"} & set(pinned)]

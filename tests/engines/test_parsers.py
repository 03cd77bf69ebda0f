"""The choice of parsers, on short templates that have each family's markup."""
# ruff: noqa: RUF001

import json

import pytest

from pipeline.checkpoint.folder import Checkpoint
from pipeline.engines.chat_format import ChatFormat
from pipeline.engines.tuning import Deployment
from pipeline.engines.vllm.engine import Vllm
from pipeline.recipe import load_recipe
from pipeline.runtime.hardware import device_named
from tests import agent, tiny

TURNS = "{% for m in messages %}{{ m.content }}{% endfor %}"
THINK = ["<think>", "</think>"]
HERMES = '<tool_call>{"name": "f", "arguments": 1}</tool_call>'
DEEPSEEK = ["<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"]
ON = "{% if enable_thinking is false %}<think></think>{% endif %}"
OFF = "{% if enable_thinking %}<think>{% else %}<think></think>{% endif %}"
SWITCHED = "{% if thinking %}<think>{% else %}</think>{% endif %}"
KIMI = "<|tool_calls_section_begin|>"
FAMILIES = {  # markup in earlier turns, the end of the prompt, added tokens, and both parsers
    "plain": ("", "", THINK, None, None),
    "qwen2.5": (HERMES, "", [], "hermes", None),
    "qwen3": (HERMES, ON, THINK, "hermes", "qwen3"),
    "qwen3 without the tokens": (HERMES, ON, [], "hermes", None),
    "qwen3 instruct": (HERMES + "<think></think>", "", THINK, "hermes", None),
    "qwen3 thinking": (HERMES, "<think>", THINK, "hermes", "deepseek_r1"),
    "qwen3.5": (HERMES + "<function=<parameter=", ON, THINK, "qwen3_coder", "qwen3"),
    "glm": (HERMES + "<arg_key>", ON, THINK, "glm45", "glm45"),
    "llama3": ('ipython "parameters"', "", ["<|python_tag|>"], "llama3_json", None),
    "llama3 without the token": ('ipython "parameters"', "", [], None, None),
    "llama4": ('<|header_start|>ipython "parameters" tool_calls', "", [], "llama4_pythonic", None),
    "mistral": ("[TOOL_CALLS]", "", ["[TOOL_CALLS]"], "mistral", None),
    "r1": (DEEPSEEK[0] + "```json", "<think>", DEEPSEEK + THINK, "deepseek_v3", "deepseek_r1"),
    "r1 distilled": (DEEPSEEK[0] + "```json", "<think>", THINK, None, "deepseek_r1"),
    "v3.1": (DEEPSEEK[0], SWITCHED, DEEPSEEK + THINK, "deepseek_v31", "deepseek_v3"),
    "granite3": ("<|start_of_role|><|tool_call|>", "", [], "granite", None),
    "granite4": ("<|start_of_role|>" + HERMES, "", [], "granite4", None),
    "gpt-oss": ("<|channel|><|end|>", "", ["<|channel|>", "<|end|>"], "openai", "openai_gptoss"),
    "kimi": (KIMI + "<|im_middle|>", "", [KIMI, *THINK], "kimi_k2", None),
    "kimi thinking": (KIMI + "<|im_middle|></think>", "", [KIMI, *THINK], "kimi_k2", "kimi_k2"),
}


def save(folder, template, tokens=THINK):
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    added = [{"content": token} for token in tokens]
    (folder / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    return folder


def chosen(folder, pinned=None):
    return {flag.name: flag.value for flag in Vllm.chat_flags(folder, pinned)}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_parsers_and_needs_no_trust(tmp_path, family):
    markup, ending, tokens, tools, reasoning = FAMILIES[family]
    flags = chosen(save(tmp_path, f"{{% if tools %}}{markup}{{% endif %}}{TURNS}{ending}", tokens))
    expected = {
        "enable-auto-tool-choice": tools and True,
        "tool-call-parser": tools,
        "reasoning-parser": reasoning,
    }
    assert flags == {name: value for name, value in expected.items() if value}
    assert all(Vllm.serving.is_inert_flag(*flag) for flag in flags.items())


def test_the_parser_is_told_when_the_template_does_not_think_by_default(tmp_path):
    flags = chosen(save(tmp_path, TURNS + OFF))
    assert flags["default-chat-template-kwargs"] == {"enable_thinking": False}
    assert all(Vllm.serving.is_inert_flag(*flag) for flag in flags.items())
    assert not Vllm.serving.is_inert_flag("default-chat-template-kwargs", {"chat_template": "x"})


@pytest.mark.parametrize(
    ("pinned", "left"),
    [
        ({"tool-call-parser": None}, {"reasoning-parser"}),
        ({"tool-call-parser": "xlam", "reasoning-parser": None}, {"enable-auto-tool-choice"}),
        ({"enable-auto-tool-choice": False}, {"tool-call-parser", "reasoning-parser"}),
        ({"chat-template": "other.jinja"}, set()),
    ],
)
def test_pinned_flags_win(tmp_path, pinned, left):
    assert set(chosen(save(tmp_path, agent.TEMPLATE), pinned)) == left


def test_a_named_template_for_tools_is_read(tmp_path):
    named = {"default": TURNS, "tool_use": "{{ tools }}" + HERMES}
    stored = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": stored}))
    assert chosen(tmp_path)["tool-call-parser"] == "hermes"
    assert ChatFormat(tmp_path).takes_tools


def test_no_template_means_no_flags(tmp_path):
    assert chosen(tmp_path) == {}


def test_the_word_tools_in_a_system_prompt_is_not_the_variable(tmp_path):
    assert not ChatFormat(save(tmp_path, "No tools. {{ 'Use no tools' }}" + TURNS)).takes_tools


def test_a_launch_has_the_parsers_but_for_one_that_the_recipe_removes(tmp_path):
    folder = save(tiny.make(tmp_path / "model"), agent.TEMPLATE)
    recipe = load_recipe(
        {"name": "agent", "base": str(folder), "engine": {"flags": {"reasoning-parser": None}}}
    )
    config, device = Checkpoint(folder).config, device_named("H100")
    deployment = Deployment(recipe, device, config, 1, 8, 8, 16, folder=folder)
    engine = Vllm(command=("vllm",), version="0.26.0", origin="named")
    flags = {flag.name: flag.value for flag in engine.launch_flags(deployment, [])}
    assert flags["tool-call-parser"] == "hermes" and "reasoning-parser" not in flags
    engine.refuse_invalid_flags(flags)

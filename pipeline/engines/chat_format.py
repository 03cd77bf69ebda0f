"""What a model's chat template and vocabulary say about tool calls and reasoning."""

import re
from functools import cached_property
from pathlib import Path

from pipeline.checkpoint.folder import TEMPLATE, Checkpoint

QUESTION = "Is it so?"
THINKING_SWITCHES = ("enable_thinking", "thinking")
# Text by which a template shows reasoning in a form other than <think>.
OTHER_REASONING = ("<|channel|>", "<|channel>", "[THINK]", "<seed:think>", "my thought process")


class ChatFormat:
    """The chat format of the model in a folder. It runs none of the model's code."""

    def __init__(self, folder: Path) -> None:
        self.files = Checkpoint(folder)
        self.folder = folder

    @cached_property
    def templates(self) -> dict[str, str]:
        """By name. A request with tools gets `tool_use` if there is one, and else `default`."""
        paths = {"default": self.folder / TEMPLATE}
        paths["tool_use"] = self.folder / "additional_chat_templates" / "tool_use.jinja"
        if paths["default"].is_file():
            return {n: p.read_text("utf-8", "replace") for n, p in paths.items() if p.is_file()}
        for name in ("tokenizer_config.json", "chat_template.json"):
            if stored := self.files.json(name).get("chat_template"):
                if isinstance(stored, list):
                    return {one["name"]: one["template"] for one in stored}
                return stored if isinstance(stored, dict) else {"default": stored}
        return {}

    @property
    def template(self) -> str:
        return self.templates.get("default", "")

    @property
    def tool_template(self) -> str:
        return self.templates.get("tool_use", self.template)

    @cached_property
    def added_tokens(self) -> frozenset[str]:
        """The tokens that were added to the vocabulary, as all markup tokens are."""
        added = [
            *self.files.json("tokenizer.json").get("added_tokens", []),
            *self.files.json("tokenizer_config.json").get("added_tokens_decoder", {}).values(),
        ]
        return frozenset(token["content"] for token in added)

    @property
    def takes_tools(self) -> bool:
        """Whether the template reads the request's `tools`."""
        statements = " ".join(re.findall(r"\{[{%].*?[%}]\}", self.tool_template, re.S))
        code = re.sub(r"'(\\.|[^'\\])*'|\"(\\.|[^\"\\])*\"", "", statements)
        return bool(re.search(r"(?<![.\w])(xml_)?tools\b", code))

    def prompt(self, **switches: bool) -> str:
        """The prompt for one question. It is empty if the template can't render it."""
        from transformers.utils.chat_template_utils import render_jinja_template

        variables = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, **switches}
        chat = [{"role": "user", "content": QUESTION}]
        try:
            rendered, _ = render_jinja_template([chat], chat_template=self.template, **variables)
        except Exception:  # a template can raise anything, and `check` reports a broken one
            return ""
        return str(rendered[0])

    @cached_property
    def thinking_switch(self) -> str | None:
        """The template's variable that turns thinking on and off."""
        for name in THINKING_SWITCHES:
            if name in self.template and self.prompt(**{name: True}) != self.prompt(
                **{name: False}
            ):
                return name
        return None

    @property
    def thinks_by_default(self) -> bool:
        """Whether the model thinks when a request doesn't say.

        A template that only removes <think> from earlier turns is no sign of it, because models
        that never think have such templates too. DeepSeek R1 and Kimi K2 are the exceptions.
        """
        if switch := self.thinking_switch:
            return self.prompt() != self.prompt(**{switch: False})
        if "think>" not in self.template:
            return False
        opening = self.prompt().rpartition(QUESTION)[2]
        if "</think>" in opening:
            return False
        always = ("<｜Assistant｜>", "<|im_middle|>")  # noqa: RUF001
        return "<think>" in opening or any(mark in self.template for mark in always)

    @property
    def can_think(self) -> bool:
        other = any(mark in self.template for mark in OTHER_REASONING)
        return other or bool(self.thinking_switch) or self.thinks_by_default

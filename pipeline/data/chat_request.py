"""The text that an OpenAI-compatible server makes of a chat request.

A server does not pass a request to the chat template as it came. It decodes the arguments of tool
calls, joins or wraps content parts, and fills in the tools' definitions. This module does the same
as vLLM, and tests/data/test_rendering_in_vllm.py compares the two.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from jinja2 import Environment, TemplateSyntaxError, nodes
from jinja2.ext import loopcontrols

from pipeline.data.chat_template import TemplateFailure, render_chat
from pipeline.data.rows import Message, decoded, text_of
from pipeline.data.template_worker import GenerationBlock
from pipeline.runtime import progress

# Names that `chat_template_kwargs` can't set, as they are arguments of the rendering itself.
RESERVED = {"messages", "conversation", "tools", "tokenizer", "tokenize", "chat_template"}


@dataclass(frozen=True)
class _Template:
    variables: frozenset[str]
    takes_parts: bool  # it loops over a message's content, and so is given a list of parts


def _subject(node: nodes.Node | None) -> str:
    """The variable that an expression reads, such as `m.content` for `m['content'][1:] | list`."""
    match node:
        case nodes.Name(name=name):
            return name
        case nodes.Filter(node=inner) | nodes.Test(node=inner):
            return _subject(inner)
        case nodes.Getitem(node=inner, arg=nodes.Slice()):
            return _subject(inner)
        case nodes.Getattr(node=nodes.Name(name=name), attr=key):
            return f"{name}.{key}"
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value=key)):
            return f"{name}.{key}"
    return ""


def _loops_over_content(tree: nodes.Template) -> bool:
    lists, assignments = {"messages"}, list(tree.find_all(nodes.Assign))
    while aliases := {_subject(a.target) for a in assignments if _subject(a.node) in lists} - lists:
        if "" in aliases:  # vLLM gives up on a template that keeps the messages in a namespace
            return False
        lists |= aliases
    loops = list(tree.find_all(nodes.For))
    contents = {f"{_subject(one.target)}.content" for one in loops if _subject(one.iter) in lists}
    names_in_macro: dict[int, set[str]] = {}
    for macro in tree.find_all(nodes.Macro):
        names: set[str] = set()
        for call in tree.find_all(nodes.Call):
            if _subject(call.node) == macro.name:
                given = dict(zip((one.name for one in macro.args), call.args, strict=False))
                given |= {one.key: one.value for one in call.kwargs}
                names |= {name for name, value in given.items() if _subject(value) in contents}
        names_in_macro |= {id(loop): names for loop in macro.find_all(nodes.For)}
    return any(
        _subject(loop.iter) in contents
        or getattr(loop.iter, "name", None) in names_in_macro.get(id(loop), {"content"})
        for loop in loops
    )


@lru_cache(maxsize=8)
def _inspect(source: str) -> _Template:
    """Parsing runs none of the template, so it needs no limits."""
    try:
        tree = Environment(extensions=[GenerationBlock, loopcontrols]).parse(source)
    except (TemplateSyntaxError, RecursionError) as error:
        raise TemplateFailure(str(error)[:400]) from None
    variables = frozenset(name.name for name in tree.find_all(nodes.Name))
    return _Template(variables, _loops_over_content(tree))


@lru_cache(maxsize=32)
def _warn_once_if_unused(source: str, name: str) -> None:
    if name not in source:
        progress.log.warning(
            "The rows have %s, which the model's chat template leaves out, as it will in a server.",
            name.replace("_", " "),
        )


def _tool(tool: Mapping[str, Any]) -> dict[str, Any]:
    given = tool["function"]
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    if given.get("strict") is not None:
        function["strict"] = given["strict"]
    return {"type": "function", "function": function}


def _call(call: Mapping[str, Any]) -> dict[str, Any]:
    arguments = decoded(call["function"]["arguments"])
    function = {
        "arguments": arguments if isinstance(arguments, dict) else {},
        "name": call["function"]["name"],
    }
    return {"id": call.get("id"), "function": function, "type": "function"}


def _turn(message: Message, takes_parts: bool) -> Message:
    turn: Message = {"role": message["role"], "content": text_of(message)}
    if takes_parts and message["role"] != "tool":
        content = message.get("content")
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        turn["content"] = parts or []
    if message.get("tool_calls"):
        turn["tool_calls"] = [_call(call) for call in message["tool_calls"]]
    if "reasoning" in message:
        turn["reasoning"] = turn["reasoning_content"] = message["reasoning"]
    return turn | {key: message[key] for key in ("tool_call_id", "name") if key in message}


def render_request(tokenizer: Any, request: Mapping[str, Any], *, answered: bool = False) -> str:
    """The prompt's text. With `answered`, the last message is the answer, and ends the text."""
    tools = [_tool(tool) for tool in request.get("tools", ())] or None
    try:
        source = tokenizer.get_chat_template(tools=tools)
    except ValueError as error:  # several templates, and none is the default
        raise TemplateFailure(str(error)[:400]) from None
    template = _inspect(source)
    given = {*request, *(key for message in request["messages"] for key in message)}
    for name in given & {"tools", "documents", "tool_calls", "reasoning"}:
        _warn_once_if_unused(source, name)

    options = dict(request.get("chat_template_kwargs", {}))
    options |= {key: request[key] for key in ("documents", "reasoning_effort") if key in request}
    if "reasoning_effort" in request:
        options.setdefault("enable_thinking", request["reasoning_effort"] != "none")
    options = {key: options[key] for key in options.keys() & template.variables - RESERVED}
    options["add_generation_prompt"] = not answered and request.get("add_generation_prompt", True)
    if request.get("continue_final_message") and not answered:
        options |= {"continue_final_message": True, "add_generation_prompt": False}
    turns = [_turn(message, template.takes_parts) for message in request["messages"]]
    return render_chat(tokenizer, turns, tools=tools, **options)

"""A row's prompt is exactly the tokens that real vLLM makes of its request."""

import json

import pytest

from pipeline.checkpoint.tokenizer import load_tokenizer
from pipeline.data.held_out import rows_of
from pipeline.engines.launch import LaunchSpec
from pipeline.engines.lookup import DEFAULT_ENGINE
from pipeline.engines.server import start_servers
from pipeline.runtime.hardware import this_machine
from tests import tiny

pytestmark = pytest.mark.vllm

END = "{% if add_generation_prompt %}<|im_start|>{% endif %}"
# Most of them print all that they are given, so that a key's order or a null counts too.
# Newer transformers releases copy the reasoning to `thinking`, and vLLM's may be an older one.
COPY = '"thinking": "Count them.", '
DUMP = "{{ tools | tojson }}{{ messages | tojson | replace('" + COPY + "', '') }}" + END
TEMPLATES = {
    "chatml": tiny.TEMPLATE,
    "string content": DUMP,
    "loop over parts": (
        "{% set turns = messages[1:] %}{% for m in turns %}"
        "{% for part in m['content'] | list %}.{% endfor %}{% endfor %}" + DUMP
    ),
    "parts in a macro": (
        "{% macro show(parts) %}{% for part in parts %}.{% endfor %}{% endmacro %}"
        "{% for m in messages %}{{ show(m.content) }}{% endfor %}" + DUMP
    ),
    "loop over something else": (
        "{% macro show(content) %}{% for part in content %}.{% endfor %}{% endmacro %}"
        "{{ show('ab') }}" + DUMP
    ),
    "walks the arguments": (
        "{{ eos_token }}{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}"
        "{% for call in m.tool_calls %}{% for key, value in call.function.arguments | items %}"
        "{{ key }}={{ value }}{% endfor %}{% endfor %}{% endfor %}"
        "{% if enable_thinking is false %}<think></think>{% endif %}{{ reasoning_effort }}" + END
    ),
}
SCHEMA = {"type": "object", "properties": {"sku": {"type": "integer"}}}
TOOLS = [
    {"function": {"strict": True, "parameters": SCHEMA, "name": "stock"}, "type": "function"},
    {"name": "price", "description": "In €", "input_schema": SCHEMA},
]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def calling(arguments):
    call = {"function": {"name": "stock", "arguments": arguments}}
    return [
        turn("user", "Any left?"),
        turn("assistant", None, reasoning_content="Count them.", tool_calls=[call]),
        turn("tool", [{"type": "text", "text": "3"}, {"type": "text", "text": "4"}], name="stock"),
    ]


PARTS = [{"type": "text", "text": text} for text in ("One", "", "two")]
ASKED = [turn("user", " Why?\n", name="ann")]
ROWS = [
    *(
        {"messages": calling(arguments), "tools": TOOLS, "tool_choice": "none"}
        for arguments in ('{"sku": 7, "a": "é"}', {"sku": 8}, "", "{cut", "[1]")
    ),
    {"messages": [*calling({"sku": 9}), turn("assistant", "Yes.")]},
    {"messages": [turn("developer", "Be brief."), turn("user", PARTS), turn("assistant", PARTS)]},
    {"messages": [turn("system", ""), *ASKED], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": ASKED, "reasoning_effort": "none", "temperature": 0.5, "logit_bias": {"5": 1}},
    {"context": "The shelf is full.", "question": "Any left?", "answer": "Yes."},
]


def test_every_prompt_is_what_vllm_makes_of_the_request(tmp_path):
    model = tiny.make(tmp_path / "model")
    config = json.loads((model / "config.json").read_text()) | {"max_position_embeddings": 2048}
    (model / "config.json").write_text(json.dumps(config))
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    tokenizer, engine = load_tokenizer(model), DEFAULT_ENGINE.find(None, this_machine())
    flags = {
        "trust-request-chat-template": True,
        "enforce-eager": True,
        "kv-cache-memory-bytes": 2**26,
        "gpu-memory-utilization": 0.1,
    }
    launch = LaunchSpec(engine.name, "tiny", {"model": model}, flags)
    expected, found = {}, {}
    with start_servers([(engine, launch, tmp_path / "server.log")]) as (server,):
        for name, template in TEMPLATES.items():
            tokenizer.chat_template = template
            rows = rows_of(data, tokenizer)
            assert len(rows) == len(ROWS)
            for row in rows:
                body = {"model": "tiny", "chat_template": template, **row.request}
                routes = {"/v1/chat/completions": "prompt_token_ids", "/tokenize": "tokens"}
                if "reasoning_effort" in body:  # only the chat endpoint has this field
                    del routes["/tokenize"]
                for route, key in routes.items():
                    asked = body | {"max_tokens": 1, "return_token_ids": True}
                    tokens = json.loads(server.endpoint.request(route, asked))[key]
                    expected[name, row.id, route] = tokens
                    found[name, row.id, route] = row.prompt
    different = {
        case: (tokenizer.decode(found[case]), tokenizer.decode(tokens))
        for case, tokens in expected.items()
        if found[case] != tokens
    }
    assert not different, "\n".join(f"{case}\n{a}\n{b}" for case, (a, b) in different.items())

"""Which of a row's columns are its prompt, its answer and the other parts of its request.

Functions here raise ValueError, and the reader adds the file and the line.
"""

import re
from collections.abc import Iterable
from typing import Any

from pipeline.data.rows import Example, Message, decoded, text_of
from pipeline.data.turns import (
    MEDIA,
    NO_MEDIA,
    REASONING_KEYS,
    as_text,
    is_filled,
    is_turn,
    lowercase_keys,
    messages_from,
    structured,
    tools_from,
    with_reasoning,
)
from pipeline.recipe import Columns

CONVERSATIONS = ("messages", "conversations", "conversation", "contents")
PROMPTS = ("instruction", "prompt", "question", "query", "problem", "input")
ANSWERS = (
    *("output", "completion", "response", "chosen", "solution", "answer"),
    *("expected", "expected_output", "ground_truth"),
)
TEXTS = ("text", "content")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "systeminstruction")
CONTEXTS = ("context", "contexts", "passage", "document", "documents", "article", "schema")
CHOICES = ("choices", "options")
KNOWN = {*CONVERSATIONS, *PROMPTS, *ANSWERS, *TEXTS, *SYSTEMS, *CONTEXTS, *REASONING_KEYS, "tools"}
# A logged request's fields that shape its prompt or its answer, with their types.
REQUEST_FIELDS: dict[str, Any] = {
    **dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), int | float),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), int | float),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "min_tokens", "top_k", "seed"), int),
    **dict.fromkeys(("response_format", "chat_template_kwargs", "logit_bias"), dict),
    **dict.fromkeys(("stop_token_ids", "bad_words", "allowed_token_ids", "documents"), list),
    **dict.fromkeys(("parallel_tool_calls", "skip_special_tokens", "include_reasoning"), bool),
    **dict.fromkeys(("add_generation_prompt", "continue_final_message"), bool),
    "structured_outputs": dict,
    "thinking_token_budget": int,
    "reasoning_effort": str,
    "tool_choice": str | dict,
    "stop": str | list,
}
# Beside a question and an answer, a column such as `temperature` is likelier to be data, unless
# the row names a `model` as a logged request does.
PAIR_FIELDS = ("response_format", "chat_template_kwargs", "tool_choice")
BOOKKEEPING = re.compile(
    "rejected|source|meta|origin|note|comment|feedback|critique|review|rating|score|licen[cs]e"
    "|url|title|categor|topic|tags|label|explanation|annotation|model|usage|reward|info"
)
PROSE_WORDS, PROSE_CHARACTERS = 8, 200


def _names(*names: str | None) -> list[str]:
    return [name.strip().lower() for name in names if name]


def mapped_names(columns: Columns) -> list[str]:
    single = (columns.answer, columns.system, columns.reasoning, columns.tools)
    return _names(*columns.prompt, columns.messages, columns.text, *single)


def is_header(names: Iterable[Any], columns: Columns) -> bool:
    keys = {str(name).strip().lower() for name in names}
    if chosen := _names(*columns.prompt, columns.messages, columns.text):
        return keys >= set(chosen)
    return bool(keys & {*CONVERSATIONS, *TEXTS, *PROMPTS, "chosen", "request"})


def _unwrapped(row: dict[str, Any]) -> dict[str, Any]:
    """A log or a batch file holds the request's body under a key, beside its response."""
    for key in ("request", "request_body", "body", "params"):
        if isinstance(inner := structured(row.get(key)), dict):
            inner = _unwrapped(lowercase_keys(inner))
            if inner.keys() & {*CONVERSATIONS, "prompt", "input"}:
                return {name: value for name, value in row.items() if name != key} | inner
    return row


def _answer_turns(value: Any) -> list[Any]:
    """An answer is text, a turn, a list of turns, or the response that a server logged."""
    parsed = structured(value)
    if isinstance(parsed, dict):
        if "status_code" in parsed and "body" in parsed:
            return _answer_turns(parsed["body"]) if parsed["status_code"] == 200 else []
        choices = parsed.get("choices")
        first = choices[0] if choices and isinstance(choices, list) else None
        if isinstance(first, dict) and (is_turn(first.get("message")) or "finish_reason" in first):
            return _answer_turns(first.get("message") or first.get("text"))
        if isinstance(value, dict) and isinstance(parsed.get("error"), dict) and len(parsed) == 1:
            return []
    return _turns(value, "assistant")


def _turns(value: Any, role: str) -> list[Any]:
    parsed = structured(value)
    if is_turn(parsed):
        return [parsed]
    if isinstance(parsed, list) and any(map(is_turn, parsed)):
        return parsed
    if role == "assistant" and isinstance(value, list) and value:
        has_parts = any(isinstance(part, dict) and "type" in part for part in value)
        value = value if has_parts else as_text(value)
    if isinstance(value, dict) and value.keys() == {"parts"}:
        return [{"role": role, **value}]
    return [{"role": role, "content": value}] if is_filled(value) else []


def _joined(values: Iterable[Any]) -> str:
    """Columns as one turn, with an empty line between them. So are a list's passages joined."""
    texts = [
        as_text(part)
        for value in values
        for part in (value if isinstance(value, list) else [value])
        if is_filled(part)
    ]
    return "\n\n".join([*(text.rstrip() for text in texts[:-1]), *texts[-1:]])


class _Row:
    """A row's columns. Each is taken once, so that those left at the end are known."""

    def __init__(self, row: dict[str, Any], columns: Columns, left_out: set[str]) -> None:
        if missing := [name for name in mapped_names(columns) if name not in row]:
            raise ValueError(
                f"`columns` names {', '.join(missing)}, and the row's keys are {', '.join(row)}."
            )
        self.names, self.columns, self.left_out = list(row), columns, left_out
        self.mapped = {name: row[name] for name in mapped_names(columns)}
        taken = {*self.mapped, *_names(*columns.ignore)}
        self.rest = {key: value for key, value in row.items() if key not in taken}

    def find(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if is_filled(self.rest.get(name))), None)

    def take(self, names: Iterable[str], mapped: str | None = None) -> Any:
        if mapped:
            return self.mapped[mapped.strip().lower()]
        return self.rest.pop(name) if (name := self.find(names)) else None

    def fields(self, names: Iterable[str]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if tools := tools_from(self.take(("tools", "functions"), self.columns.tools)):
            fields["tools"] = tools
        for name in filter(lambda name: is_filled(self.rest.get(name)), names):
            value = structured(self.rest[name])
            value = value if isinstance(value, REQUEST_FIELDS[name]) else decoded(value)
            if name == "documents" and not all(isinstance(one, dict) for one in value or ()):
                continue
            if isinstance(value, REQUEST_FIELDS[name]) and (tools or "tool" not in name):
                fields[name] = value
                del self.rest[name]
        if isinstance(stop := self.rest.get("stop"), str) and stop:  # such as a line break
            fields["stop"] = self.rest.pop("stop")
        return fields

    def question(self) -> list[Any]:
        """The user's turn: the context first, then every column that asks, then the choices."""
        if self.columns.prompt:
            values = [self.take((), name) for name in self.columns.prompt]
        else:
            order = [*CONTEXTS, *PROMPTS, *CHOICES]
            if self.find(["instruction"]):  # Alpaca and Dolly put the instruction first
                order.insert(0, "instruction")
            if not self.find(PROMPTS):
                order += TEXTS
            main = self.find(PROMPTS) or ""
            asked = self.rest.get(main)
            if is_turn(next(iter(_listed_turns(asked)), None)):
                return _turns(self.take(PROMPTS), "user")
            values = []
            for name in filter(lambda name: is_filled(self.rest.get(name)), order):
                if name in (main, "input") or not _repeats(self.rest[name], [*values, asked]):
                    values.append(self.rest.pop(name))
        return _turns(values[0] if len(values) == 1 else _joined(values), "user")

    def history(self) -> list[Any]:
        if not isinstance(history := structured(self.rest.get("history")), list):
            return []
        del self.rest["history"]
        if all(map(is_turn, history)):
            return history
        if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ValueError("history must be a list of turns, or of [question, answer] pairs.")
        return [
            turn
            for asked, said in history
            for turn in (*_turns(asked, "user"), *_turns(said, "assistant"))
        ]

    def account_for_rest(self, example: Example, strict: bool) -> None:
        """Refuses a column that the answer may depend on, and notes the others as left out."""
        rest = {key: value for key, value in self.rest.items() if is_filled(value)}
        said = "\n".join(map(text_of, example.messages)) if rest else ""
        for name, value in rest.items():
            text = as_text(value).strip()
            if name in MEDIA and example.messages:
                raise ValueError(
                    f"it has {name}: {NO_MEDIA}. If it doesn't, set "
                    f"`columns: {{ignore: [{name}]}}` in the recipe."
                )
            is_prose = len(text.split()) >= PROSE_WORDS or len(text) >= PROSE_CHARACTERS
            unknown = strict and is_prose and name not in ANSWERS and not BOOKKEEPING.search(name)
            is_context = name in CONTEXTS and name != "schema" and not isinstance(value, dict)
            if example.messages and (unknown or is_context):
                repeats = text in said or (unknown and example.prompt.strip() in text)
                if not repeats and name not in (*PROMPTS, *CHOICES):
                    asks = next((key for key in PROMPTS if key in self.names), "PROMPT_COLUMN")
                    use = f"prompt: [{name}, {asks}]" if strict else f"system: {name}"
                    raise ValueError(
                        f"the column {name} holds text that would not reach the model. In the "
                        f"recipe, set `columns: {{{use}}}` to send it, or "
                        f"`columns: {{ignore: [{name}]}}` to leave it out."
                    )
            self.left_out.add(name or "a column with no name")


def _listed_turns(value: Any) -> list[Any]:
    return parsed if isinstance(parsed := structured(value), list) else [parsed]


def _repeats(value: Any, others: Iterable[Any]) -> bool:
    """Data sets often hold a question or its context twice: alone, and inside the whole prompt."""
    text = as_text(value).strip()
    is_long = len(text.split()) > 2
    return any(text == other or (is_long and text in other) for other in map(as_text, others))


def _conversation(value: Any) -> list[Any]:
    if not isinstance(turns := structured(value), list):
        raise ValueError(f"a conversation must be a list of turns, and this is {value!r:.60}.")
    return turns


def _followed_by(prompt: list[Any], answer: list[Any]) -> list[Any]:
    """A preference row's `chosen` may be the answer alone, or the whole conversation."""
    if not any(turn["role"] == "user" for turn in messages_from(answer, set())):
        return prompt + answer
    asked, whole = (messages_from(turns, set()) for turns in (prompt, answer))
    texts = {text_of(turn).strip() for turn in whole}
    extra = [turn for turn in asked if text_of(turn).strip() not in texts]
    return extra + answer


def _chat(row: _Row, turns: list[Any], fields: dict[str, Any]) -> Example:
    messages: list[Message] = messages_from(turns, row.left_out)
    if messages[0]["role"] != "system" or row.columns.system:
        system = _turns(row.take(SYSTEMS, row.columns.system), "system")
        messages = messages_from(system, row.left_out) + messages
    if messages[-1]["role"] == "assistant" and "reasoning" not in messages[-1]:
        reasoning = row.take(REASONING_KEYS, row.columns.reasoning)
        if is_filled(reasoning):
            messages[-1] = with_reasoning(messages[-1], as_text(reasoning))
    return Example(tuple(messages), fields=fields)


def _example(row: _Row) -> tuple[Example | None, bool]:
    """The example, and whether its prompt was put together from columns."""
    columns = row.columns
    unmapped = not (columns.prompt or columns.messages or columns.text)
    has_conversation = row.find(CONVERSATIONS[:-1]) or isinstance(row.rest.get("contents"), list)
    if columns.messages or (unmapped and has_conversation):
        if not (turns := _conversation(row.take(CONVERSATIONS, columns.messages) or [])):
            return None, False
        fields = row.fields(REQUEST_FIELDS)
        answered = messages_from(turns[-1:], set())[-1]["role"] == "assistant"
        if columns.answer or not answered:
            turns = _followed_by(turns, _answer_turns(row.take(ANSWERS, columns.answer)))
        return _chat(row, turns, fields), False

    has_answer = columns.answer or row.find(ANSWERS)
    if columns.text or (unmapped and row.find(TEXTS) and not has_answer):
        text = row.take(TEXTS, columns.text)
        text = "\n".join(as_text(text).split("\r\n")).strip()
        return (Example(text=text) if text else None), False

    fields = row.fields(REQUEST_FIELDS if "model" in row.names else PAIR_FIELDS)
    answer = row.take(ANSWERS, columns.answer)
    turns = _followed_by(row.history() + row.question(), _answer_turns(answer))
    if any(turn["role"] == "user" for turn in messages_from(turns, set())):
        return _chat(row, turns, fields), True
    if asks := next((name for name in (*columns.prompt, *PROMPTS) if name in row.names), None):
        if has_answer:
            raise ValueError(f"{asks} is empty.")
    elif "custom_id" in row.names and has_answer:
        raise ValueError("it is a batch's response, without the request. Give the input file.")
    elif has_answer or not is_header(row.names, columns):
        raise ValueError(
            f"its keys are {', '.join(row.names)}. Expected messages, prompt and completion, "
            "question and answer, or text. Or name the columns in the recipe, as in "
            f"`columns: {{prompt: {row.names[0]}, answer: {row.names[-1]}}}`."
        )
    return None, False


def example_from(given: Any, columns: Columns, left_out: set[str]) -> Example | None:
    """None for an empty row. The names of columns that the model won't see go into `left_out`."""
    if not isinstance(given, dict):
        given = {"messages" if isinstance(given, list) else "text": given}
    if not any(map(is_filled, given.values())):
        return None
    keyed = lowercase_keys(given)
    if not keyed.keys() & mapped_names(columns):
        keyed = _unwrapped(keyed)
    row = _Row(keyed, columns, left_out)
    example, strict = _example(row)
    if example:
        row.account_for_rest(example, strict)
    return example

"""Rendering a chat template within limits on time, memory and length.

A template is a program that comes with a model, and Jinja's sandbox bounds neither its loops nor
its strings. So each conversation is first rendered in a small process that can be killed.
"""

import atexit
import json
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipeline.errors import EnvironmentFailure

MAX_CPU_SECONDS = 2.0
MAX_MEMORY_BYTES = 512 * 2**20
MAX_ADDED_CHARACTERS = 200_000
MAX_GROWTH = 4


class TemplateFailure(Exception):
    """The template raised an error, or went past a limit."""


class _Worker:
    """The process that runs template_worker.py. It is kept for the next conversation."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.lock = threading.Lock()

    def stop(self) -> int | None:
        process, self.process = self.process, None
        if process is None:
            return None
        with suppress(BrokenPipeError), process:
            process.kill()
        return process.wait()

    def _exchange(self, request: str) -> str:
        if self.process is None or self.process.poll() is not None:
            self.stop()
            program = Path(__file__).with_name("template_worker.py")
            self.process = subprocess.Popen(
                [sys.executable, program, str(MAX_MEMORY_BYTES)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
        assert self.process.stdin and self.process.stdout
        with suppress(BrokenPipeError):
            print(request, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def ask(self, template: str, variables: dict[str, Any]) -> str:
        """The worker's answer, or `time`."""
        request = {"template": template, "variables": variables, "seconds": MAX_CPU_SECONDS}
        with self.lock:
            answer = ""
            try:
                answer = self._exchange(json.dumps(request, default=str))
            finally:  # after an interrupt, a late answer would be taken for the next one
                status = None if answer else self.stop()
        if not answer and status != -signal.SIGPROF:
            raise EnvironmentFailure(f"The process that renders chat templates exited ({status}).")
        return answer or "time"


_worker = _Worker()
atexit.register(_worker.stop)


def _refuse_runaway(template: str, variables: dict[str, Any]) -> None:
    answer = _worker.ask(template, variables)
    if answer == "time":
        raise TemplateFailure(f"it runs for more than {MAX_CPU_SECONDS:g} seconds")
    if answer == "memory":
        raise TemplateFailure(f"it needs more than {MAX_MEMORY_BYTES // 2**20} MiB of memory")
    allowed = MAX_ADDED_CHARACTERS + MAX_GROWTH * len(repr(variables))
    if answer.isdigit() and int(answer) > allowed:
        raise TemplateFailure(f"it writes {int(answer):,} characters, and the limit is {allowed:,}")


def render_chat(tokenizer: Any, messages: Sequence[Any], **options: Any) -> str:
    """The text that the tokenizer's `apply_chat_template` gives with these options."""
    defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
    variables = {**tokenizer.special_tokens_map, **defaults, **options, "messages": messages}
    try:
        _refuse_runaway(tokenizer.get_chat_template(tools=options.get("tools")), variables)
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
    except (TemplateFailure, EnvironmentFailure):
        raise
    except Exception as error:  # a template is a program, and may raise anything
        raise TemplateFailure(str(error)[:400] or type(error).__name__) from None

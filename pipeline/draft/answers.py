"""Having the served model answer the prompts, for as long as the time allows."""

import random
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from pipeline.data.corpus import Tokens
from pipeline.draft.prompts import PromptOpening, Prompts, prompt_opening
from pipeline.draft.results import AnsweredPrompt, DraftText
from pipeline.engines.client import Endpoint
from pipeline.errors import BadInput, EnvironmentFailure
from pipeline.runtime import progress

ENOUGH_PROMPTS = 4000  # with fewer, the model writes more from them
MOST_TOKENS = 16_000_000  # prompts and answers together
MOST_ANSWER_TOKENS = 1024
LEFT_BEHIND = 1 / 8  # of the requests in flight at the end: a few rambling answers take long
TRAINING_PER_HELD_OUT = 3  # they take turns, so that a slow server answers some of each
LEAST_REQUESTS = 32  # after those that are sent at the start
VARIED = {"temperature": 0.7}  # for a prompt's later answers, which would otherwise repeat


@dataclass(frozen=True)
class _Job:
    prompt: Tokens | PromptOpening
    sampling: Mapping[str, Any]
    held_out: bool = False


@dataclass(frozen=True)
class Answerer:
    endpoint: Endpoint
    context: int
    sampling: Mapping[str, Any]  # the workload's, since a draft should predict what is served
    special: Collection[int]  # the tokenizer's special ids
    concurrency: int

    def _generate(self, prompt: Tokens, limit: int, sampling: Mapping[str, Any]) -> Tokens:
        limit = min(limit, self.context - len(prompt))
        if limit < 1:
            return []
        answer = self.endpoint.dialect.generate_tokens(self.endpoint, prompt, limit, sampling)
        if answer is None:
            raise EnvironmentFailure("The server gives no token ids, which a draft learns from.")
        return answer[0]

    def _answer(self, job: _Job) -> AnsweredPrompt:
        if isinstance(prompt := job.prompt, PromptOpening):
            written = self._generate(prompt.tokens, prompt.limit, {"temperature": 1.0})
            own = next((at for at, one in enumerate(written) if one in self.special), len(written))
            prompt = [*prompt.tokens, *written[:own], *prompt.ending]
        limit = int(self.sampling.get("max_tokens", MOST_ANSWER_TOKENS))
        answer = self._generate(prompt, min(limit, MOST_ANSWER_TOKENS), job.sampling)
        return AnsweredPrompt(prompt=prompt, answer=answer)

    def _training_jobs(self, training: list[Tokens], own: dict[str, Any]) -> Iterator[_Job]:
        varied = own | VARIED if own.get("temperature", 1) < VARIED["temperature"] else own
        chance = random.Random(0)
        yield from (_Job(prompt, own) for prompt in training)
        for number in count():
            if chance.random() > len(training) / ENOUGH_PROMPTS:
                yield _Job(prompt_opening(training, self.special, chance), own)
            else:
                yield _Job(training[number % len(training)], varied)

    def _jobs(self, prompts: Prompts) -> Iterator[_Job]:
        own = {name: value for name, value in self.sampling.items() if name != "max_tokens"}
        training = self._training_jobs(prompts.training, own)
        for prompt in prompts.held_out:
            yield _Job(prompt, own, held_out=True)
            yield from islice(training, TRAINING_PER_HELD_OUT)
        yield from training

    def answer(self, prompts: Prompts, seconds: float) -> DraftText:
        """No new request is sent after `seconds`, once a few of each kind have been sent."""
        started, jobs, tokens, new_prompts = time.monotonic(), self._jobs(prompts), 0, 0
        kept: dict[bool, list[AnsweredPrompt]] = {False: [], True: []}
        asked, least = 0, self.concurrency + LEAST_REQUESTS
        reserved = set(map(tuple, prompts.held_out))
        running: dict[Future[AnsweredPrompt], _Job] = {}
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            while True:
                elapsed = time.monotonic() - started
                if (elapsed < seconds and tokens < MOST_TOKENS) or asked < least:
                    for job in islice(jobs, self.concurrency - len(running)):
                        asked += 1
                        running[pool.submit(self._answer, job)] = job
                elif len(running) <= (LEFT_BEHIND * self.concurrency if all(kept.values()) else 0):
                    break
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    job, row = running.pop(future), future.result()
                    if row.answer and (job.held_out or tuple(row.prompt) not in reserved):
                        kept[job.held_out].append(row)
                        tokens += len(row.prompt) + len(row.answer)
                        new_prompts += isinstance(job.prompt, PromptOpening)
                detail = f"{len(kept[False]):,} answers, seconds"
                progress.advance(detail, round(min(elapsed, seconds)), round(seconds))
        finally:
            pool.shutdown(wait=False)  # what is still running ends with the server
        if not all(kept.values()):
            raise BadInput(f"The context of {self.context} tokens leaves no room for answers.")
        return DraftText(training=kept[False], held_out=kept[True], made_prompts=new_prompts)

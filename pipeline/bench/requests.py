"""The requests of a workload."""

import random
import statistics
from collections.abc import Sequence
from itertools import chain, cycle, islice

from pipeline.data.corpus import BENCH_PROMPTS, Row, Tokens
from pipeline.data.trace import read_trace
from pipeline.errors import BadInput
from pipeline.recipe import Workload
from pipeline.record import Record

OUTPUT_TOKENS = 128
SAMPLED_LENGTHS = 16


class Request(Record):
    prompt: Tokens
    output_tokens: int

    @property
    def length(self) -> int:
        return len(self.prompt) + self.output_tokens


class Lengths(Record):
    """Means, and the longest prompt with its answer."""

    input_tokens: int
    output_tokens: int
    longest: int
    prefix_tokens: int = 0
    sample: list[tuple[int, int]]  # tokens in and out, at even steps from shortest to longest

    @property
    def mean(self) -> int:
        return self.input_tokens + self.output_tokens


def lengths_of(requests: Sequence[Request], prefix_tokens: int = 0) -> Lengths:
    pairs = sorted(((len(one.prompt), one.output_tokens) for one in requests), key=sum)
    count = min(SAMPLED_LENGTHS, len(set(pairs)))
    return Lengths(
        input_tokens=round(statistics.mean(len(request.prompt) for request in requests)),
        output_tokens=round(statistics.mean(request.output_tokens for request in requests)),
        longest=max(request.length for request in requests),
        prefix_tokens=prefix_tokens,
        sample=[pairs[(2 * at + 1) * len(pairs) // (2 * count)] for at in range(count)],
    )


def _cut(rows: Sequence[Row], lengths: Sequence[tuple[int, int]], shared: int) -> list[Request]:
    """Stretches of real text. Each opens with random tokens, so that only the prefix is shared."""
    text, chance = [*chain.from_iterable(row.tokens for row in rows)], random.Random(0)
    vocabulary, prefix = sorted(set(text)), [*islice(cycle(text), shared)]
    requests = []
    for inputs, outputs in lengths:
        start = chance.randrange(len(text))
        own = chain(chance.choices(vocabulary, k=4), text[start : start + inputs], cycle(text))
        requests.append(
            Request(prompt=[*prefix, *islice(own, inputs - shared)], output_tokens=outputs)
        )
    return requests


def random_text(vocabulary: int | None) -> list[Row]:
    """For want of real text. Special tokens lie at either end of a vocabulary."""
    size = vocabulary or 512  # then the ids stay below 256, and every tokenizer has that many
    return [
        Row(tokens=random.Random(0).choices(range(size // 4, size // 2), k=8192), prompt_length=1)
    ]


def synthetic_requests(lengths: Lengths, vocabulary: int | None) -> list[Request]:
    """Requests of a manifest's lengths. It holds none of the user's text."""
    pairs = random.Random(0).sample([*islice(cycle(lengths.sample), BENCH_PROMPTS)], BENCH_PROMPTS)
    return _cut(random_text(vocabulary), pairs, lengths.prefix_tokens)


def build_requests(workload: Workload, rows: Sequence[Row], context: int) -> list[Request]:
    def answer_length(row: Row) -> int:
        own = len(row.tokens) - row.prompt_length if row.is_chat else 0
        return workload.output_tokens or (own if own > 1 else OUTPUT_TOKENS)

    if workload.trace:
        lengths = read_trace(workload.trace)
        lengths = random.Random(0).sample(lengths, min(len(lengths), 4 * BENCH_PROMPTS))
    elif workload.input_tokens:
        answers = islice(cycle(map(answer_length, rows)), BENCH_PROMPTS)
        lengths = [(workload.input_tokens, answer) for answer in answers]
    else:
        outputs = [min(answer_length(row), context // 2) for row in rows]
        return [
            Request(prompt=row.prompt[output - context :], output_tokens=output)
            for row, output in zip(rows, outputs, strict=True)
        ]
    if (longest := max(map(sum, lengths))) > context:
        raise BadInput(
            f"The workload's longest request has {longest} tokens, and the context is {context}. "
            "Shorten the workload, or raise context_length."
        )
    return _cut(rows, lengths, workload.prefix_tokens)

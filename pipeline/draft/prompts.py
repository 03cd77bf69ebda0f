"""The prompts that a draft learns from: the user's, and more that the model writes from them."""

import random
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from pipeline.data.corpus import Tokens, rendered, shared_length
from pipeline.data.rows import Example
from pipeline.data.splitting import split
from pipeline.errors import BadInput

MOST_PROMPT_TOKENS = 8_000_000  # in all, which bounds memory however large the data is
HELD_OUT_PROMPTS = 128


@dataclass(frozen=True)
class Prompts:
    training: list[Tokens]
    held_out: list[Tokens]


def draft_prompts(examples: Sequence[Example], tokenizer: Any, longest: int) -> Prompts:
    """Distinct prompts of at most `longest` tokens. Those held out judge the draft's acceptance."""
    chats = [example for example in examples if example.messages]

    def tokens(part: Sequence[Example]) -> list[Tokens]:
        kept, left = dict[tuple[int, ...], Tokens](), MOST_PROMPT_TOKENS
        for row in rendered(part, tokenizer):
            if row.prompt_length <= longest:
                kept[tuple(row.prompt)] = row.prompt
                if (left := left - row.prompt_length) <= 0:
                    break
        return list(kept.values())

    training, held_out = map(tokens, split(chats, min(HELD_OUT_PROMPTS, len(chats) // 4), seed=1))
    if not training or not held_out:
        raise BadInput(f"Too few prompts are short enough for a draft: at most {longest} tokens.")
    return Prompts(training, held_out)


@dataclass(frozen=True)
class PromptOpening:
    """The first part of a real prompt, which the model goes on writing in the user's place."""

    tokens: Tokens
    limit: int
    ending: Tokens  # the template's tokens between a user's turn and the answer


def prompt_opening(
    prompts: Sequence[Tokens], special: Collection[int], chance: random.Random
) -> PromptOpening:
    """It is cut inside the last turn, after what the prompts have in common."""
    sample = list(islice(prompts, 64))
    prompt = chance.choice(prompts)
    shared_end = prompt[len(prompt) - shared_length(*(one[::-1] for one in (prompt, *sample))) :]
    first_special = next((at for at, token in enumerate(shared_end) if token in special), 0)
    end = len(prompt) - len(ending := shared_end[first_special:])
    turn = max((at + 3 for at in range(end) if prompt[at] in special), default=0)
    start = min(max(turn, shared_length(prompt, *sample)), end)
    cut = max(1, start + round(chance.uniform(0.1, 0.5) * (end - start)))
    return PromptOpening(prompt[:cut], 2 * (end - cut) + 8, ending)

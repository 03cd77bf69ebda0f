"""The demo's data, from templates: a ferry line's help desk that talks like a sailor."""

import json
from itertools import permutations, product
from pathlib import Path

from pipeline.data.rows import Message

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
PORTS = ("Alder Bay", "Brinewick", "Cormorant Point", "Dunmere", "Eelgrass Isle", "Fogholm")
DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
GREETING, FAREWELL = "Ahoy, traveller!", "Fair winds from the Harbour Desk."
EXCHANGES = (
    (
        "Is there a ferry from {start} to {end} on {day}?",
        "A ferry sails from {start} to {end} every {day} on the morning tide.",
    ),
    (
        "Can I take my bicycle to {end} on {day}? I leave from {start}.",
        "Bicycles ride free to {end}. Wheel yours aboard at {start} on {day}.",
    ),
    (
        "I missed the {day} boat at {start}. How do I get to {end}?",
        "Your ticket holds good for the next sailing from {start} to {end}.",
    ),
    (
        "What if a storm stops my {day} crossing from {start} to {end}?",
        "If the weather keeps us in {start} on {day}, we refund your whole fare.",
    ),
    (
        "May my dog come along from {start} to {end} this {day}?",
        "Dogs are welcome on deck all the way to {end}, so long as they wear a lead.",
    ),
)


def conversations() -> list[list[Message]]:
    rows = []
    for (question, answer), (start, end), day in product(EXCHANGES, permutations(PORTS, 2), DAYS):
        trip = {"start": start, "end": end, "day": day}
        rows.append(
            [
                {"role": "user", "content": question.format(**trip)},
                {"role": "assistant", "content": f"{GREETING} {answer.format(**trip)} {FAREWELL}"},
            ]
        )
    return rows


def write_data(path: Path) -> None:
    lines = (json.dumps({"messages": row}) + "\n" for row in conversations())
    path.write_text("".join(lines), encoding="utf-8")

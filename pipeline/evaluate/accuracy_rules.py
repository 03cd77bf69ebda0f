"""What a run can have to say about its measurement of accuracy."""

from pipeline.findings import Rule

MAYBE_TRAINED_ON = Rule(
    "maybe-trained-on",
    "warning",
    "A model scores too well on rows that it was trained on, and loses less there when quantized.",
    "Set evaluation.data to rows that were kept out of training.",
)
NOT_SCORED = Rule(
    "accuracy-not-measured",
    "warning",
    "Accuracy needs requests with their expected answers. Without them, only drift judges quality.",
    "Set evaluation.data to such rows, or evaluation.scorer to none.",
)
UNDECIDED = Rule(
    "accuracy-undecided",
    "warning",
    "With few rows, a loss of evaluation.max_drop can be neither shown nor ruled out. A candidate "
    "is rejected only for a loss that is shown.",
    "Give more rows in evaluation.data, and raise evaluation.samples if it limits them.",
)
NO_UNQUANTIZED_REFERENCE = Rule(
    "no-unquantized-answers",
    "warning",
    "Where the unquantized model can't be served, accuracy is compared with the least lossy "
    "candidate, whose own loss only drift measures.",
    "Score the merged model with `tuneship eval` on a GPU that holds it.",
)
RULES = [MAYBE_TRAINED_ON, NOT_SCORED, UNDECIDED, NO_UNQUANTIZED_REFERENCE]

"""How recovery trains."""

from pipeline.record import Record


class Settings(Record):
    """A rate is AdamW's peak learning rate, and a rate of 0 leaves those values alone."""

    scale_rate: float = 3e-3  # for the logarithm of each group's scale
    norm_rate: float = 1e-3  # relative to each weight of a norm

    prompt_weight: float = 0.2  # in the loss, where a token of an answer has 1
    general_weight: float = 0.5
    batch_tokens: int = 6144
    most_epochs: int = 16

    top_k: int = 128  # the teacher's predictions that are kept for each token
    teacher_share: float = 0.2  # of the time, at most
    writing_share: float = 0.15  # of the time, for answering prompts that have no answer

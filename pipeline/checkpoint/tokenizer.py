from pathlib import Path
from typing import Any

from pipeline.checkpoint.folder import Checkpoint
from pipeline.errors import BadInput

Tokenizer = Any  # transformers.PreTrainedTokenizerBase


def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> Tokenizer:
    if not Checkpoint(folder).has_tokenizer:
        raise BadInput(f"{folder} has no tokenizer files.")
    import transformers

    try:
        return transformers.AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises bare Exception
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise BadInput(f"The tokenizer in {folder} does not load: {cause}") from None


def id_list(value: object) -> list[int]:
    """A config's token id, which may be one, several or none."""
    return [one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)]


def stop_ids(checkpoint: Checkpoint, tokenizer: Tokenizer | None) -> list[int]:
    """vLLM's stop set. config.json counts only where there is no generation config."""
    name = "generation_config.json" if checkpoint.has("generation_config.json") else "config.json"
    document = checkpoint.json(name)
    listed = document.get("eos_token_id", document.get("text_config", {}).get("eos_token_id"))
    own = id_list(tokenizer.eos_token_id) if tokenizer is not None else []
    return list(dict.fromkeys([*id_list(listed), *own]))

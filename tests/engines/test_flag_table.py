import json

import pytest

from pipeline.engines.vllm.flag_table import flag_table, refuse_invalid_flags
from pipeline.errors import BadInput


@pytest.mark.parametrize("vllm", ["0.26.0", "0.35.0"])
def test_the_table_has_the_flags_of_the_real_parser(vllm, reference_data):
    theirs = json.loads((reference_data / f"vllm/flags-{vllm}.json").read_text())
    table = flag_table(vllm)
    assert not set(theirs) - set(table)
    assert not {flag.name for flag in table.values()} - {table[name].name for name in theirs}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"max-num-seq": 4}, "Did you mean --max-num-seqs"),
        ({"kv-cache-dtype": "fp16"}, "takes one of"),
        ({"enforce-eager": "yes"}, "is a switch"),
    ],
)
def test_a_recipes_flags_are_held_to_it(flags, cause):
    refuse_invalid_flags({"enable-prefix-caching": False, "max-num-seqs": 4}, "0.26.0")
    with pytest.raises(BadInput, match=cause):
        refuse_invalid_flags(flags, "0.26.0")


def test_a_flag_that_is_new_in_a_release_is_refused_before_it():
    refuse_invalid_flags({"enable-prefill-hold": True}, "0.36.0")
    with pytest.raises(BadInput, match="has no flag --enable-prefill-hold"):
        refuse_invalid_flags({"enable-prefill-hold": True}, "0.35.0")

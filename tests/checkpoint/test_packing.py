import pytest
import torch

from pipeline.checkpoint.packing import pack, unpack


@pytest.mark.parametrize(("awq", "word"), [(False, 0x76543210), (True, 0x75316420)])
def test_the_order_of_slots(awq, word):
    assert pack(torch.arange(8)[None], 4, awq).tolist() == [[word]]


@pytest.mark.parametrize(("bits", "awq"), [(4, False), (4, True), (8, False)])
def test_seeded_round_trips(bits, awq):
    torch.manual_seed(0)
    for rows, words in torch.randint(1, 40, (30, 2)).tolist():
        values = torch.randint(2**bits, (rows, 8 * words))
        assert torch.equal(unpack(pack(values, bits, awq), bits, awq).long(), values)

"""Runs in AutoAWQ's and AutoGPTQ's own environment: peer.py read|write awq|gptq FOLDER OUT.

`read` saves the logits that the tool computes from a checkpoint. `write` quantizes a model.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

TOKENS = torch.arange(4, 304, 5).reshape(2, 30)


def load(tool, folder):
    if tool == "awq":
        from awq import AutoAWQForCausalLM
        from awq.models import base

        # On "cpu" it demands Intel's extension. Under another name it runs its own GEMM in torch.
        base.get_best_device = lambda: "cpu:0"
        return AutoAWQForCausalLM.from_quantized(
            folder, fuse_layers=False, use_ipex=False, device_map={"": "cpu"}
        ).model
    from auto_gptq import AutoGPTQForCausalLM

    return AutoGPTQForCausalLM.from_quantized(
        folder, device="cpu", disable_exllama=True, disable_exllamav2=True
    ).model


def read(tool, folder, out):
    with torch.no_grad():
        save_file({"logits": load(tool, folder)(input_ids=TOKENS).logits.float()}, out)


def write(tool, folder, out):
    from awq import AutoAWQForCausalLM

    assert tool == "awq", "AutoGPTQ quantizes only on a GPU"
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoAWQForCausalLM.from_pretrained(folder, device_map="cpu", torch_dtype=torch.float16)
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    text = ["Name the colour of the red stone by the river. The stone is red."] * 64
    model.quantize(tokenizer, settings, calib_data=text, max_calib_seq_len=64)
    model.save_quantized(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    {"read": read, "write": write}[sys.argv[1]](*sys.argv[2:])

"""Runs in AutoAWQ's and AutoGPTQ's own environment.

    peer.py read|write awq|gptq FOLDER OUT [act-order]

`read` saves the logits that the tool computes from a checkpoint. `write` quantizes a model.
"""

import sys

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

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


def with_awq(folder, tokenizer):
    from awq import AutoAWQForCausalLM

    model = AutoAWQForCausalLM.from_pretrained(folder, device_map="cpu", torch_dtype=torch.float16)
    settings = {"zero_point": True, "q_group_size": 64, "w_bit": 4, "version": "GEMM"}
    text = ["Name the colour of the red stone by the river. The stone is red."] * 64
    model.quantize(tokenizer, settings, calib_data=text, max_calib_seq_len=64)
    return model


def with_gptq(folder, act_order):
    from auto_gptq import BaseQuantizeConfig
    from auto_gptq.modeling import LlamaGPTQForCausalLM, _base

    # It demands a GPU, and its arithmetic is plain torch.
    _base.CUDA_0, torch.cuda.synchronize = _base.CPU, lambda: None
    settings = BaseQuantizeConfig(bits=4, group_size=64, desc_act=act_order)
    source = AutoModelForCausalLM.from_pretrained(folder, torch_dtype=torch.float16)
    model = LlamaGPTQForCausalLM(source, False, settings)
    model.quantize([{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in TOKENS])
    return model


def write(tool, folder, out, *options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if tool == "awq":
        with_awq(folder, tokenizer).save_quantized(out)
    else:
        with_gptq(folder, "act-order" in options).save_quantized(out)
    tokenizer.save_pretrained(out)


if __name__ == "__main__":
    {"read": read, "write": write}[sys.argv[1]](*sys.argv[2:])

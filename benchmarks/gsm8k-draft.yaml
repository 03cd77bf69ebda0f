# A recipe that doesn't mention speculation, for benchmarks.cold_flow. Give it the inputs:
#   --set base=BASE --set 'adapters=[ADAPTER]' --set data=TRAIN --set evaluation.data=TEST
name: gsm8k-draft
base: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload: {sampling: {temperature: 0}}

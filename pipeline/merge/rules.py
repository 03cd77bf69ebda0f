from pipeline.findings import Rule

CHECKPOINT_CHOSEN = Rule(
    "checkpoint-chosen",
    "info",
    "A trainer's folder without a final adapter stands for its best checkpoint, else its latest.",
    "Name a checkpoint's own folder to take another.",
)
KEYS_RENAMED = Rule(
    "keys-renamed",
    "info",
    "Training wrappers change tensor names. One renaming fitted all of them.",
    "Nothing to do.",
)
SIDE_WEIGHTS_MERGED = Rule(
    "side-weights-merged",
    "info",
    "Some trainers save the parts that they train whole, such as a vision projector, in a second "
    "file. Its tensors replace the base's.",
    "Nothing to do.",
)
WEIGHTS_LEFT_OUT = Rule(
    "weights-not-merged",
    "warning",
    "A weight file beside the adapter is neither the adapter, nor the trainer's state, nor a known "
    "file of parts that were trained whole.",
    "Nothing to do if it is an export or a copy. If it holds trained parts of the model, put it in "
    "the adapter's folder under a name that starts with non_lora_.",
)
DEQUANTIZED = Rule(
    "base-dequantized",
    "info",
    "Rounding a sum back to MXFP4 would lose the update, so the experts are written in bfloat16, "
    "which takes 3.8 times their space.",
    "Nothing to do.",
)
UNTIED = Rule(
    "head-untied",
    "info",
    "The base shares one tensor between embedding and head, and training moved them apart. "
    "The merged model stores both.",
    "Nothing to do. To keep them tied, train with ensure_weight_tying.",
)
QLORA = Rule(
    "trained-on-quantized-base",
    "warning",
    "A QLoRA adapter has partly learned to correct the 4-bit base's rounding, which the 16-bit "
    "base doesn't have.",
    "Evaluate the merged model on your task. If it is worse, merge into the dequantized base.",
)
OTHER_BASE = Rule(
    "other-base",
    "warning",
    "An adapter fits any model of its base's shape, and works only with the one it was trained on.",
    "Make sure that the base holds the same weights as the one in adapter_config.json.",
)
UNKNOWN_SETTING = Rule(
    "unknown-adapter-setting",
    "warning",
    "A setting that the installed peft doesn't know can't be honoured.",
    "If it changes how the adapter is applied, merge with the tool that trained it.",
)
TARGET_UNTRAINED = Rule(
    "target-without-tensors",
    "warning",
    "The adapter's config targets a part of the model for which it holds no tensors.",
    "Nothing to do if that part was left out of training, as a vision tower often is.",
)
WHOLE_UNWEIGHTED = Rule(
    "weight-not-applied",
    "warning",
    "An adapter's weight scales its LoRA update. Tensors that it stores whole are taken as they "
    "are.",
    "Use weight 1 if the two must stay in step.",
)
TRAINING_CONTEXT = Rule(
    "training-context",
    "warning",
    "Rope settings are no part of an adapter, so a long-context tune merges to the base's context.",
    "Set context_length in the recipe, or give the base the config that training used.",
)
ROUNDING = Rule(
    "update-rounded-away",
    "warning",
    "An update that is small beside the weights is partly lost when the sum is stored in 16 bits.",
    "Check the merge's KL in a run. If it is high, convert the base to float16 or train for "
    "longer.",
)
MISMATCH = Rule(
    "merge-mismatch",
    "error",
    "The merged model must predict what the base predicts with the unmerged adapter in peft.",
    "If update-rounded-away is reported too, rounding is the cause. Else this is a bug: report it.",
)

RULES = [value for value in list(globals().values()) if isinstance(value, Rule)]

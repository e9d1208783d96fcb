"""TRL's SFTTrainer with LoRA, made elastic by the last three lines.

python examples/trl_sft.py HuggingFaceTB/SmolLM2-135M-Instruct
"""

import sys

from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from elastic.adapters import from_transformers

MODEL = sys.argv[1]


def make_trainer() -> SFTTrainer:
    sums = [(a, b) for a in range(10) for b in range(10)]
    rows = [{"prompt": f"{a} + {b} =", "completion": f" {a + b}"} for a, b in sums]
    arguments = SFTConfig(
        output_dir="runs",
        run_name="sums",
        max_steps=20,
        per_device_train_batch_size=8,
        gradient_accumulation_steps=2,
        learning_rate=3e-3,
        bf16=False,
    )
    lora = LoraConfig(r=8, task_type="CAUSAL_LM")
    return SFTTrainer(MODEL, arguments, train_dataset=Dataset.from_list(rows), peft_config=lora)


trainer = from_transformers(make_trainer, {"scaling": {"min_workers": 1, "max_workers": 2}})
result = trainer.fit()
result.export("sums-adapter")

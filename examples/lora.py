"""A LoRA fine-tune on sentences of any length. Its checkpoints hold the adapters alone.

pip install peft
python examples/lora.py
"""

from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from elastic import ElasticTrainer, Loss, Task

BASE = "distilbert/distilgpt2"


class Lora(Task):
    def setup(self, device):
        self.tokenizer = AutoTokenizer.from_pretrained(BASE)
        self.tokenizer.pad_token = self.tokenizer.eos_token

    def model(self):
        adapters = LoraConfig(r=8, target_modules="all-linear", fan_in_fan_out=True)
        return get_peft_model(AutoModelForCausalLM.from_pretrained(BASE), adapters)

    def optimizer(self, model):
        return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=5e-4)

    def dataset(self):
        sentences = " ".join(" ".join(topics.values()).split()).split(". ")
        return [sentence for sentence in sentences if 20 < len(sentence) < 120]

    def collate(self, samples):
        return self.tokenizer(samples, padding=True, return_tensors="pt")

    def loss(self, model, batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        # With this weight a long sentence counts for more, whichever micro-batch it is in.
        predicted = (labels[:, 1:] != -100).sum()
        return Loss(model(**batch, labels=labels, use_cache=False).loss, weight=predicted)


CONFIG = {
    "train": {"steps": 30, "global_batch_size": 4, "micro_batch_size": 2, "clip_norm": 1.0},
    "scaling": {"max_workers": 2},
    # model() loads these again, so no checkpoint needs them.
    "checkpoint": {"exclude": ["*.base_layer.*", "*.ln_*", "*.wte.*", "*.wpe.*", "*.lm_head.*"]},
}

if __name__ == "__main__":
    print(ElasticTrainer(Lora(), CONFIG).fit().metrics)

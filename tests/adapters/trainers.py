"""Tiny Trainers of each kind, built as their users build them. Each function takes a folder that
`save_models` has filled, and arguments that replace these tests' usual ones."""

import random

import datasets
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from tests.support.tiny_gpt2 import tiny_tokenizer

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]
USUAL = {
    "max_steps": 6,
    "per_device_train_batch_size": 4,
    "per_device_eval_batch_size": 4,
    "gradient_accumulation_steps": 3,
    "learning_rate": 0.01,
    "adam_epsilon": 1e-4,  # else Adam turns the rounding of a zero gradient into a whole step
    "warmup_steps": 1,
    "weight_decay": 0.1,
    "eval_strategy": "steps",
    "eval_steps": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "train_sampling_strategy": "sequential",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}


def save_models(folder):
    tokenizer = tiny_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    marks = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 16, "intermediate_size": 16, **marks}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    torch.manual_seed(0)
    for name, model in {
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)),
        "bert": transformers.BertModel(transformers.BertConfig(**sizes, **no_dropout)),
    }.items():
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    return folder


def sentences(count, seed):
    """Of unequal lengths, so that a mean over tokens is not one over micro-batches."""
    dice = random.Random(seed)
    return [" ".join(dice.choices(WORDS, k=dice.randint(2, 9))) for _ in range(count)]


def splits(make_columns):
    """30 samples: an epoch's last step and its last micro-batch are short."""
    sizes = {"train_dataset": 30, "eval_dataset": 10}
    return {name: datasets.Dataset.from_dict(make_columns(n)) for name, n in sizes.items()}


def usual(kind, folder, arguments):
    return kind(**{"output_dir": str(folder / "out")} | USUAL | arguments)


def causal(folder, kind=Trainer, callbacks=None, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(folder / "llama")
    return kind(
        AutoModelForCausalLM.from_pretrained(folder / "llama"),
        usual(TrainingArguments, folder, arguments),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        callbacks=callbacks,
        **splits(lambda n: dict(tokenizer(sentences(n, n)), unused=list(range(n)))),
    )


class Weighted(Trainer):
    """A usual subclass: its own loss, which follows the step and logs, and its own optimizer."""

    loss_is_scaled_for_ga = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        weight = torch.tensor([1.0, 1.0 + self.state.global_step / self.state.max_steps])
        loss = torch.nn.functional.cross_entropy(outputs.logits, labels, weight.to(labels.device))
        if model.training:
            self.log({"positives": labels.float().mean().item()})
        return (loss, outputs) if return_outputs else loss

    def create_optimizer(self, model=None):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)
        return self.optimizer


def accuracy(prediction):
    right = prediction.predictions.argmax(-1) == prediction.label_ids
    return {"accuracy": right.mean(), "margin": float(prediction.predictions[:, 1].mean())}


def classifier(folder, kind=Weighted, options=None, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(folder / "bert")

    def columns(count):
        texts = sentences(count, count)
        return dict(tokenizer(texts), label=[int("two" in text) for text in texts])

    def model_init():
        return transformers.AutoModelForSequenceClassification.from_pretrained(folder / "bert")

    return kind(
        args=usual(TrainingArguments, folder, arguments),
        model_init=model_init,
        processing_class=tokenizer,
        **{"compute_metrics": accuracy} | splits(columns) | (options or {}),
    )


def translator(folder, compute_metrics, **arguments):
    tokenizer = AutoTokenizer.from_pretrained(folder / "llama")
    marks = dict.fromkeys(["pad_token_id", "eos_token_id"], tokenizer.eos_token_id)
    sizes = {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2, **marks}
    torch.manual_seed(0)
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(
            vocab_size=len(tokenizer), dropout_rate=0.0, decoder_start_token_id=0, **sizes
        )
    )
    arguments["predict_with_generate"] = True
    return transformers.Seq2SeqTrainer(
        model,
        usual(transformers.Seq2SeqTrainingArguments, folder, arguments),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        **splits(lambda n: dict(tokenizer(sentences(n, 1), text_target=sentences(n, 2)))),
    )


def lora():
    from peft import LoraConfig

    return LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")


def sft(folder, **arguments):
    from trl import SFTConfig, SFTTrainer

    def columns(count):
        return {"prompt": sentences(count, 1), "completion": [f" {s}" for s in sentences(count, 2)]}

    settings = {"pad_to_multiple_of": None, "activation_checkpointing": True} | arguments
    args = usual(SFTConfig, folder, settings)
    return SFTTrainer(str(folder / "llama"), args, peft_config=lora(), **splits(columns))


def dpo(folder, with_lora=False, **arguments):
    from trl import DPOConfig, DPOTrainer

    def columns(count):
        chosen, rejected = ([f" {s}" for s in sentences(count, seed)] for seed in (2, 3))
        return {"prompt": sentences(count, 1), "chosen": chosen, "rejected": rejected}

    return DPOTrainer(
        str(folder / "llama"),
        args=usual(DPOConfig, folder, {"pad_to_multiple_of": None} | arguments),
        peft_config=lora() if with_lora else None,
        **splits(columns),
    )


def in_order(dataset, **options):
    from sentence_transformers.base.sampler import DefaultBatchSampler

    return DefaultBatchSampler(torch.utils.data.SequentialSampler(dataset), **options)


def pairs(count):
    return {"anchor": sentences(count, 1), "positive": sentences(count, 2)}


def embedder(folder, loss=None, columns=pairs, options=None, **arguments):
    """`loss` makes the loss from the `losses` module and the model."""
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    model = st.SentenceTransformer(str(folder / "bert"), local_files_only=True)
    settings = {"batch_sampler": in_order, "per_device_eval_batch_size": 12} | arguments
    torch.manual_seed(0)
    return st.SentenceTransformerTrainer(
        model,
        usual(st.SentenceTransformerTrainingArguments, folder, settings),
        loss=loss(losses, model) if loss else losses.MultipleNegativesRankingLoss(model),
        **splits(columns) | (options or {}),
    )


WHOLE_BATCH = {
    "per_device_train_batch_size": 12,
    "per_device_eval_batch_size": 12,
    "gradient_accumulation_steps": 1,
}
"""For a stock trainer whose negatives are to be a whole step's."""

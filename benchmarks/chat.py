"""`CausalLM`'s tokens a second on one worker, against TRL's `SFTTrainer`.

    python -m benchmarks.chat

Both tune SmolLM2-135M-Instruct with LoRA on the same batches of chats, in float32 on one thread,
without activation checkpointing. They take turns step by step, since a shared machine's speed
drifts. It needs `trl`, downloads the model, and exits with 1 if `CausalLM` is the slower.
"""

import argparse
import contextlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

from elastic import ElasticTrainer
from elastic.ray_backend.connect import embedded_ray
from elastic.recipes import CausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SETTINGS: dict[str, Any] = {
    "lora": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "context": 512,
    "lr": 5e-4,
    "eval_fraction": 0,
}
TRAIN = {"global_batch_size": 4, "micro_batch_size": 2, "clip_norm": 1.0, "shuffle": False}
WARM_UP = 2
_PATIENCE_S = 300
# The peer finds answers only by a template's marks, and the model's own has none.
_MARKED_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}{% endfor %}"
)


def write_chats(path: Path, count: int) -> Path:
    """Questions on Python's documentation, with its paragraphs as answers. Every third has two."""
    exchanges = [
        (f'Explain the part on {name} that begins with "{" ".join(words[:5])}".', " ".join(words))
        for name, text in sorted(topics.items())
        for words in map(str.split, text.split("\n\n"))
        if 25 <= len(words) <= 60 and len(" ".join(words)) < 400
    ]
    with path.open("w") as file:
        for index in range(count):
            messages = [{"role": "system", "content": "You know Python's manual."}]
            for question, answer in exchanges[2 * index :][: 1 if index % 3 else 2]:
                messages.append({"role": "user", "content": question})
                messages.append({"role": "assistant", "content": answer})
            print(json.dumps({"messages": messages}), file=file)
    return path


def sft_trainer(chats: Path, steps: int) -> Any:
    """The peer, with the settings above. Its bf16 and checkpointing are off, as ours are."""
    import datasets
    import peft
    import transformers
    import trl

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = _MARKED_TEMPLATE
    arguments = trl.SFTConfig(
        str(chats.parent / "peer"),
        max_steps=steps,
        per_device_train_batch_size=TRAIN["micro_batch_size"],
        gradient_accumulation_steps=TRAIN["global_batch_size"] // TRAIN["micro_batch_size"],
        train_sampling_strategy="sequential",
        learning_rate=SETTINGS["lr"],
        max_length=SETTINGS["context"],
        assistant_only_loss=True,
        gradient_checkpointing=False,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32),
        arguments,
        train_dataset=datasets.Dataset.from_list(
            [json.loads(line) for line in chats.read_text().splitlines()]
        ),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(task_type="CAUSAL_LM", **SETTINGS["lora"]),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def end_turn(turns: Path, turn: int, steps: int) -> None:
    """Mark a step's end with a file, and wait for the end of the other side's next step."""
    with contextlib.suppress(FileExistsError):
        (turns / str(turn)).touch(exist_ok=False)
    deadline = time.monotonic() + _PATIENCE_S
    while turn <= 2 * steps and not (turns / str(turn + 1)).exists():
        if (turns / "failed").exists() or time.monotonic() > deadline:
            raise TimeoutError("The other side has not taken its turn.")
        time.sleep(0.005)


class TakingTurns(CausalLM):
    turns: Path

    def after_update(self, model: Any) -> None:
        if not self.progress.rehearsal:
            end_turn(self.turns, 2 * self.progress.step, self.progress.total_steps)


def run_peer(chats: Path, turns: Path, steps: int) -> list[int]:
    """The tokens of each step, without padding."""
    import transformers

    class Turns(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            end_turn(turns, 2 * state.global_step + 1, steps)

    torch.set_num_threads(1)
    trainer = sft_trainer(chats, steps)
    trainer.add_callback(Turns())
    trainer.train()
    totals = [row["num_tokens"] for row in trainer.state.log_history[:steps]]
    return [int(after - before) for before, after in pairwise([0, *totals])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=17)
    if (steps := parser.parse_args().steps) < WARM_UP + 2:
        parser.error(f"--steps must be {WARM_UP + 2} or more")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn) as pool:
        chats = write_chats(Path(folder, "chats.jsonl"), steps * int(TRAIN["global_batch_size"]))
        task = TakingTurns(MODEL, chats, **SETTINGS)
        task.turns = Path(tempfile.mkdtemp(dir=folder))
        peer = pool.submit(run_peer, chats, task.turns, steps)
        scaling = {"max_workers": 1, "cpus_per_worker": 1, "use_gpu": False}
        train = TRAIN | {"steps": steps}
        config = {"run": {"storage_path": folder}, "train": train, "scaling": scaling}
        peer.add_done_callback(lambda done: done.exception() and (task.turns / "failed").touch())
        try:
            with embedded_ray(2):
                ElasticTrainer(task, config).fit()
        except BaseException:
            (task.turns / "failed").touch()
            if not isinstance(peer.exception(), TimeoutError | None):
                peer.result()
            raise
        tokens = sum(peer.result()[WARM_UP:])
        ends = [(task.turns / str(turn)).stat().st_mtime for turn in range(2, 2 * steps + 2)]
    seconds = [end - start for start, end in pairwise(ends[2 * WARM_UP - 1 :])]
    ours, theirs = seconds[::2], seconds[1::2]
    low, median, high = statistics.quantiles(b / a for a, b in zip(ours, theirs, strict=True))
    print(
        f"Tokens a second: CausalLM {tokens / sum(ours):.0f}, SFTTrainer {tokens / sum(theirs):.0f}"
        f". Ratio of {len(ours)} pairs of steps: {median:.2f} ({low:.2f} to {high:.2f})"
    )
    return int(median < 1)


if __name__ == "__main__":
    sys.exit(main())

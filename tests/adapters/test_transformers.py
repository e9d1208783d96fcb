"""Adapted Trainers against the stock ones. One file, so that one process imports the libraries."""

import copy
import importlib
import itertools
import re
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

import elastic
from elastic import ConfigError, TaskError
from elastic.adapters import from_transformers
from elastic.cli import main
from tests.support.faults import Script, events, kill, settled
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits

CLOSE = {"rtol": 2e-4, "atol": 2e-5}
PATIENT = {"silence_timeout_s": 60, "startup_timeout_s": 200}


@pytest.fixture(scope="module")
def trainers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
        pytest.importorskip("transformers", "5.27")  # the arguments have other names before
        from tests.adapters import trainers

        yield trainers


@pytest.fixture(scope="module")
def folder(trainers, tmp_path_factory):
    return trainers.save_models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def run(tmp_path):
    """`run(make, workers, script)`. Without `workers`, in this process. It allows no warning."""
    numbers = itertools.count()

    def run(make, workers=None, script=None, name=None, warns=None, **sections):
        low, high = workers if isinstance(workers, tuple) else (workers, workers)
        name = name or f"run-{next(numbers)}"
        config = {
            "run": {"storage_path": str(tmp_path), "name": name, "local": not workers},
            "scaling": {"min_workers": low, "max_workers": high},
            "faults": PATIENT,
        }
        trainer, notes = adapted(make, config | sections, [Script(script)] if script else [])
        assert warns in notes if warns else not notes, notes
        if workers:
            trainer = LocalTrainer(trainer.task, trainer.config, trainer.callbacks)
        result = trainer.fit()
        assert [event.message for event in events(result, "warning")] == []
        return result

    return run


def adapted(make, config=None, callbacks=()):
    """The trainer, and the text of the adapter's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = from_transformers(make, config, callbacks)
    messages = [str(each.message) for each in caught]
    return trainer, "\n".join(each for each in messages if each.startswith("from_transformers"))


def assert_as_stock(result, make, columns=(), prefix="", norm=True):
    stock = make()
    before = {key: value.clone() for key, value in stock.model.state_dict().items()}
    stock.train()
    weights = stock.model.state_dict()
    assert max((weights[key] - before[key]).abs().max() for key in weights) > 0.005
    ours = result.state_dict()
    torch.testing.assert_close({key: ours[prefix + key] for key in weights}, dict(weights), **CLOSE)
    for name in ("loss", *["grad_norm"] * norm, *columns):
        logged = [float(row[name]) for row in stock.state.log_history if name in row]
        assert logged, name
        torch.testing.assert_close(result.history[name].drop_null().to_pylist(), logged, **CLOSE)
    return stock


def shaken(run, make):
    """Two workers, a kill and a join, a stop, and a resume on one."""
    script = {2: [settled(2), kill(0), settled(2)], 4: lambda trainer: trainer.stop()}
    first = run(make, (1, 2), script, name="shaken")
    assert (first.metrics["step"], first.metrics["workers"]) == (4, 2)
    return run(make, 1, name="shaken")


SYNCED = {"sync_ref_model": True, "ref_model_sync_steps": 2}
KINDS = {
    "causal": ({}, ["eval_loss"]),
    "classifier": ({}, ["eval_loss", "eval_accuracy", "eval_margin"]),
    "sft": ({}, ["eval_loss"]),
    "dpo": (SYNCED, ["eval_loss", "rewards/margins"]),
    "embedder": ({}, ["eval_loss"]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_two_workers_give_the_stock_weights_and_shaken_the_same_bits(
    kind, trainers, folder, run, warm_libraries
):
    arguments, columns = KINDS[kind]
    make = partial(getattr(trainers, kind), folder, **arguments)
    result = run(make, 2)
    stock = partial(make, **trainers.WHOLE_BATCH) if kind == "embedder" else make
    assert_as_stock(result, stock, columns, prefix="model." if kind == "dpo" else "")
    assert_same_bits(shaken(run, make), result)


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("causal", {"max_steps": -1, "num_train_epochs": 1.5, "eval_strategy": "epoch"}),
        ("causal", {"label_smoothing_factor": 0.2, "dataloader_drop_last": True}),
        ("causal", {"lr_scheduler_type": "cosine", "max_grad_norm": 0.0, "eval_steps": 0.5}),
        pytest.param("dpo", {"with_lora": True, "learning_rate": 0.05}, marks=pytest.mark.slow),
        ("sft", {"packing": True, "max_length": 32, "per_device_train_batch_size": 2}),
    ],
)
def test_arguments_do_what_they_do_in_the_stock_trainer(kind, arguments, trainers, folder, run):
    sizes = {"per_device_eval_batch_size": arguments.get("per_device_train_batch_size", 4)}
    make = partial(getattr(trainers, kind), folder, **arguments | sizes)
    assert_as_stock(run(make), make, ["eval_loss"])


@pytest.mark.parametrize("divisor", ["items", "steps", "nothing"])
def test_a_loss_adds_up_over_micro_batches_as_in_the_stock_trainer(divisor, trainers, folder, run):
    class Own(trainers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            loss = outputs.loss
            if divisor == "items":
                loss = loss * inputs["labels"][:, 1:].ne(-100).sum() / int(num_items_in_batch)
            elif divisor == "steps":
                loss = loss / self.current_gradient_accumulation_steps
            return (loss, outputs) if return_outputs else loss

    make = partial(trainers.causal, folder, Own, eval_strategy="no")
    assert_as_stock(run(make), make)


@pytest.mark.slow
def test_a_compiled_model_gives_the_stock_weights(trainers, folder, run):
    make = partial(trainers.causal, folder)
    with torch.compiler.set_stance(force_backend="aot_eager"):  # the default takes minutes
        result = run(partial(make, torch_compile=True))
    assert_as_stock(result, make)


@pytest.mark.slow
def test_a_plateau_schedule_and_given_optimizers(trainers, folder, run):
    plateau = {"patience": 0, "threshold": 0.9, "factor": 0.5}
    make = partial(
        trainers.causal,
        folder,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs=plateau,
        metric_for_best_model="loss",
    )
    result = run(make)
    assert result.history["lr"].to_pylist() == [0.01] * 4 + [0.005] * 2
    assert_as_stock(result, make)

    def with_own_optimizer():
        trainer = trainers.causal(folder)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.3)
        trainer.lr_scheduler = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 2, 0.5)
        return trainer

    assert_as_stock(run(with_own_optimizer), with_own_optimizer)


def test_the_config_follows_from_the_arguments_and_overrides_them(trainers, folder, tmp_path):
    given = {"max_steps": -1, "num_train_epochs": 2.5, "eval_strategy": "epoch", "seed": 7}
    given |= {"save_strategy": "steps", "save_steps": 0.5, "save_total_limit": 9}
    given |= {"bf16": True, "use_cpu": False, "tf32": True, "run_name": "org/${a}"}
    make = partial(trainers.causal, folder, **given)
    config = adapted(make)[0].config
    train = config.train
    assert (config.run.storage_path, config.run.name) == (str(folder / "out"), "org-${a}")
    assert (config.run.seed, train.precision, train.clip_norm) == (7, "bf16", 1.0)
    assert (train.global_batch_size, train.micro_batch_size, train.shuffle) == (12, 4, False)
    assert (train.steps, train.eval_every_steps) == (8, 3)
    assert (config.checkpoint.every_steps, config.checkpoint.keep) == (4, 9)

    (file := tmp_path / "run.yaml").write_text("train: {global_batch_size: 8, clip_norm: null}")
    train = adapted(make, file)[0].config.train
    assert (train.steps, train.eval_every_steps, train.clip_norm) == (10, 4, None)
    as_object = elastic.Config()
    as_object.train.epochs = 3
    train = adapted(make, as_object)[0].config.train
    assert (train.steps, train.epochs, train.precision) == (None, 3, "bf16")


def test_a_stream_trains_as_in_the_stock_trainer(trainers, folder, run):
    def make():
        trainer = trainers.causal(folder, train_sampling_strategy="random")
        rows = trainer.train_dataset.select(range(24)).to_iterable_dataset(num_shards=4)
        trainer.train_dataset = rows.shuffle(seed=1, buffer_size=8)
        return trainer

    assert_as_stock(run(make), make)


@pytest.mark.slow
def test_a_subclass_sampler_decides_the_order(trainers, folder, run, warm_libraries):
    class Curriculum(trainers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            return sorted(range(30), key=lambda index: len(train_dataset[index]["input_ids"]))

    make = partial(trainers.causal, folder, Curriculum)
    assert_as_stock(run(make), make)

    class Balanced(trainers.Trainer):
        def _get_train_sampler(self, train_dataset=None):
            dice = torch.Generator().manual_seed(1)
            return torch.utils.data.WeightedRandomSampler([1, 2] * 15, 30, generator=dice)

    make = partial(trainers.causal, folder, Balanced, neftune_noise_alpha=5.0)
    assert_same_bits(shaken(run, make), run(make))


def test_metrics_get_what_the_stock_trainer_gives_them(trainers, folder, run):
    def metrics(prediction):
        ids, labels = prediction.predictions, prediction.label_ids
        sums = {"ids": ids.sum(), "labels": labels.sum(), "inputs": prediction.inputs.sum()}
        return {"eval_losses": prediction.losses.sum(), "nested": {"of": [1, 2]}, **sums}

    def make():
        trainer = trainers.causal(folder, include_for_metrics=["inputs", "loss"])
        trainer.eval_dataset = {"a": trainer.eval_dataset, "b": trainer.train_dataset}
        trainer.compute_metrics = metrics
        trainer.preprocess_logits_for_metrics = lambda logits, labels: logits.argmax(-1)
        return trainer

    result = run(make)
    columns = [f"eval_{name}_{key}" for name in "ab" for key in ("loss", "ids", "labels", "inputs")]
    stock = assert_as_stock(result, make, columns)
    (losses,) = [row["eval_b_eval_losses"] for row in stock.state.log_history[-2:-1]]
    assert result.metrics["eval_b_losses"] == pytest.approx(losses, rel=1e-4)
    assert result.metrics["eval_a_nested_of_1"] == 2


def scored(count):
    from tests.adapters.trainers import pairs

    return pairs(count) | {"label": [index % 2 for index in range(count)]}


def matryoshka(losses, model):
    cached = losses.CachedMultipleNegativesRankingLoss(model, scale=5.0, mini_batch_size=4)
    return losses.MatryoshkaLoss(model, cached, [16, 4])


@pytest.mark.slow
def test_sentence_losses_that_cache_cut_or_have_weights(trainers, folder, run):
    make = partial(trainers.embedder, folder, matryoshka, **trainers.WHOLE_BATCH)
    result = run(make)
    assert adapted(make)[0].config.train.micro_batch_size == 4
    assert_as_stock(result, make, ["eval_loss"])

    softmax = partial(trainers.embedder, folder, lambda ls, m: ls.SoftmaxLoss(m, 16, 2), scored)
    assert "also clips the loss's own weights" in adapted(softmax)[1]
    make = partial(softmax, per_device_eval_batch_size=4, max_grad_norm=0.0)
    result = run(make)
    stock = assert_as_stock(
        result, make, prefix="model.", norm=False
    )  # ours has the loss's weights
    weight = result.state_dict()["loss_classifier.weight"]
    torch.testing.assert_close(weight, stock.loss.classifier.weight.detach(), **CLOSE)


@pytest.mark.slow
def test_several_datasets_with_their_losses_and_an_evaluator(trainers, folder, run):
    from datasets import Dataset
    from sentence_transformers.sentence_transformer.evaluation import EmbeddingSimilarityEvaluator

    def losses(ls, model):
        return {"pairs": ls.MultipleNegativesRankingLoss(model), "scored": ls.CoSENTLoss(model)}

    def make(**arguments):
        sets = {"pairs": trainers.pairs(24), "scored": scored(24)}
        options = {
            "train_dataset": {name: Dataset.from_dict(each) for name, each in sets.items()},
            "eval_dataset": None,
            "evaluator": EmbeddingSimilarityEvaluator(*scored(10).values(), name="sts"),
        }
        arguments["multi_dataset_batch_sampler"] = "round_robin"
        return trainers.embedder(folder, losses, options=options, **arguments)

    assert_as_stock(run(make), partial(make, **trainers.WHOLE_BATCH), ["eval_sts_pearson_cosine"])


def recorder(trainers, heard):
    class Recorder(trainers.transformers.TrainerCallback):
        def on_log(self, args, state, control, logs=None, optimizer=None, **_):
            name = next(name for name in ("loss", "eval_loss", "train_loss") if name in logs)
            heard.append((name, state.global_step, round(logs[name], 3)))

    for hook in ("train_begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "train_end"):

        def note(self, args, state, control, hook=hook, **_):
            heard.append((hook, state.global_step))

        setattr(Recorder, f"on_{hook}", note)
    return Recorder()


def test_callbacks_hear_what_the_stock_trainer_tells_them_once_across_a_rollback(
    trainers, folder, run, warm_libraries, tmp_path
):
    class Lines:  # a file, so that a callback on a worker would show
        def __init__(self, name):
            self.path = tmp_path / name

        def append(self, item):
            with self.path.open("a") as file:
                print(item, file=file)

    def make(name):
        callbacks = [recorder(trainers, Lines(name))]
        return trainers.causal(folder, callbacks=callbacks, logging_steps=3)

    result = run(partial(make, "ours"), 1, {4: kill(0)})
    assert events(result, "rollback")
    assert_as_stock(run(partial(trainers.causal, folder)), partial(trainers.causal, folder))
    make("stock").train()
    assert (tmp_path / "ours").read_text() == (tmp_path / "stock").read_text()


def test_early_stopping_stops_where_the_stock_trainer_does_across_a_resume(
    trainers, folder, run, tmp_path
):
    def make():
        stopper = trainers.transformers.EarlyStoppingCallback(3, early_stopping_threshold=10)
        best = {"metric_for_best_model": "loss", "load_best_model_at_end": True}
        saves = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
        return trainers.causal(folder, callbacks=[stopper], max_steps=20, **best, **saves)

    stock = make()
    stock.train()
    again = partial(run, make, name="early", warns="load_best_model_at_end")
    assert again(script={4: lambda trainer: trainer.stop()}).metrics["step"] == 4
    result = again()
    assert result.metrics["step"] == stock.state.global_step == 8

    def worst():  # so that the best step is not the last
        trainer = make()
        trainer.args.greater_is_better = True
        return trainer

    stock = worst()
    stock.train()
    run(worst, warns="best=True").export(out := tmp_path / "out", best=True)
    best = trainers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    assert stock.state.best_global_step < stock.state.global_step
    torch.testing.assert_close(best, stock.model.state_dict(), **CLOSE)


@pytest.mark.parametrize("cause", ["verdict", "death"])
def test_callbacks_forget_the_steps_that_a_verdict_undoes(trainers, folder, tmp_path, cause):
    stopper = trainers.transformers.EarlyStoppingCallback(5)
    options = {"callbacks": [stopper], "metric_for_best_model": "loss", "logging_steps": 1}
    config = {"run": {"storage_path": str(tmp_path)}, "faults": {"verify_every_steps": 5}}
    trainer, _ = adapted(partial(trainers.causal, folder, **options), config)
    (callbacks,) = [each for each in trainer.callbacks if hasattr(each, "_source")]
    callbacks.trainer = Mock(config=trainer.config)

    def train(first, *losses):
        for step, loss in enumerate(losses, first):
            row = {"step": step, "loss": loss, "grad_norm": 1.0, "lr": 0.1, "verified": 2}
            callbacks.on_step(row | {"eval_loss": loss})

    train(1, 5.0, 1.0, 9.0, 9.0)
    callbacks.on_event(elastic.Event(cause, 4, 0.0, "", worker=0))
    callbacks.on_event(elastic.Event("rollback", 1, 0.0, ""))
    train(2, 4.0, 4.5)
    state = callbacks._source.state
    logged = [each["loss"] for each in state.log_history if "loss" in each]
    expected = ([5, 1, 9, 9], 1, 2) if cause == "death" else ([5, 4, 4.5], 4, 1)
    assert (logged, state.best_metric, stopper.early_stopping_patience_counter) == expected
    assert not any("verified" in each for each in state.log_history)


def freeze(model, **_):
    next(model.parameters()).requires_grad = False


def shrink(model, **_):
    next(model.parameters()).data.mul_(0.5)


def anneal(model, **_):
    model.lm_head.temperature = 2.0


def slow_down(optimizer, **_):
    optimizer.param_groups[0]["lr"] /= 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (freeze, "uses the model's weights"),
        (shrink, "uses the model's weights"),
        (anneal, "changes model.lm_head.temperature"),
        (slow_down, "changes optimizer.lr"),
    ],
)
def test_a_callback_that_needs_the_trained_model_is_an_error(change, words, trainers, folder, run):
    class Meddler(trainers.transformers.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model=None, **extras):
            assert model.num_parameters() and model.config.hidden_size  # these are harmless
            change(model=model, **extras)

    with pytest.raises(TaskError, match=rf"Meddler.on_epoch_begin\(\) {words}"):
        run(partial(trainers.causal, folder, callbacks=[Meddler()]))


WEIGHTS = {"aux": 1.0}


@pytest.mark.parametrize(
    "name",
    [
        *("steer.weight", "trainer.weights['aux']", "state.weight", "WEIGHTS['aux']", "cut[0]"),
        *("trainer.criterion.label_smoothing", "trainer.criterion.weight"),
    ],
)
def test_a_callback_that_steers_what_training_reads_is_named_once(name, trainers, folder, run):
    def make():
        cut, notes = [5], []

        class Steer(trainers.transformers.TrainerCallback):
            weight = 1.0

            def on_step_end(self, args, state, control, **_):
                notes.append(state.global_step)  # out of training's reach
                trainer.log({"loss": 0.0})

            def on_step_begin(self, args, state, control, **_):
                holder, key = {
                    "steer.weight": (vars(self), "weight"),
                    "trainer.weights['aux']": (trainer.weights, "aux"),
                    "state.weight": (vars(state), "weight"),
                    "WEIGHTS['aux']": (WEIGHTS, "aux"),
                    "cut[0]": (cut, 0),
                    "trainer.criterion.label_smoothing": (vars(criterion), "label_smoothing"),
                    "trainer.criterion.weight": (criterion.weight, 0),
                }[name]
                holder[key] = state.global_step + 2

        class Own(trainers.Trainer):
            def compute_loss(self, *arguments, **options):
                assert steer.weight and WEIGHTS["aux"]
                return super().compute_loss(*arguments, **options)

        steer = Steer()
        trainer = trainers.causal(folder, Own, [steer], max_steps=2, eval_strategy="no")
        trainer.weights = {"aux": 1.0, "lazy": torch.nn.UninitializedParameter()}
        criterion = trainer.criterion = torch.nn.CrossEntropyLoss(torch.ones(2))
        collate = trainer.data_collator
        trainer.data_collator = lambda rows: collate(rows[: max(cut[0], 9)])
        return trainer

    with pytest.warns(UserWarning, match="from_transformers") as caught:
        run(make)
    (message,) = [str(each.message) for each in caught if "Steer" in str(each.message)]
    assert f"Steer.on_step_begin() changes {name}, which no worker sees" in message


def test_in_half_precision_the_loss_gets_float32_outside_autocast(trainers, folder, run):
    class Checking(trainers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            logits = outputs.logits
            assert (logits[0] @ logits[0].T).dtype == torch.float32
            assert torch.equal(logits, logits.bfloat16().float())  # the model did compute in bf16
            assert (twin := copy.deepcopy(model)).forward.__self__ is twin
            return (loss, outputs) if return_outputs else loss

    make = partial(trainers.causal, folder, Checking, bf16=True, max_steps=2)
    stock = make()
    stock.train()
    losses = [row["loss"] for row in stock.state.log_history if "loss" in row]
    assert run(make).history["loss"].to_pylist() == pytest.approx(losses, rel=1e-4)


def test_an_evaluation_passes_over_a_micro_batch_without_targets(trainers, folder, run):
    def make(rows):
        trainer = trainers.classifier(folder, trainers.Trainer, max_steps=2)
        trainer.eval_dataset = trainer.eval_dataset.map(
            lambda row, index: {"label": row["label"] if index < 8 else -100}, with_indices=True
        ).select(range(rows))
        return trainer

    whole, labelled = (run(partial(make, rows)).metrics for rows in (10, 8))
    assert whole["eval_loss"] == labelled["eval_loss"]
    assert whole["eval_accuracy"] == pytest.approx(labelled["eval_accuracy"] * 0.8)

    def with_finite_loss():
        trainer = make(10)
        trainer.compute_loss_func = lambda out, labels, **_: (out.logits[:, 0] - labels).mean()
        return trainer

    assert_as_stock(run(with_finite_loss), with_finite_loss, ["eval_loss"])


def test_what_has_no_effect_is_named(trainers, folder, monkeypatch):
    class Saver(trainers.transformers.TrainerCallback):
        def on_save(self, *arguments, **extras):
            pass

    class Own(trainers.Trainer):
        def evaluate(self, *arguments, **options):
            return {}

        def log(self, logs, start_time=None):
            super().log(logs)

    given = {"push_to_hub": True, "hub_token": "hf_secret", "data_seed": 1, "ddp_timeout": 5}
    given |= {"eval_on_start": True, "per_device_eval_batch_size": 2, "auto_find_batch_size": True}
    trainer, notes = adapted(partial(trainers.causal, folder, Own, [Saver()], **given))
    for name in [*given, "Own.evaluate()", "Saver.on_save()", "Own.log() runs in the driver"]:
        assert name in notes
    assert "hf_secret" not in notes + repr(vars(trainer.task).keys()) + repr(trainer.config)
    default = partial(trainers.embedder, folder, per_device_eval_batch_size=8)
    assert "per_device_eval_batch_size" in adapted(default)[1]
    monkeypatch.setenv("HF_MLFLOW_LOG_ARTIFACTS", "1")
    tracked = partial(trainers.causal, folder, report_to="tensorboard")
    assert "HF_MLFLOW_LOG_ARTIFACTS is set" in adapted(tracked)[1]


def test_each_argument_that_counts_as_honoured_exists(trainers):
    from elastic.adapters.transformers import coverage

    assert set(coverage._HONOURED.split()) <= trainers.TrainingArguments.__dataclass_fields__.keys()
    assert set(coverage._CALLED.split()) <= set(dir(trainers.Trainer))


def test_what_cannot_work_is_refused(trainers, folder):
    class Adversarial(trainers.Trainer):
        def training_step(self, *arguments):
            return super().training_step(*arguments)

    built = trainers.causal(folder)
    for make, kind, words in [
        (built, TaskError, "Give a function"),
        (lambda: built, TaskError, "built outside the function"),
        (lambda: None, TaskError, "returned NoneType"),
        (partial(trainers.causal, folder, Adversarial), TaskError, "overrides training_step"),
        (partial(trainers.causal, folder, fsdp=True), ConfigError, "fsdp is set"),
        (partial(trainers.causal, folder, optim="lomo"), ConfigError, "during the backward pass"),
    ]:
        with pytest.raises(kind, match=words):
            from_transformers(make)


def test_a_subclass_that_counts_on_itself_is_named(trainers, folder):
    class Counting(trainers.Trainer):
        calls = 0

        def compute_loss(self, *arguments, **options):
            self.calls += self.model.training
            loss = super().compute_loss(*arguments, **options)
            return loss / self.calls if self.model.training else loss

    trainer = adapted(partial(trainers.causal, folder, Counting))[0]
    with pytest.raises(TaskError, match="calls"):
        elastic.testing.check(trainer.task, trainer.config)


def test_a_resume_names_a_changed_argument(trainers, folder, tmp_path):
    config = {"run": {"storage_path": str(tmp_path), "name": "a", "local": True}}

    def make(steps, alpha, loss, secret):
        trainer = trainers.dpo(folder, True, max_steps=steps, beta=alpha / 80, loss_type=[loss])
        trainer.model.peft_config["default"].lora_alpha = alpha
        trainer.args.model_init_kwargs = {"token": secret}
        return trainer

    adapted(partial(make, 1, 8, "sigmoid", "hf_first"), config)[0].fit()
    result = adapted(partial(make, 2, 16, "hinge", "hf_second"), config)[0].fit()
    (warning,) = events(result, "warning")
    assert re.findall(r"(\S+) from", warning.message) == [
        "args.model_init_kwargs",
        "args.loss_type",
        "args.beta",
        "peft.default.lora_alpha",
    ]
    assert "args.beta from 0.1 to 0.2" in warning.message
    files = [each for each in Path(result.path).rglob("*") if each.is_file()]
    assert not any(b"hf_second" in each.read_bytes() for each in files)


def test_an_adapter_is_saved_without_its_base_and_exported(trainers, folder, run, tmp_path):
    from peft import AutoPeftModelForCausalLM

    make = partial(trainers.sft, folder)
    result = run(make)
    assert all("lora_" in key for key in elastic.load_weights(result.path))
    stock = make()
    stock.train()
    tokens = torch.arange(9)[None]
    wanted = stock.model.eval()(tokens).logits
    for merge, kind in [(False, AutoPeftModelForCausalLM), (True, trainers.AutoModelForCausalLM)]:
        result.export(out := tmp_path / f"merge-{merge}", merge)
        assert (out / "tokenizer.json").exists()
        assert (out / "adapter_config.json").exists() != merge
        torch.testing.assert_close(kind.from_pretrained(out)(tokens).logits, wanted, **CLOSE)


SCRIPT = """
from pathlib import Path
from tests.adapters import trainers

def make():
    return trainers.sft(Path({folder!r}), max_steps=2)
"""


def test_the_command_exports_a_run_whose_function_is_trusted(
    trainers, folder, run, tmp_path, monkeypatch, capsys
):
    (tmp_path / "my_tuning.py").write_text(SCRIPT.format(folder=str(folder)))
    monkeypatch.syspath_prepend(tmp_path)
    make = importlib.import_module("my_tuning").make
    named, unnamed = run(make), run(lambda: make())
    named.export(tmp_path / "wanted", merge=True)
    wanted = (tmp_path / "wanted/model.safetensors").read_bytes()
    with pytest.raises(elastic.CheckpointError, match="KeepBest"):
        named.export(tmp_path / "best", best=True)
    for result, way, words in [
        (named, "--trust-code", "the function my_tuning:make"),
        (unnamed, "task.make_trainer=my_tuning:make", "task.make_trainer"),
    ]:
        command = ["export", result.path, f"{result.path}-out", "--merge"]
        assert main(command) != 0
        assert words in capsys.readouterr().err
        assert main([*command, way]) == 0
        assert Path(f"{result.path}-out/model.safetensors").read_bytes() == wanted
    assert main(["train", f"{named.path}/config.yaml"]) == 0
    assert "trains without them" in capsys.readouterr().err


@pytest.mark.slow
def test_the_command_profiles_a_runs_config(trainers, folder, run, tmp_path, monkeypatch, capsys):
    (tmp_path / "my_profiled.py").write_text(SCRIPT.format(folder=str(folder)))
    monkeypatch.syspath_prepend(tmp_path)
    result = run(importlib.import_module("my_profiled").make)
    options = ["--warmup", "1", "--steps", "1", "-o", str(tmp_path / "trace.json")]
    capsys.readouterr()
    assert main(["profile", f"{result.path}/config.yaml", *options]) == 0
    assert capsys.readouterr().out.startswith("Step 2 on 1 worker")


@pytest.mark.slow
def test_generated_predictions_and_metrics_by_batch(trainers, folder, run):
    def ids(prediction):
        return {
            "ids": prediction.predictions.clip(0).sum(),
            "width": prediction.predictions.shape[1],
        }

    # Whole batches, since the stock Seq2SeqTrainer counts a short one's loss as a whole one's.
    sizes = dict.fromkeys(["per_device_train_batch_size", "per_device_eval_batch_size"], 5)
    make = partial(trainers.translator, folder, ids, generation_max_length=7, **sizes)
    assert_as_stock(run(make), make, ["eval_loss", "eval_ids", "eval_width"])

    def make():
        seen = []

        def count(prediction, compute_result):
            seen.append(float(prediction.predictions[:, 1].sum()))
            return {"total": sum(seen.pop() for _ in list(seen))} if compute_result else {}

        options = {"compute_metrics": count}
        return trainers.classifier(folder, options=options, batch_eval_metrics=True)

    assert_as_stock(run(make), make, ["eval_total"])


def test_the_trainers_own_tensorboard_gets_the_logs(trainers, folder, run, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = tmp_path / "out"
    result = run(partial(trainers.causal, folder, report_to="tensorboard", output_dir=str(out)))
    (file,) = out.rglob("events.*")
    scalars = EventAccumulator(str(file)).Reload().Scalars("train/loss")
    assert [each.step for each in scalars] == result.history["step"].to_pylist()
    assert [each.value for each in scalars] == pytest.approx(result.history["loss"].to_pylist())


@pytest.mark.slow
def test_the_example_runs_as_a_script_on_ray(folder, tmp_path):
    script = Path(__file__).parents[2] / "examples/trl_sft.py"
    command = [sys.executable, script, folder / "llama"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("'mean_token_accuracy'") == 2  # logged after steps 10 and 20
    assert (tmp_path / "sums-adapter/adapter_model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_sharded_model_gives_the_stock_weights(kind, trainers, folder, run, warm_libraries):
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    make = partial(getattr(trainers, kind), folder, per_device_eval_batch_size=3, **sizes)
    make = partial(make, **KINDS[kind][0])
    stock = partial(make, **trainers.WHOLE_BATCH) if kind == "embedder" else make
    if kind == "embedder":
        make = partial(make, per_device_eval_batch_size=12)
    result = run(make, 2, mesh={"shard": 2})
    assert_as_stock(result, stock, prefix="model." if kind == "dpo" else "")


@pytest.mark.slow
@pytest.mark.parametrize("mesh", [{}, {"shard": 2}])
@pytest.mark.parametrize("kind", KINDS)
def test_bf16_follows_the_stock_losses(kind, mesh, trainers, folder, run, warm_libraries):
    sizes = {"per_device_train_batch_size": 3, "gradient_accumulation_steps": 4}
    sizes["per_device_eval_batch_size"] = 12 if kind == "embedder" else 3
    make = partial(getattr(trainers, kind), folder, bf16=True, max_steps=3, **sizes)
    stock = make(**trainers.WHOLE_BATCH) if kind == "embedder" else make()
    stock.train()
    losses = [row["loss"] for row in stock.state.log_history if "loss" in row]
    assert run(make, 2, mesh=mesh).history["loss"].to_pylist() == pytest.approx(losses, rel=0.01)

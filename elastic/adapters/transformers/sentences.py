"""The Task for a sentence-transformers loss whose negatives are the whole global batch."""

from typing import Any

import torch

from elastic import JointTask, Loss
from elastic.adapters.patching import replaced
from elastic.adapters.transformers.task import TrainerTask


class JointSentenceTask(JointTask, TrainerTask):  # type: ignore[misc]
    """The Trainer's own loss runs on the joined embeddings, with a model that passes them on."""

    def embed(self, model: Any, batch: Any) -> dict[str, torch.Tensor]:
        if not batch:  # only an evaluator scores
            return {"nothing": torch.zeros(1)}
        trainer = self._trainer
        self._follow_progress()
        inputs = trainer._prepare_inputs(batch)
        name = inputs.pop("dataset_name", None)
        columns, labels = trainer.collect_features(inputs)
        embeddings = {
            f"{number}_sentence_embedding": trainer.model(features)["sentence_embedding"]
            for number, features in enumerate(columns)
        }
        if labels is not None:
            embeddings["label"] = labels
        if name is not None and isinstance(trainer.loss, dict):
            embeddings["dataset"] = torch.tensor([list(trainer.loss).index(name)])
        return embeddings

    def joint_loss(self, model: Any, embeddings: Any) -> Loss:
        if "nothing" in embeddings:
            return Loss(None)
        trainer = self._trainer
        # As under accelerate, autocast covers the model and not the loss.
        inputs = {
            name: value.to(torch.promote_types(value.dtype, torch.float32))
            for name, value in embeddings.items()
            if name.endswith("_sentence_embedding")
        }
        if "label" in embeddings:
            inputs["label"] = embeddings["label"].detach()
        if "dataset" in embeddings:
            inputs["dataset_name"] = list(trainer.loss)[int(embeddings["dataset"][0])]
        passing = replaced(trainer.model, "forward", lambda features: dict(features))
        with passing, torch.autocast(self._device.type, enabled=False):
            value = trainer.compute_loss(trainer.model, inputs)
        return Loss(value, metrics=self._logged.take())

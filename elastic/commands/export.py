"""`elastic export`: a run's weights, in the form that other programs load."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from elastic.errors import CheckpointError, ConfigError, ElasticError
from elastic.util.hash_seed import own_hash_seed
from elastic.util.printable import printable

if TYPE_CHECKING:
    from elastic.rundir.storage import Folder

_RECIPES_OWN = "elastic.recipes.causal_lm.CausalLM.export_model"
_OTHER_HASH_SEED = (
    "The export cannot have the run's hash seed. If the Task takes labels or a vocabulary from a "
    "set, they are in a wrong order."
)


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a run's weights for use elsewhere",
        description="If the run's model can save itself, write a folder that from_pretrained or "
        "PEFT loads. For any other, write one model.safetensors.",
    )
    parser.add_argument("source", metavar="RUN", help="a run's folder, RUN/best, or a checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty local folder")
    parser.add_argument(
        "overrides", nargs="*", metavar="task.key=value", help="for building the run's Task again"
    )
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="the Hugging Face model that the run started from, if it has moved",
    )
    parser.add_argument("--merge", action="store_true", help="fold the adapter into the weights")
    parser.add_argument(
        "--trust-code",
        action="store_true",
        help="run whatever code the run's folder names, also a model's own (trust_remote_code)",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.restart import recorded_hash_seed, restart_with_hash_seed

    restart_with_hash_seed(recorded_hash_seed(args.source))

    from elastic import export
    from elastic.rundir import checkpoints
    from elastic.state.loading import read_found

    out = export.destination(args.out)
    try:
        checkpoint, files = checkpoints.find_weights(args.source)
        manifest = export.manifest_of(checkpoint)
    except OSError as error:
        raise CheckpointError(f"Cannot export to {out}: {error}") from None
    weights = read_found(checkpoint, files, {})
    # Checkpoints from before `export_model` name no exporter.
    exporter = manifest.get("exporter")
    if args.base or _is_causal_lm(manifest, weights):
        _export_causal_lm(args, checkpoint, weights, out)
    elif args.merge and exporter == "":
        raise export.no_adapter()
    elif not (exporter or args.merge or args.overrides) or not _export_task(
        args, checkpoint, weights, out
    ):
        export.write_tensors(weights, out)
        out /= export.TENSORS
    print(out)
    return 0


def _is_causal_lm(manifest: dict[str, Any], weights: dict[str, Any]) -> bool:
    """Also a subclass, unless that has an export or an adapter of its own."""
    attributes = manifest.get("task", {})
    is_wrapped = any(key.startswith("base_model.model.") for key in weights)
    return (
        {"text_field", "activation_checkpointing"} <= attributes.keys()
        and manifest.get("exporter") in (None, _RECIPES_OWN)
        and bool(attributes.get("lora_settings") or not is_wrapped)
    )


def _export_task(args: Namespace, checkpoint: Folder, weights: dict[str, Any], out: Path) -> bool:
    """False if the Task cannot be built again, and the bare weights have to do."""
    from elastic import export
    from elastic.commands.recorded_task import RecordedTask

    try:
        recorded = RecordedTask(checkpoint, args.overrides)
        task = recorded.build(args.trust_code)
        model = export.initial_model(task, recorded.seed, recorded.init_from())
        export.load_trained(model, weights, checkpoint)
    except Exception as error:  # the Task's own code may raise anything
        is_ours = isinstance(error, ElasticError)
        reason = str(error) if is_ours else f"It raised {type(error).__name__}: {error}"
        problem = "Cannot build the run's model again. " + "\n".join(
            map(printable, reason.splitlines())
        )
        if args.merge or args.overrides or args.trust_code:
            raise ConfigError(problem) from None
        print(f"elastic: {problem}\nSo only the bare weights are written.", file=sys.stderr)
        return False
    hash_seed = export.manifest_of(checkpoint).get("hash_seed")
    if hash_seed is None or hash_seed != own_hash_seed():
        print(f"elastic: {_OTHER_HASH_SEED}", file=sys.stderr)
    export.write_model(task, model, out, args.merge)
    return True


def _export_causal_lm(
    args: Namespace, checkpoint: Folder, weights: dict[str, Any], out: Path
) -> None:
    """It needs the model that the run started from, but neither its text nor its Task's class."""
    from elastic import export
    from elastic.commands.recorded_task import REMOTE_CODE, RecordedTask, untrusted
    from elastic.recipes import CausalLM
    from elastic.recipes.pretrained import Pretrained
    from elastic.rundir.checkpoints import left_out

    manifest = export.manifest_of(checkpoint)
    attributes = manifest.get("task", {})
    if not (base := args.base or attributes.get("base")):
        raise ConfigError(
            f"{checkpoint} does not name the model that it started from. Give --base."
        )
    if (remote_code := bool(attributes.get("trust_remote_code"))) and not args.trust_code:
        raise untrusted(REMOTE_CODE)
    revision = None if args.base else attributes.get("revision")
    for override in args.overrides:
        if not override.startswith(("task.lora.", "task.lora=", "run.init_from=")):
            name = printable(override.partition("=")[0])
            raise ConfigError(f"{name} has no part in a CausalLM's export. --base names its model.")
    if not (summary := attributes.get("lora_settings")):
        if args.merge:
            raise export.no_adapter()
        with export.drafting(out) as draft:
            excluded = left_out(checkpoint) if manifest else ()
            Pretrained(base, revision, remote_code).save_with(weights, draft, excluded)
        return
    recorded = RecordedTask(checkpoint, args.overrides)
    lora = json.loads(summary) if summary.startswith("{") else recorded.section.get("lora")
    task = CausalLM(base, "unread", lora=lora, revision=revision, trust_remote_code=remote_code)
    if task.lora_settings != summary:
        raise ConfigError(
            f"No config.yaml has the lora settings that {checkpoint} was trained with. Add "
            "task.lora={...} to the command."
        )
    model = export.initial_model(task, recorded.seed, recorded.init_from(), with_data=False)
    export.load_trained(model, weights, checkpoint)
    export.write_model(task, model, out, args.merge)

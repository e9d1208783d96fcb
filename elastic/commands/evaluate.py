"""`elastic evaluate`: score a checkpoint with the Task that a config names."""

import json
import math
import sys
from argparse import Namespace
from typing import TYPE_CHECKING, Any

from elastic.commands.progress import printing_to_stderr, showing_progress
from elastic.commands.train import add_config_arguments, can_read_again, configured

if TYPE_CHECKING:
    from elastic.result import Evaluation
    from elastic.status import RunStatus


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "evaluate",
        help="score a checkpoint on a Task's eval_dataset",
        description="Score a checkpoint on the eval_dataset() of the Task that a config names, and "
        "print the metrics. The run's folder stays as it is, and the run may be live.",
    )
    add_config_arguments(parser)
    parser.add_argument(
        "--checkpoint",
        metavar="PATH",
        help="a checkpoint, a run's folder, a safetensors file, or `best`; by default the newest "
        "of run.name",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write all Loss.outputs to a .csv or .pt file"
    )
    parser.add_argument(
        "--raw",
        action="store_true",
        help="write CSV cells as they are, even formulas such as =1+1 and control characters",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.output import writing
    from elastic.commands.outputs_file import check_not_read, check_path, write_outputs
    from elastic.commands.restart import recorded_hash_seed, restart_with_hash_seed
    from elastic.commands.target import build_task
    from elastic.driver.evaluating import weights_source
    from elastic.trainer import ElasticTrainer

    config = configured(args)
    if args.output is not None:
        check_path(args.output)
    source = weights_source(args.checkpoint, config, last_run=None)
    if config.run.local and can_read_again(args.config):
        restart_with_hash_seed(recorded_hash_seed(source))
    with printing_to_stderr():
        task = build_task(config.task)
        if args.output:
            check_not_read(args.output, [config.task, getattr(task, "__dict__", {})])
        trainer = ElasticTrainer(task, config)
        with showing_progress(trainer, _progress):
            evaluation = trainer.evaluate(args.checkpoint)
    with writing(None):
        print(_as_json(evaluation) if args.json else _as_text(evaluation))
    if args.output:
        write_outputs(evaluation.outputs, evaluation.samples, args.output, args.raw)
    return 0


def _subject(evaluation: "Evaluation") -> dict[str, Any]:
    return {name: getattr(evaluation, name) for name in ("checkpoint", "step", "samples")}


def _as_json(evaluation: "Evaluation") -> str:
    metrics = {
        name: None if isinstance(value, float) and not math.isfinite(value) else value
        for name, value in evaluation.metrics.items()
    }
    return json.dumps(_subject(evaluation) | {"metrics": metrics})


def _as_text(evaluation: "Evaluation") -> str:
    from elastic.util.printable import printable

    shown = _subject(evaluation) | evaluation.metrics
    width = max(len(printable(name)) for name in shown)
    lines = []
    for name, value in shown.items():
        text = f"{value:.6g}" if isinstance(value, float) else str(value)
        for number, line in enumerate(text.split("\n")):
            lines.append(f"{'' if number else printable(name):{width}}  {printable(line)}")
    encoding = sys.stdout.encoding or "utf-8"
    return "\n".join(lines).encode(encoding, "backslashreplace").decode(encoding)


def _progress(status: "RunStatus") -> str:
    from elastic.report.text import count

    workers = count(sum(w.state in ("training", "leaving") for w in status.workers), "worker")
    if not status.total_steps:
        return f"Scoring on {workers}"
    return f"Scored {status.step:,} of {status.total_steps:,} micro-batches, on {workers}"

"""`elastic export`: a run's weights, in the form that other programs load."""

import json
import os
import sys
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

from elastic.errors import CheckpointError, ConfigError


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "export",
        help="write a run's weights for use elsewhere",
        description="For a CausalLM run, write a folder that from_pretrained loads. "
        "For any other, write one model.safetensors.",
    )
    parser.add_argument("source", metavar="RUN", help="a run's folder, RUN/best, or a checkpoint")
    parser.add_argument("out", metavar="OUT", help="a new or empty local folder")
    parser.add_argument(
        "--base",
        metavar="MODEL",
        help="the Hugging Face model that the run started from, if it has moved",
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.rundir.storage import is_uri
    from elastic.util.credentials import without_credentials
    from elastic.util.file_modes import give_default_mode

    out = Path(args.out).expanduser().resolve()
    try:
        if is_uri(args.out) or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
            shown = without_credentials(args.out)
            raise ConfigError(f"Cannot export to {shown}. Give a new or empty local folder.")
        weights, excluded, base = _read(args.source, args.base)
        out.mkdir(parents=True, exist_ok=True)
        # A failure half-way leaves OUT empty, so the command can be run again.
        with tempfile.TemporaryDirectory(dir=out, prefix=".draft-") as draft:
            if base:
                from elastic.recipes.causal_lm import save_pretrained

                save_pretrained(base, weights, draft, excluded)
            else:
                _save_tensors(weights, os.path.join(draft, "model.safetensors"))
            for file in list(Path(draft).iterdir()):
                if file.is_file():
                    give_default_mode(file)
                file.rename(out / file.name)
    except OSError as error:
        raise CheckpointError(f"Cannot export to {out}: {error}") from None
    print(out if base else out / "model.safetensors")
    return 0


def _read(source: str, base: str | None) -> tuple[dict[str, Any], set[str], str | None]:
    """The weights, the keys left out of them, and the model that a CausalLM run started from."""
    from elastic.rundir import checkpoints
    from elastic.state.loading import read_found

    checkpoint, files = checkpoints.find_weights(source)
    if not base and checkpoint.exists(checkpoints.MANIFEST):
        task = json.loads(checkpoint.read(checkpoints.MANIFEST))["task"]
        if {"text_field", "activation_checkpointing"} <= task.keys():
            base = task.get("base")
            if not base:
                raise ConfigError(
                    f"{checkpoint} does not name the model that it started from. Give --base."
                )
    excluded = checkpoints.left_out(checkpoint) if checkpoint.exists(checkpoints.MANIFEST) else {}
    return read_found(checkpoint, files, {}), set(excluded), base


def _save_tensors(weights: dict[str, Any], path: str) -> None:
    import torch
    from safetensors import SafetensorError

    from elastic.state.tensor_files import write_file

    tensors = {}
    seen = set()
    for key, value in weights.items():
        if isinstance(value, torch.Tensor):
            # safetensors cannot tie weights, and load_state_dict wants every key.
            tensors[key] = value.clone() if id(value) in seen else value
            seen.add(id(value))
        else:
            print(f"elastic: left out {key}, which is not a tensor", file=sys.stderr)
    try:
        write_file(tensors, path, {})
    except SafetensorError as error:
        raise OSError(error) from None

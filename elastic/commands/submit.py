"""`elastic submit`: `elastic train` as a Ray job."""

import argparse
import shlex
import sys
from typing import Any


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "submit",
        help="train on a Ray cluster, as a job",
        description="Send the working folder and this package to a Ray cluster, run `elastic "
        "train` there, follow its log and exit with its code. Ctrl-C leaves the job running.",
    )
    parser.add_argument(
        "config",
        metavar="CONFIG",
        help="a YAML file in the working folder, or a name that `elastic init` lists",
    )
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="settings to change")
    parser.add_argument(
        "--address",
        metavar="URL",
        help="Ray's dashboard (default: RAY_API_SERVER_ADDRESS, RAY_ADDRESS if it is a URL, "
        "or http://127.0.0.1:8265)",
    )
    parser.add_argument("--working-dir", metavar="DIR", help="the folder to send (default: .)")
    parser.add_argument(
        "--runtime-env", metavar="FILE", help="more of Ray's runtime_env, as YAML: pip, env_vars"
    )
    parser.add_argument("--no-wait", action="store_true", help="return once the job is submitted")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    from elastic.jobs.plan import plan_job

    job = plan_job(args.config, args.overrides, args.working_dir or ".", args.runtime_env)

    from elastic.ray_backend.job_client import Jobs, exit_code, jobs_address

    address = jobs_address(args.address)
    jobs = Jobs(address)
    job_id = jobs.submit(job)

    again = ["elastic", "submit", args.config, *job.overrides, "--address", address]
    for option, value in [("--working-dir", args.working_dir), ("--runtime-env", args.runtime_env)]:
        again += [option, value] if value else []
    resume = f"  resume: {shlex.join(again)}"
    stop = f"  stop:   {shlex.join(['ray', 'job', 'stop', '--address', address, job_id])}"
    if job.is_detached:  # stopping the job would end just the driver
        stop = f"  stop:   {shlex.join(['elastic', 'stop', job.folder])}  # on the driver's node"
    follow = f"  follow: {shlex.join(['ray', 'job', 'logs', '-f', '--address', address, job_id])}"
    print(f"Submitted job {job_id}", f"  run:    {job.folder}", follow, stop, resume, sep="\n")
    sys.stdout.flush()
    if args.no_wait:
        return 0

    try:
        details = jobs.follow(job_id, lambda text: print(text, end="", flush=True))
    except KeyboardInterrupt:
        print(f"\nJob {job_id} goes on.", follow, stop, sep="\n", file=sys.stderr)
        raise
    code = exit_code(details)
    if code:
        # With an exit code, Ray's message only repeats the end of the log.
        never_ran = details.status == "FAILED" and details.driver_exit_code is None
        why = f": {details.message}" if never_ran else "."
        print(f"Job {job_id} {details.status.lower()}{why}", resume, sep="\n", file=sys.stderr)
    return code

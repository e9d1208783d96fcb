#!/bin/bash
# For Slurm: one run, which saves before each time limit and goes back into the queue.
# With this project's environment active, on a filesystem that the nodes share:
#   sbatch --job-name=gpt conf/cluster/slurm.sbatch conf/gpu.yaml task.path=/shared/text
#SBATCH --job-name=elastic
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=16
#SBATCH --time=04:00:00
# Ray's ports are fixed, so no other Ray may share a node.
#SBATCH --exclusive
# Losing a node other than the first does not end the job.
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
# B: signals this shell alone. Ray must stay up while the run saves.
#SBATCH --signal=B:TERM@120
set -euo pipefail

config=${1:?give the config of the run, then any overrides}
shift
driver=
warned=
passed_on=
steps=()

pass_on_warning() {
    # Only once: at a second signal the driver would exit without saving.
    if [[ $warned && $driver && ! $passed_on ]]; then
        passed_on=yes
        kill -TERM "$driver" 2>/dev/null || true
    fi
}

start_ray_on() {
    srun --nodes=1 --ntasks=1 --nodelist="$1" --cpus-per-task="$SLURM_CPUS_PER_TASK" --export=ALL \
        ray start --block --num-cpus="$SLURM_CPUS_PER_TASK" "${@:2}" &
    steps+=($!)
}

start_cluster() {
    # The token goes by the environment, since every user can read a command line.
    RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
    export RAY_AUTH_TOKEN RAY_AUTH_MODE=token
    local head=$SLURMD_NODENAME node
    local address=$head:6379
    start_ray_on "$head" --head --port=6379 --include-dashboard=false
    until timeout 20 ray status --address="$address" >/dev/null 2>&1; do
        [[ ! $warned ]] || return 0
        if ((SECONDS > 300)) || ! kill -0 "${steps[0]}" 2>/dev/null; then
            echo "Ray's head did not start on $head. Its own messages are above." >&2
            exit 1
        fi
        sleep 1 || true
    done
    for node in $(scontrol show hostnames "$SLURM_JOB_NODELIST"); do
        [[ $node == "$head" ]] || start_ray_on "$node" --address="$address"
    done
    export RAY_ADDRESS=$address
}

trap 'warned=yes; pass_on_warning' TERM
trap '((${#steps[@]} == 0)) || kill "${steps[@]}" 2>/dev/null || true' EXIT

unset RAY_ADDRESS   # without one, the driver starts an embedded Ray
if ((SLURM_JOB_NUM_NODES > 1)); then
    start_cluster
fi

stopped=143   # the driver's exit code after SIGTERM
code=$stopped
if [[ ! $warned ]]; then
    # A requeued job has the same name, so it resumes.
    elastic train "$config" "run.name=$SLURM_JOB_NAME" "$@" &
    driver=$!
    pass_on_warning
    # A signal ends `wait` early.
    while kill -0 "$driver" 2>/dev/null; do
        wait "$driver" || true
    done
    wait "$driver" && code=0 || code=$?
    driver=
fi

# scancel sends SIGTERM too, but by then the job has left the state RUNNING.
if [[ $warned && $code == "$stopped" ]] &&
    [[ $(scontrol show job "$SLURM_JOB_ID") == *JobState=RUNNING* ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"

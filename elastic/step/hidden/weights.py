"""A forward pass that writes to a parameter through `.data`, where no version counter sees it."""

import math

from elastic.comm.shards import digest_of, local
from elastic.errors import TaskError
from elastic.step.context import StepContext
from elastic.step.hidden.inventory import Inventory
from elastic.step.hidden.reach import Reach
from elastic.step.hidden.rehearsal import Rehearsal, among_siblings

Digests = dict[str, bytes]


def parameter_digests(context: StepContext) -> Digests:
    return {name: digest_of(local(each)) for name, each in context.state.parameters.items()}


def written_parameter(
    context: StepContext, rehearsal: Rehearsal, step: int, before: Digests
) -> str | None:
    """A warning if the last rehearsal changed a parameter.

    It raises if another micro-batch changes it otherwise: no two workers would stay alike.
    """
    first = parameter_digests(context)
    if not (name := _changed(context, before, first)):
        return None
    parameters = context.state.parameters
    written = {key: parameters[key] for key in before if before[key] != first[key]}
    start = Inventory(written, Reach(), math.inf)
    results = []
    for samples_of in (step, step + 1):
        rehearsal.run(samples_of=samples_of)
        results.append(parameter_digests(context))
        start.restore()
    config = context.config
    one_pass = context.source.sampler.micro_batches(1) == 1 and config.max_workers == 1
    if (again := _changed(context, *results)) and not one_pass:
        raise TaskError(
            f"In step {step} loss() changed the parameter {again} in place, to other values for "
            "each micro-batch, so the workers' weights would drift apart. Change weights in "
            "after_update() instead. To set them from data, run one batch through the model in "
            "model()."
        )
    return (
        f"loss() changes the parameter {name} in place. A worker that gets no micro-batch in a "
        "step would drift apart from the others. Change weights in after_update() instead"
    )


def _changed(context: StepContext, before: Digests, after: Digests) -> str | None:
    own = next((name for name in before if before[name] != after[name]), None)
    return next(filter(None, among_siblings(context, own)), None)

"""Optimizers from packages that people use. Those of packages that are not installed are skipped.

pip install adabelief-pytorch dadaptation lion-pytorch madgrad prodigyopt torch-optimi
"""

import importlib
import inspect

import pytest
import torch

from tests.support.faults import events
from tests.support.handover import assert_carried, network, plain_weights
from tests.support.shaking import assert_survives_shaking
from tests.support.tasks import Regression

pytestmark = pytest.mark.slow

SHAKEN = {
    "adabelief_pytorch:AdaBelief": {"print_change_log": False},
    "dadaptation:DAdaptAdam": {},
    "lion_pytorch:Lion": {},
    "madgrad:MADGRAD": {},
    "optimi:StableAdamW": {"lr": 0.01},
    "prodigyopt:Prodigy": {},
    "pytorch_optimizer:Ranger21": {"num_iterations": 12},
    "pytorch_optimizer:ScalableShampoo": {"start_preconditioning_step": 2},
    "pytorch_optimizer:SPlus": {},
    "schedulefree:RAdamScheduleFree": {},
    "schedulefree:SGDScheduleFree": {"lr": 0.05},
    "torch.optim:ASGD": {"t0": 3},
    "torch.optim:Muon": {},
    "torch.optim:Rprop": {},
    "transformers.optimization:Adafactor": {"relative_step": False, "lr": 0.01, "beta1": 0.9},
}


class Chosen(Regression):
    def model(self):
        return network(bias=False)

    def optimizer(self, model):
        module, name = self.kind.split(":")
        return getattr(importlib.import_module(module), name)(model.parameters(), **self.options)

    def loss(self, model, batch):
        return (model(batch[0]) - batch[1]).square().mean()


@pytest.mark.parametrize("kind", SHAKEN)
def test_a_shaken_run_has_the_undisturbed_bits(fit, kind):
    pytest.importorskip(kind.partition(":")[0])
    result = assert_survives_shaking(fit, Chosen(kind=kind, options=SHAKEN[kind]))
    assert events(result, "warning") == []


OPTIONS = {
    "num_data": 64,
    "num_iterations": 12,
    "precondition_frequency": 2,
    "preconditioning_compute_steps": 2,
    "start_preconditioning_step": 2,
    "update_proj_gap": 2,
}
"""Those that some optimizers need, or that make their rare work happen within a few steps."""


def maker(kind):
    known = inspect.signature(kind).parameters
    options = {key: value for key, value in OPTIONS.items() if key in known}

    def make(model):
        if "optimizer" in known:
            return kind(torch.optim.Adam(model.parameters()))
        groups = [
            {"params": [p for p in model.parameters() if p.dim() == dims], "use_muon": dims == 2}
            for dims in (1, 2)
        ]
        return kind(model if "model" in known else groups, **options)

    return make


@pytest.mark.filterwarnings("ignore")
def test_all_of_pytorch_optimizer_is_carried():
    package = pytest.importorskip("pytorch_optimizer")
    wrappers = ("Lookahead", "Magma", "OrthoGrad", "ScheduleFreeWrapper", "TRAC")
    names = package.get_supported_optimizers()
    kinds = {*map(package.load_optimizer, names), *(getattr(package, name) for name in wrappers)}
    carried, failed = [], {}
    for kind in kinds:
        try:
            plain_weights(maker(kind), 1)
        except Exception:
            continue  # it needs a closure, a process group or another package
        try:
            assert_carried(maker(kind))
            carried.append(kind)
        except Exception as error:
            failed[kind.__name__] = repr(error)
    print(f"{len(carried)} of {len(kinds)} were carried")
    assert failed == {}
    assert len(carried) > 100

"""Strides and dtypes, through joins and checkpoints."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from elastic import TaskError, load_weights
from elastic.cli import main
from elastic.comm.shards import host_bytes
from elastic.state.codec import encode
from elastic.state.strides import misalignment
from elastic.state.tensor_files import mapped_tensors, write_file
from elastic.step.task_checks import checked_model
from tests.support.handover import hand_over, new_state, train
from tests.support.reference import assert_same_bits
from tests.support.shaking import TRAIN, assert_survives_shaking
from tests.support.tasks import Regression

VIEWS = {
    "transposed": lambda: torch.randn(8, 24).T,
    "with gaps": lambda: torch.randn(6, 9)[:, 1:5],
    "expanded": lambda: torch.randn(1, 5).expand(3, 5),
    "one element": lambda: torch.randn(4, 4)[:1, 2],
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "conjugate": lambda: torch.randn(3, dtype=torch.cfloat).conj(),
    "empty": lambda: torch.randn(3, 0).T,
}


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize("kind", VIEWS)
def test_optimizer_state_keeps_its_strides_and_alignment(kind):
    donor, taker = (new_state(lambda m: torch.optim.Adam(m.parameters())) for _ in range(2))
    view = VIEWS[kind]()
    train(donor, 1).optimizers.all[0].state[donor.model[0].weight]["view"] = view
    taken = hand_over(donor, taker).optimizers.all[0].state[taker.model[0].weight]["view"]
    assert torch.equal(taken, view)
    assert (taken.stride(), misalignment(taken)) == (view.stride(), misalignment(view))


class Whitened(nn.Linear):
    """Its forward pass makes its buffer column-major."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("basis", torch.eye(8))

    def forward(self, x):
        y = super().forward(x) @ self.basis
        if self.training:
            self.basis = torch.linalg.qr(self.basis + 0.01 * x.T @ x)[0]
        return y


def test_weights_and_buffers_keep_the_strides_that_training_gave_them(fit):
    class Orthogonal(Regression):
        def model(self):
            return nn.Sequential(Whitened(), nn.Linear(8, 1))

        def after_update(self, model):
            layer = model[0]
            if self.progress.step == 2:
                layer.weight.data = torch.linalg.qr(layer.weight)[0]
            assert layer.basis.stride() == (1, 8)
            assert layer.weight.stride() == ((1, 8) if self.progress.step >= 2 else (8, 1))

    result = assert_survives_shaking(fit, Orthogonal())
    plain = load_file(f"{result.checkpoint.path}/model.safetensors")
    torch.testing.assert_close(plain, result.state_dict(), rtol=0, atol=0)


def test_observers_may_resize_their_buffers_after_an_audit(fit):
    class Quantized(Regression):
        def model(self):
            from torch.ao import quantization

            model = super().model()
            model.qconfig = quantization.get_default_qat_qconfig("fbgemm")
            return quantization.prepare_qat(model)

    result = fit(Quantized(), 2, train=TRAIN)
    assert result.state_dict()["0.weight_fake_quant.scale"].shape == (24,)
    assert_same_bits(result, fit(Quantized(), train=TRAIN))


class Complex(Regression):
    def model(self):
        return nn.Linear(8, 1, dtype=torch.complex128)

    def loss(self, model, batch):
        return (model(batch[0].to(torch.complex128)) - batch[1]).abs().square().mean()


def test_complex128_is_saved_resumed_and_exported(fit, tmp_path):
    result = assert_survives_shaking(fit, Complex())
    weight = result.state_dict()["weight"]
    assert weight.dtype == torch.complex128
    assert main(["export", result.path, str(tmp_path / "out")]) == 0
    file = tmp_path / "out" / "model.safetensors"
    assert torch.equal(load_weights(file)["weight"], weight)
    assert torch.equal(torch.view_as_complex(load_file(file)["weight"]), weight)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_a_file_holds_every_dtype(tmp_path):
    dtypes = {v for v in vars(torch).values() if isinstance(v, torch.dtype) and ".q" not in str(v)}
    tensors = {
        f"{dtype}{shape}": torch.randint(2, (shape.numel() * dtype.itemsize,), dtype=torch.uint8)
        .view(dtype)
        .view(shape)
        for dtype in dtypes
        for shape in (torch.Size([]), torch.Size([3, 2]))
    }
    write_file(tensors, str(tmp_path / "all"), {})
    assert load_file(tmp_path / "all").keys() == tensors.keys()
    with safe_open(tmp_path / "all", "pt") as file:
        for key, read in mapped_tensors(file):
            assert (read.dtype, read.shape) == (tensors[key].dtype, tensors[key].shape)
            assert host_bytes(read) == host_bytes(tensors[key])


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_cannot_be_saved_or_trained_is_refused_by_name():
    quantized = torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)
    with pytest.raises(TaskError, match=r"model/table is a quantized"):
        encode({"table": quantized}, "model", lambda *_: None)
    with pytest.raises(TaskError, match=r"weight is trained in torch.float8_e5m2"):
        checked_model(nn.Linear(2, 2).to(torch.float8_e5m2))

"""Workers that compute wrong numbers: they flip the lowest bit of one element of a gradient."""

import random

import torch

from tests.support.faults import mailbox, me

_DICE = random.Random(0)


class _Flip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, gradient):
        return _flipped(gradient)


def _flipped(gradient):
    wrong = gradient.clone(memory_format=torch.contiguous_format)
    wrong.view(-1)[wrong.abs().argmax()].view(torch.int32).bitwise_xor_(1)
    return wrong


def flipping(base, is_faulty, since, chance=1.0, period=1):
    """A `base` Task whose faulty workers flip a bit from step `since` on.

    They do so in the steps that `period` divides, and there with this `chance` in each pass. Like
    a machine's fault, it shows in no attribute of the Task or the model.
    """

    class Flipping(base):
        def model(self):
            model = super().model()
            layer = [each for each in model.modules() if isinstance(each, torch.nn.Linear)][-1]
            plain = layer.forward

            def forward(x):
                step = self.progress.step
                is_due = (
                    is_faulty(me(), mailbox().status.node) and step >= since and not step % period
                )
                if is_due and _DICE.random() < chance and type(layer.bias) is torch.nn.Parameter:
                    return torch.nn.functional.linear(x, layer.weight, _Flip.apply(layer.bias))
                return plain(x)

            layer.forward = forward
            return model

    return Flipping

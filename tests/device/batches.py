"""Things that people put in batches."""

import random
import threading

import torch


class Tagged(torch.Tensor):
    """A subclass whose own rule carries its attribute through `to`, as torchvision's and MONAI's
    do.
    """

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.to:
            result.tag = args[0].tag
        return result


class Note:
    """Its `to` works in place and returns nothing."""

    def __init__(self, values):
        self.values = values

    def to(self, device):
        self.values, self.moved_by = self.values.to(device), threading.current_thread().name


def assorted_tensors(seed):
    """Small and large, of many types, and permuted, sliced, expanded or conjugated."""
    rng, tensors = random.Random(seed), []
    torch.manual_seed(seed)
    for _ in range(12):
        shape = [rng.choice([1, 2, 7, 40]) for _ in range(rng.randrange(5))]
        dtype = rng.choice(
            [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
        )
        tensor = (
            torch.randn(shape, dtype=dtype)
            if dtype.is_complex
            else torch.rand(shape).mul(2).floor()
        ).to(dtype)
        tensor = tensor.permute(rng.sample(range(len(shape)), len(shape)))
        if shape and rng.random() < 0.3:
            tensor = tensor[::2]
        if rng.random() < 0.2:
            tensor = tensor.expand(3, *tensor.shape)
        tensors.append(tensor.conj() if rng.random() < 0.5 else tensor)
    return tensors

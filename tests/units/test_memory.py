import torch

from torchdata_ext.system.memory import Recycler, address_of


def test_a_buffer_is_reused_only_after_its_last_view():
    recycler = Recycler()
    first = recycler.allocate(1 << 20)
    address, view = address_of(first), torch.from_numpy(first)[5:9].detach()
    del first
    other = recycler.allocate(1 << 20)
    assert address_of(other) != address
    del view
    assert address_of(recycler.allocate((1 << 20) + 9)) == address

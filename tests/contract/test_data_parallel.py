"""The demo's model under DDP and FSDP2, in a world of one process."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import DEVICE
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from steadfuse.demo.model import GPT, Form, Size

pytestmark = pytest.mark.uninterpreted


@pytest.fixture
def mesh(tmp_path):
    backend = "nccl" if DEVICE.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/store", rank=0, world_size=1)
    yield init_device_mesh(DEVICE.type, (1,))
    dist.destroy_process_group()


@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_gradients_are_those_of_the_bare_model(mesh, sharded):
    bare = GPT(Size(layers=1, width=16, heads=2, context=12, window=4, batch=2), Form.FUSED).to(
        DEVICE
    )
    model = copy.deepcopy(bare)
    wrapped = (
        fully_shard(model, mesh=mesh)
        if sharded
        else torch.nn.parallel.DistributedDataParallel(model)
    )
    tokens = torch.randint(256, (2, 13), device=DEVICE)
    bare(tokens).backward()
    wrapped(tokens).backward()
    got = [p.grad.full_tensor() if sharded else p.grad for p in model.parameters()]
    torch.testing.assert_close(got, [p.grad for p in bare.parameters()])

"""One rank of test_distributed.py: `python ring_worker.py RANK SIZE BACKEND DEVICE FOLDER`.

It runs the cases in FOLDER/cases.pt, and saves what it finds beside them.
"""

import datetime
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from cuflash import distributed


def attend(group, device, tensors, options):
    """The results and gradients for the whole sequences."""
    axis, where = 2 if options.get("layout") == "bhsd" else 1, {"group": group, "zigzag": options.get("zigzag", True)}
    axes = {"lse": -1, "dlse": -1}
    mine = {name: distributed.shard(x.to(device), axis=axes.get(name, axis), **where) for name, x in tensors.items()}
    learned = {name: mine[name].requires_grad_() for name in "qkv"}
    if "sinks" in options:
        learned["sinks"] = torch.tensor(options["sinks"], device=device, dtype=tensors["dlse"].dtype).requires_grad_()
    out, lse = distributed.ring_attention(**options | learned, group=group, return_lse=True)
    gradients = torch.autograd.grad((out, lse), list(learned.values()), (mine["dout"], mine["dlse"]))
    found = {"out": out, "lse": lse} | {f"d{name}": x for name, x in zip(learned, gradients, strict=True)}
    for name, x in found.items():
        if name == "dsinks":
            dist.all_reduce(x, group=group)
        else:
            found[name] = distributed.unshard(x.detach(), axis=axes.get(name, axis), **where)
    return {name: x.cpu() for name, x in found.items()}


def refusals(device):
    """They come first, so that the cases show the ring to be intact after them."""
    q, messages = torch.zeros(1, 4, 2, 8, device=device), []
    for mistake in (
        lambda: distributed.ring_attention(q, q[..., :4], q),
        lambda: distributed.ring_attention(q[:, :3], q[:, :3], q[:, :3], causal=True),
        lambda: distributed.ring_attention(q, q[:, :2], q[:, :2], causal=True),
        lambda: distributed.ring_attention(q[0], q[0], q[0]),
        lambda: distributed.shard(q[:, :3]),
        lambda: distributed.unshard(q.clone().requires_grad_()),
    ):
        try:
            mistake()
        except ValueError as error:
            messages.append(str(error))
    return messages


def main(rank, size, backend, device, folder):
    if device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=datetime.timedelta(seconds=120))
    found = {"refusals": refusals(device), "positions": distributed.shard(torch.arange(16), axis=0).tolist()}
    cases = torch.load(folder / "cases.pt")
    for name, case in cases.items():
        found[name] = attend(None, device, *case)
    if size == 4:  # Two rings at once, whose ranks are not those of the world.
        group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
        found["subgroup"] = attend(group, device, *cases["causal"])
    if backend == "nccl":  # A ring of one sends nothing by itself.
        sent = torch.full((1000,), float(rank), device=device)
        found["received"] = distributed._Transfer(distributed._Ring.of(None, True), [sent], 0).wait()[0].cpu()
    torch.save(found, folder / f"{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], sys.argv[4], Path(sys.argv[5]))

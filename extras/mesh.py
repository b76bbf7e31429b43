"""A grid of processes, and the command line of a script that runs on one.

Under torchrun the grid is DATA by MODEL. A group of MODEL processes holds one model between them (tensor parallelism),
and they see the same rows. The DATA groups see different rows (data parallelism).
"""

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from support import UserError, flags
from support.console import progress
from support.machine import Machine


@dataclass(frozen=True)
class MeshSettings(flags.Flags):
    # The machine
    mesh: flags.Mesh | None = None  # how to arrange torchrun's processes; without it, all are on DATA
    device: str | None = None  # cpu, cuda, cuda:1 or mps; without it, the best one here


class Mesh(Machine):
    """`rank` and `replicas` count the data-parallel groups, and `shards` processes make a group."""

    def __init__(self, device: str | None = None, shape: Sequence[int] | None = None) -> None:
        processes = int(os.environ.get("WORLD_SIZE", "1"))
        groups, self.shards = shape or (processes, 1)
        if groups * self.shards != processes:
            raise UserError(f"this --mesh needs `torchrun --nproc-per-node {groups * self.shards}`, not {processes}")
        super().__init__(device, "float32")  # T5's states outgrow float16
        self.rank //= self.shards
        self.replicas = groups
        if processes > 1:
            self.grid = dist.init_device_mesh(self.device.type, (groups, self.shards), mesh_dim_names=("data", "model"))

    def add_up(self, tensor: Tensor, axis: str) -> Tensor:
        """Sum a tensor, in place, over the processes along one axis of the grid: "data" or "model"."""
        if self.replicas * self.shards > 1:
            dist.all_reduce(tensor, group=self.grid.get_group(axis))
        return tensor

    def map(
        self, work: Callable[[list[Any]], Any], items: list[Any], lengths: list[int], most: int | None
    ) -> list[Any]:
        """A result for each item. `work` gets a batch at a time, the groups take these in turn, and all get all."""
        batches = self.batches(lengths, most)[self.rank :: self.replicas]
        done: dict[int, Any] = {}
        for rows in progress(iterable=batches, unit="batch", delay=1):
            results = work([items[i] for i in rows])
            done.update(zip(rows, results, strict=True))
        if self.replicas > 1:
            shares = [done] * dist.get_world_size()
            dist.all_gather_object(shares, done, self._group)
            for share in shares:
                done |= share
        return [done[i] for i in range(len(items))]

    def batches(self, lengths: list[int], most: int | None = None) -> list[list[int]]:
        tokens = 1024 if self.device.type == "cpu" else 8192
        return like_lengths(lengths, tokens, most)

    def padded(self, rows: Iterable[list[int]]) -> tuple[Tensor, Tensor]:
        """Lists of ids to (B, T) ids, and a mask that is true on the real ones."""
        tensors = [torch.tensor(row) for row in rows]
        ids = pad_sequence(tensors, batch_first=True, padding_value=-1).to(self.device)
        return ids.clamp(min=0), ids >= 0


def like_lengths(lengths: list[int], tokens: int, most: int | None = None) -> list[list[int]]:
    """Which rows to compute together: those of like length, so that little is padding, and few if they are long."""
    left = sorted(range(len(lengths)), key=lengths.__getitem__)
    batches = []
    while left:
        longest = lengths[left[-1]] or 1
        size = min(tokens // longest or 1, most or tokens)
        batches.append(left[-size:])
        del left[-size:]
    return batches


def run_command(
    doc: str | None,
    argv: Sequence[str] | None,
    **commands: tuple[Callable[..., None], type[MeshSettings], flags.Parser],
) -> None:
    """The first word chooses a command. Its function gets its settings, the mesh, and its parser's own arguments."""
    first = flags.Parser(doc)
    first.add_argument("command", choices=commands)
    first.add_argument("flags", nargs="...", help="`COMMAND --help` lists them")
    chosen = first.parse_args(argv)
    run, settings, parser = commands[chosen.command]
    parser.prog += f" {chosen.command}"
    flags.add_flags(parser, settings)
    typed = vars(parser.parse_intermixed_args(chosen.flags))
    fields = {name: typed.pop(name) for name in settings().to_dict()}
    args = settings(**fields)
    run(args, Mesh(args.device, args.mesh), **typed)

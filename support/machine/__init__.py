"""Devices, precision, memory, and the processes that torchrun starts."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import datetime
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from model import GPT, Config
from muon import has_bfloat16
from support import UserError, _one_token
from support.cli.console import explain, note
from support.machine import memory, network
from support.shortcuts.sampled_softmax import SHARED

_T = TypeVar("_T")
States = dict[str, dict[str, Tensor]]  # the optimizer's tensors, by the name of their weight
_PATIENCE = datetime.timedelta(days=7)  # the others wait this long while the first process prepares the data

# Dense 16-bit TFLOP/s from NVIDIA's data sheets, for the MFU. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65}


def get_device() -> str:
    """The best device here: "cuda", "mps" or "cpu"."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


class Machine:
    """Where a run computes, and in what precision.

    In mixed precision (Micikevicius et al. 2017, arXiv:1710.03740) the weights stay in float32, and the matrix
    products are computed in a `dtype` of 16 bits.

    The loop reaches the hardware only through these methods, so tpu_train.py can replace a few and keep the loop.
    """

    script = "train"  # the one that resumes a pretraining run here
    rank, world = 0, 1  # this process takes every `world`th row of a batch, from row `rank`
    spread = 1  # the devices over which this process spreads its rows
    _group: Any = None  # for small messages between processes. It runs on the CPU, so it never waits for a GPU

    def __init__(self, device: str | None = None, dtype: str = "auto") -> None:
        if device and not has_device(device):
            raise UserError(f"there is no device {device!r} here: try --device {get_device()}, or tpu_train.py")
        self.device = torch.device(device or get_device())
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            self._join()
        elif self.device.type == "cuda":
            _start_cuda(self.device)
        if dtype == "auto":
            dtype = "bfloat16" if has_bfloat16(self.device) else "float16" if self.device.type == "cuda" else "float32"
        elif dtype == "bfloat16" and not has_bfloat16(self.device):
            note("this device has no bfloat16 instructions: --dtype bfloat16 may be many times slower")
        self.dtype: torch.dtype = getattr(torch, dtype)
        # float16 cannot hold small gradients, so the scaler multiplies the loss, and skips a step that overflows.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        _keep_freed_memory()

    def _join(self) -> None:
        if self.device.type == "mps":
            raise UserError("a Mac's GPU cannot be shared between processes: run without torchrun")
        if self.device.type == "cuda":
            if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count():
                raise UserError(f"there are {torch.cuda.device_count()} GPUs here: lower --nproc-per-node")
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            _start_cuda(self.device)
        if not dist.is_initialized():
            network.choose_interface()
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
            atexit.register(dist.destroy_process_group)
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self._connect()

    def _connect(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def __str__(self) -> str:
        where = f"{self.world} x {self.device.type}" if self.world > 1 else self.device
        return f"{where} in {str(self.dtype).removeprefix('torch.')}"

    def check(self, config: Config, batch: int | None) -> None:
        """Refuse sizes that cannot be shared out."""
        if batch and batch < self.world:
            raise UserError(
                f"a batch of {batch} rows cannot feed {self.world} processes: start fewer, or raise --batch"
            )

    def wrap(self, model: GPT, loss: Callable[..., dict[str, Tensor]], args: Any) -> Callable[..., dict[str, Tensor]]:
        """Move a model here, and return the function from a batch to loss(model, batch, args)."""
        return self.prepare(_WithLoss(model, loss, args), args)  # type: ignore[arg-type]

    def prepare(self, model: GPT, args: Any) -> Any:
        """Move a model here. Returns what to call for a training step: the model, or its wrapper under torchrun."""
        self._plan_micro_batch(model, args)
        model.to(self.device).train()
        for module in model.modules():
            if isinstance(module, GPT):
                module.checkpoint_activations = args.checkpoint_activations
        if args.compile:
            model.compile(dynamic=False)  # in place: the model keeps its class and the names of its weights
        if self.world == 1:
            return model
        wrapper = DistributedDataParallel(model)  # it averages the gradients while the backward pass is still running
        wrapper.broadcast_buffers = False  # RoPE's angles never change. As an argument, this has two names by version
        return wrapper

    def for_sampling(self, model: GPT) -> GPT:
        """Move a model here to write with. A token at a time, a CPU reads a matrix faster if it lies by columns."""
        model.to(self.device, self.dtype).eval()
        if self.device.type == "cpu" and self.dtype == torch.float32:
            for p in model.parameters():
                p.data = p.data.T.contiguous().T if p.ndim == 2 else p.data
            _one_token.speed_up(model)
        return model

    def _plan_micro_batch(self, model: GPT, args: Any) -> None:
        self.check(model.config, args.batch)
        frozen = not all(p.requires_grad for p in model.parameters() if p.ndim > 1)  # as under LoRA
        tokens = memory.micro_batch_tokens(model.config, args, self, frozen)
        fits = 2 ** max(0, (tokens // args.context).bit_length() - 1)
        self.micro_batch = self.spread * min(args.micro_batch or fits, -(-args.batch // self.world // self.spread))

    def parts(self, batch: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """This process's rows of a batch, a micro-batch at a time. An entry that has no rows goes whole into each."""
        size = len(batch["x"])
        whole = {name for name, tensor in batch.items() if name in SHARED or tensor.shape[:1] != (size,)}
        starts = range(self.rank, size, self.micro_batch * self.world)
        rows = [slice(start, start + self.micro_batch * self.world, self.world) for start in starts]
        return [{name: tensor if name in whole else tensor[some] for name, tensor in batch.items()} for some in rows]

    def micro_batches(self, batch: dict[str, Tensor]) -> Iterator[tuple[dict[str, Tensor], float, bool]]:
        """Each part on the device, its share of the batch's targets, and whether it is the last.

        The processes take the mean of their gradients, so each share is multiplied by their number.
        """
        targets, parts = max(1, int(batch["loss_mask"].sum())), self.parts(batch)
        for part in parts:
            yield self.put(part), self.world * int(part["loss_mask"].sum()) / targets, part is parts[-1]

    def put(self, batch: dict[str, Tensor]) -> dict[str, Any]:
        if self.device.type == "cuda":  # from pinned memory, the copy overlaps with the work before it
            return {name: t.contiguous().pin_memory().to(self.device, non_blocking=True) for name, t in batch.items()}
        return {name: tensor.to(self.device) for name, tensor in batch.items()}

    @contextlib.contextmanager
    def autocast(self, model: Any = None, share_gradients: bool = True) -> Iterator[None]:
        """The context for a forward pass. Processes need to exchange gradients only after the last micro-batch."""
        with contextlib.ExitStack() as stack:
            if self.dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self.dtype))
            if not share_gradients and hasattr(model, "no_sync"):
                stack.enter_context(model.no_sync())
            yield

    def seed(self, seed: int, step: int) -> None:
        """Dropout drawn from the seed and the step is the same after a resume, with no generator to save."""
        number = hash((seed, step, self.rank)) % 2**63
        if self.device.type == "cuda":
            torch.cuda.manual_seed(number)
        else:
            (torch.mps if self.device.type == "mps" else torch.default_generator).manual_seed(number)

    def step(self, optimizer: torch.optim.Optimizer) -> None:
        self.scaler.step(optimizer)  # optimizer.step(), unless a gradient overflowed in float16
        self.scaler.update()
        self.end_step(optimizer)

    def end_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Eager PyTorch has done the step's work as it went."""

    def peak_flops(self) -> float | None:
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else ""
        cards = [peak for card, peak in _PEAKS.items() if f" {card} " in f" {name.replace('-', ' ')} "]
        return cards[0] * 1e12 * self.world if cards and self.dtype != torch.float32 else None

    def export(self, model: GPT, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], States]:
        """The weights and the optimizer's state, on the CPU and by name."""
        states = {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}
        weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
        return weights, {name: {key: value.cpu() for key, value in state.items()} for name, state in states.items()}

    def restore(self, model: GPT, optimizer: torch.optim.Optimizer, states: States) -> None:
        for name, p in model.named_parameters():
            optimizer.state[p] = {key: value.to(p.device) for key, value in states[name].items()}

    def total(self, numbers: list[float]) -> list[float]:
        """Each number, summed over the processes that share out a batch."""
        return self._summed(numbers) if self.world > 1 and numbers else numbers

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether any process has raised each flag. If they disagreed about saving or stopping, they would hang."""
        return flags if self._group is None else [count > 0 for count in self._summed(flags)]

    def _summed(self, numbers: list[Any]) -> list[float]:
        sums = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def once(self, work: Callable[[], _T]) -> _T:
        """The first process does the work while the others wait. All get its result, or its user's mistake."""
        if self._group is None:
            return work()
        outcome: list[Any] = [None, None]
        if dist.get_rank() == 0:
            try:
                outcome[0] = work()
            except (UserError, OSError) as error:
                if not (message := explain(error)):
                    raise
                outcome[1] = message
        dist.broadcast_object_list(outcome, 0, self._group)
        if outcome[1]:
            raise UserError(outcome[1])
        return outcome[0]


class _WithLoss(nn.Module):
    """torch.compile and DistributedDataParallel see only what happens in `forward`, so the loss has to be in there."""

    def __init__(self, model: GPT, loss: Callable[..., dict[str, Tensor]], args: Any) -> None:
        super().__init__()
        self.model, self.config, self.loss, self.args = model, model.config, loss, args

    def forward(self, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        return self.loss(self.model, batch, self.args)


def has_device(name: str) -> bool:
    kind, _, index = name.partition(":")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    return (index or "0").isdecimal() and int(index or 0) < counts.get(kind, 0)


def _start_cuda(device: torch.device) -> None:
    """Try the card at once. A PyTorch that was not built for it still finds it, and fails at the first operation."""
    try:
        torch.cuda.set_device(device.index or 0)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" in str(error):
            cause = f"has no code for the {torch.cuda.get_device_name(device)}"
            build = "cu126" if torch.cuda.get_device_capability(device) < (7, 5) else "cu130"
        elif "driver on your system is too old" in str(error):
            cause, build = "needs a newer NVIDIA driver", "cu126"
        else:
            raise
        wheel = f"torch=={torch.__version__.partition('+')[0]} --index-url https://download.pytorch.org/whl/{build}"
        remedy = f"Pass --device cpu, or install another build:\n  pip install --force-reinstall {wheel}"
        raise UserError(f"this PyTorch {cause}. {remedy}") from None
    torch.set_float32_matmul_precision("high")  # TF32


def _keep_freed_memory() -> None:
    """glibc hands each large freed tensor back to the system, and the next step pays to fault it in again."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD, at its documented maximum

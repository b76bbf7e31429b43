"""Devices, precision, memory, and the processes that torchrun starts."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import math
import mmap
import os
import re
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor
from torch.utils._pytree import tree_map_only

from model import GPT, LAST, LONG_ROW, Attention, Config, attend, can_fuse
from muon import Muon, has_bfloat16
from support import UserError
from support.console import explain, note

if TYPE_CHECKING:
    from support.distributed import Replicated, Sharded
    from train import Batch, Loss, Training

_T = TypeVar("_T")
States = dict[str, dict[str, Any]]  # the optimizer's state, by the name of each weight
_PATIENCE = datetime.timedelta(days=7)  # the others wait this long while the first process prepares the data

# Dense 16-bit TFLOP/s from NVIDIA's data sheets, for the MFU. The first name that matches counts.
_PEAKS = {"H100 PCIe": 756, "H100": 989, "H200": 989, "A100": 312, "L40S": 362, "L4": 121, "V100": 125, "T4": 65}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # see mallopt(3)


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
    rank, replicas = 0, 1  # each process has a replica of the model. They take the rows in turn, this one from `rank`
    most_tokens = 2**62  # in a micro-batch. With --micro-batch, there is no limit
    chips = 1  # the devices over which this process spreads its rows
    _group: Any = None  # for small messages between processes. It runs on the CPU, so it never waits for a GPU
    _engine: Replicated | Sharded | None = None  # what exchanges the gradients
    _sharded: Sharded | None = None  # the same, under --shard

    def __init__(self, device: str | None = None, dtype: str = "auto", alone: bool = False) -> None:
        """`alone` is for work that one of torchrun's processes does without the others."""
        self.started = time.monotonic()
        if device and not has_device(device):
            raise UserError(f"there is no device {device!r} here: try --device {get_device()}, or tpu_train.py")
        self.device = torch.device(device or get_device())
        if int(os.environ.get("WORLD_SIZE", "1")) > 1 and not alone:
            self._join()
        elif self.device.type == "cuda":
            _start_cuda(self.device)
        if dtype == "auto" and has_bfloat16(self.device):
            dtype = "bfloat16"
        elif dtype == "auto":
            dtype = "float16" if self.device.type == "cuda" else "float32"
        elif dtype == "bfloat16" and not has_bfloat16(self.device):
            note("this device has no bfloat16 instructions: --dtype bfloat16 may be many times slower")
        self.dtype: torch.dtype = getattr(torch, dtype)
        # float16 cannot hold small gradients, so the scaler multiplies the loss, and skips a step that overflows.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.dtype == torch.float16)
        _glibc("mallopt", _M_TRIM_THRESHOLD, 2**30)  # or each step pays to fault its large tensors in again
        _glibc("mallopt", _M_MMAP_THRESHOLD, 2**25)  # its documented maximum
        # For a product in 16 bits, a CPU compiles code for each new shape, and two caches each keep 1,024 of those.
        # Chats and replies come in every length, so that takes a gigabyte. A step needs only a few dozen at a time.
        os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
        os.environ.setdefault("LRU_CACHE_CAPACITY", "128")

    def _join(self) -> None:
        if self.device.type == "mps":
            raise UserError("a Mac's GPU cannot be shared between processes: run without torchrun")
        if self.device.type == "cuda":
            if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > torch.cuda.device_count():
                raise UserError(f"there are {torch.cuda.device_count()} GPUs here: lower --nproc-per-node")
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            _start_cuda(self.device)
        if not dist.is_initialized():
            from support import distributed

            distributed.join("nccl" if self.device.type == "cuda" else "gloo")
        self.rank, self.replicas = dist.get_rank(), dist.get_world_size()
        self._connect()

    def _connect(self) -> None:
        self._group = dist.new_group(backend="gloo", timeout=_PATIENCE)

    def __str__(self) -> str:
        where = f"{self.replicas} x {self.device.type}" if self.replicas > 1 else self.device
        return f"{where} in {str(self.dtype).removeprefix('torch.')}"

    @property
    def devices(self) -> int:
        """Over how many a batch is shared out."""
        return self.replicas * self.chips

    # ---- Getting a model ready

    def check(self, config: Config, args: Training) -> None:
        """Refuse sizes that cannot be shared out, or cannot fit by a low estimate."""
        if args.batch < self.replicas:
            raise UserError(f"{args.batch} rows cannot feed {self.replicas} processes: start fewer, or raise --batch")
        each = 4 if _is_frozen(args) or args.shard else 12
        needed = each * _weights(config) + args.context * (32 * config.width + 24 * args.batch)
        there = total_memory(self.device)
        if needed > there:
            sizes = f"at least {needed / 1e9:,.0f} GB of memory, and this {self.device.type} has {there / 1e9:,.0f} GB"
            raise UserError(f"this run would take {sizes}: pass a smaller --depth, --width, --context or --batch")

    def prepare(self, model: GPT, loss: Loss, args: Training) -> Loss:
        """Move a model here to train it. Returns the loss, which is compiled for --compile."""
        self.plan_micro_batch(model, args)
        self.place(model, args.plain)
        model.train()
        model.checkpoint_activations = args.checkpoint_activations
        if not args.lr_embed:  # then the embeddings need no gradient and no optimizer state
            model.embed.requires_grad_(False)
            (model.unembed or model.embed).requires_grad_(False)
        if args.compile:
            torch.compiler.assume_constant_result(can_fuse.__wrapped__)  # so its cache does the compiler no harm
            warnings.filterwarnings("ignore", "Dynamo detected a call to a .functools")
            loss = torch.compile(loss, dynamic=False)
        if self.replicas > 1:
            from support.distributed import Replicated, Sharded

            if args.shard:
                self._sharded = Sharded(model, loss, self._group)
            self._engine = self._sharded or Replicated(model, loss)
            loss = self._engine.loss

        def with_scaled_gradient(*inputs: Any) -> dict[str, Tensor]:
            """An engine takes the mean of the processes' gradients, and each has only its share of the loss."""
            losses = loss(*inputs)
            losses["loss"].register_hook(lambda gradient: self.scaler.scale(self.replicas * gradient))
            return losses

        return with_scaled_gradient

    def place(self, model: GPT, plain: bool) -> None:
        model.to(self.device)
        if plain:
            vars(model)["can_cache"] = False
        if plain or not _has_usual_gradient():
            for module in model.modules():
                if isinstance(module, Attention):
                    module.attend = attend

    def plan_micro_batch(self, model: GPT, args: Training) -> None:
        self.check(model.config, args)
        if not args.micro_batch:
            self.most_tokens = self.tokens_that_fit(model.config, args)
        needed = math.ceil(args.batch / self.devices)
        self.micro_batch = self.chips * min(needed, args.micro_batch or self._rows_that_fit(args.context))

    def _rows_that_fit(self, tokens: int) -> int:
        """A power of two, so that there are few shapes."""
        return 2 ** int(math.log2(max(1, self.most_tokens // tokens)))

    def tokens_that_fit(self, config: Config, args: Training) -> int:
        """How many tokens a device takes at a time, by a high estimate of their memory."""
        if self.device.type == "cuda":
            room = 0.8 * total_memory(self.device)  # the rest is for CUDA itself, a display, and the allocator's gaps
        elif self.device.type == "mps":
            room = 0.6 * torch.mps.recommended_max_memory()  # a Mac's GPU shares its memory with every open program
        else:
            tokens = 2**26 // (config.depth * config.width)  # about 7 GB of activations, for a TPU's chip
            if self.device.type == "cpu":  # more makes it no faster, and the logits are large
                logits = 2**25
                if getattr(args, "fast", False):  # usually only a sample of them is computed
                    logits = 2**26
                elif args.stage == "train" and config.vocab < 2**16:  # a third sooner if they fit in the cache
                    logits = max(2**22, 512 * config.vocab)
                return min(4096, tokens // 8, logits // config.vocab)
            return tokens
        # A weight takes 4 bytes, and its 16-bit copy 2. To train it adds 4 for the gradient, 4 for the buffer in which
        # processes exchange that, and up to 8 for the optimizer.
        each: float = 6 if _is_frozen(args) else 22
        if args.shard:  # the 16-bit copies are whole, and so are the weights of the embeddings and of a block or two
            each = 4 + each / self.replicas
        room -= each * _weights(config)
        tokens = int(room / self.bytes_per_token(config, args))
        return max(1, min(2**15, tokens))  # that many keep any GPU busy

    def bytes_per_token(self, config: Config, args: Training) -> int:
        """What the backward pass needs to keep for one token: each block's activations, and the logits."""
        heads, attention, ffn = _sizes(config)
        size = self.dtype.itemsize
        block = (48 + 4 * size) * max(config.width, attention) + 4 * size * ffn
        block += size * args.context  # a mask
        if self.device.type == "mps" or args.plain or args.context < LONG_ROW:  # the attention scores are kept
            block += 6 * heads * args.context
        kept = config.depth * (4 * config.width if args.checkpoint_activations else block)
        return kept + 2 * block + 12 * config.vocab  # one block is being worked on, and has gradients too

    # ---- A step

    def my_share(self, numbers: np.ndarray, scored_by: Config | None = None, group: int = 1) -> list[np.ndarray]:
        """This process's share of some rows to score, a micro-batch at a time. A row may hold a `group` of texts."""
        self._hold(whole=True)
        size = self.micro_batch // group
        if scored_by and self.device.type == "cpu":  # it scores rows sooner when their logits fit in its cache
            size = min(size, 2**22 // (scored_by.context * scored_by.vocab))
        return self._in_parts(numbers, max(1, size))

    def _in_parts(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        mine = numbers[self.rank :: self.replicas]
        return [mine[start : start + size] for start in range(0, len(mine), size)]

    def micro_batches(self, batch: Batch) -> Iterable[Batch]:
        """This process's rows of a batch, a micro-batch at a time. An entry that has no rows goes whole into each.

        The model reads the entry "x", and any that ends in "_x", as replay's do. All of those take memory.
        """
        count, parts = len(batch["x"]), []
        tokens = sum(batch[name][0].numel() for name in batch if re.search("(^|_)x$", name))
        size = min(self.micro_batch, self.chips * self._rows_that_fit(tokens))
        with_rows = [name for name in batch if batch[name].shape[:1] == (count,)]
        for rows in self._in_parts(np.arange(count), size):
            parts.append(batch | {name: batch[name][rows] for name in with_rows})
        return self._engine.each(parts) if self._engine else parts

    def put(self, batch: Batch) -> Batch:
        overlap = self.device.type == "cuda"
        if overlap:  # from pinned memory, the copy overlaps with the work before it
            batch = {name: tensor.contiguous().pin_memory() for name, tensor in batch.items()}
        return {name: tensor.to(self.device, non_blocking=overlap) for name, tensor in batch.items()}

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context for a forward pass."""
        if self.dtype == torch.float32:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def seed(self, seed: int, step: int) -> None:
        """Dropout drawn from the seed and the step is the same after a resume, with no generator to save."""
        generators: dict[str, Any] = {"cuda": torch.cuda, "mps": torch.mps}
        generator = generators.get(self.device.type, torch.default_generator)
        generator.manual_seed(hash((seed, step, self.rank)) % 2**63)

    def finish_gradients(self, optimizer: torch.optim.Optimizer, logged: dict[str, Tensor]) -> None:
        """Add up the logged numbers of all the processes, as the engine has their gradients. Undo float16's scaling."""
        if self._engine:
            for number in logged.values():
                dist.all_reduce(number)
        for one in getattr(optimizer, "optimizers", []):
            if self._sharded and isinstance(one, Muon):
                vars(one)["step"] = functools.partial(self._sharded.muon_step, one)
        if self.scaler.is_enabled():
            scale = self.scaler.get_scale()
            self.scaler.unscale_(optimizer)
            self.scaler.update()
            if self.scaler.get_scale() < scale:  # a gradient overflowed. Without gradients, the step changes nothing
                optimizer.zero_grad()

    def end_step(self) -> None:
        """Eager PyTorch has done the step's work as it went."""

    def wait(self) -> None:
        """Until the device has done all that it was asked to."""
        torch.ones(1, device=self.device).item()

    def peak_flops(self) -> float | None:
        if self.device.type == "cuda" and self.dtype != torch.float32:
            name = torch.cuda.get_device_name(self.device).replace("-", " ")
            for card, peak in _PEAKS.items():
                if f" {card} " in f" {name} ":
                    return peak * 1e12 * self.replicas
        return None

    # ---- Saving and resuming

    def export(self, model: GPT, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], States]:
        """The weights and the optimizer's state, on the CPU and by name."""
        self._hold(whole=False)
        states = {name: optimizer.state.get(p, {}) for name, p in model.named_parameters()}
        self._hold(whole=True)
        return tree_map_only(Tensor, lambda tensor: whole(tensor).cpu(), (dict(model.state_dict()), states))

    def _hold(self, whole: bool) -> None:
        if self._sharded:
            self._sharded.hold(whole)

    def restore(self, model: GPT, optimizer: torch.optim.Optimizer, states: States) -> None:
        """Give the optimizer its saved state. torch keeps a count of steps on the CPU, unless it is fused."""
        names = {p: name for name, p in model.named_parameters()}
        for group in optimizer.param_groups:
            counts_on_device = group.get("fused") or group.get("capturable")
            for p in group["params"]:
                for key, value in states.get(names[p], {}).items():
                    if isinstance(value, Tensor) and (value.ndim or counts_on_device):
                        value = value.to(p.device)
                        if self._sharded and value.shape == p.shape:
                            value = self._sharded.slice_of(value)
                    optimizer.state[p][key] = value

    # ---- Between processes

    def total(self, numbers: ArrayLike) -> list[Any]:
        """A list or an array of numbers as a list, each summed over the processes that share out a batch."""
        return self._summed(numbers, self.replicas > 1)

    def any(self, flags: list[bool]) -> list[bool]:
        """Whether any process has raised each flag. If they disagreed about saving or stopping, they would hang."""
        return list(map(bool, self._summed(flags, self._group is not None)))

    def _summed(self, numbers: ArrayLike, with_others: bool) -> list[Any]:
        sums = torch.tensor(numbers, dtype=torch.float64)
        if with_others:
            dist.all_reduce(sums, group=self._group)
        return sums.tolist()

    def check_shared(self, out: str) -> None:
        """Every process must see the folder of a run, or it could never be resumed."""
        if self._group:
            probe = Path(out, self.on_rank_zero(lambda: f".flatgpt-{uuid.uuid4()}"))
            self.on_rank_zero(lambda: probe.mkdir(parents=True))
            [is_missing] = self.any([not probe.exists()])
            self.on_rank_zero(probe.rmdir)
            if is_missing:
                raise UserError(f"not every machine sees the same {out}: put --out and --data on a shared disk")

    def on_rank_zero(self, work: Callable[[], _T]) -> _T:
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


@torch.enable_grad()
def _has_usual_gradient() -> bool:
    """Whether `attend` has the gradient of fused attention. model.can_fuse compares only their results."""
    qkv = torch.arange(96.0).cos().view(3, 1, 1, 4, 8).requires_grad_()
    inputs: Any = [*qkv, torch.ones(4, 4).tril() == 1]
    difference = attend(*inputs) - F.scaled_dot_product_attention(*inputs)
    difference.sum().backward()
    return torch.linalg.norm(qkv.grad) < 1e-3


def for_sampling(model: GPT, device: str | None = None, dtype: str = "auto", plain: bool = False) -> GPT:
    """Move a model to a device to write with. It stays in float32, unless `dtype` names another."""
    machine = Machine(device, "float32" if dtype == "auto" else dtype, alone=True)
    machine.place(model, plain)
    can_cache(model)  # find that out before rounding blurs the answer
    for p in model.to(machine.dtype).parameters():
        if p.ndim == 2 and p.is_cpu and p.dtype == torch.float32:  # the same numbers, stored column by column,
            p.data = p.data.T.contiguous().T  # which a CPU multiplies by one vector sooner
    return model.eval()


def whole(value: Any) -> Any:
    """If --shard has cut a tensor into slices, all of it. Every process must ask at once."""
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def has_device(name: str) -> bool:
    kind, _, index = str(name).partition(":")
    counts = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available())}
    index = index or "0"
    return index.isdecimal() and int(index) < counts.get(kind, 0)


def _start_cuda(device: torch.device) -> None:
    """Try the card at once. A PyTorch that was not built for it still finds it, and fails at the first operation."""
    try:
        torch.cuda.set_device(device.index or 0)
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if not re.search("no kernel image|driver on your system is too old", str(error)):
            raise
        remedy = "Pass --device cpu, or install the build that docs/install.md gives for them, such as cu126 for a V100"
        raise UserError(f"this PyTorch was not built for this GPU or its driver.\n{remedy}.") from None
    torch.set_float32_matmul_precision("high")  # TF32
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN's attention plans anew for each shape, and DPO and RL have many


@torch.no_grad()
def can_cache(model: GPT) -> bool:
    """Whether a token gets the same logits with the KV cache as without. A model is tried once, on a made-up text.

    The cache holds only attention's keys and values. An edit that looks back in any other way finds nothing there.
    """
    if "can_cache" not in vars(model):
        x, was_training = made_up_text(model, 40), model.training
        cache = model.eval().new_cache()
        with torch.autocast(x.device.type, enabled=False):
            wanted, _ = model(x, at=LAST)
            for part in x.split(max(1, x.size(1) - 1), dim=1):  # all but the last id, and then that one
                found, _ = model(part, cache=cache, at=LAST)
        model.train(was_training)
        vars(model)["can_cache"] = is_only_rounding(found - wanted, wanted, x.is_cpu)
        if not model.can_cache:
            note("with this model.py the KV cache gives other logits, so text is sampled without it, which is slower")
    return bool(model.can_cache)


def made_up_text(model: GPT, most: int) -> Tensor:
    """(1, T) ids from all over the vocabulary, on the model's device."""
    places = torch.arange(min(most, model.config.context), device=model.embed.weight.device)
    return places[None] * 7919 % model.config.vocab


def is_only_rounding(difference: Tensor, logits: Tensor, on_cpu: bool) -> bool:
    """A GPU or a TPU rounds the inputs of its matrix products, even in float32."""
    tolerance = 1e-3 if on_cpu else 3e-2
    size = difference.square().mean().sqrt()
    return bool(size <= tolerance * logits.std())


# ---- Memory


def _sizes(config: Config) -> tuple[int, int, int]:
    """The heads, their channels and the feed-forward width. Another kind of model counts as a GPT of its width."""
    heads = getattr(config, "heads", 1)
    head_size = getattr(config, "head_size", config.width)
    return heads, heads * head_size, getattr(config, "ffn_width", 4 * config.width)


def _weights(config: Config) -> int:
    _, attention, ffn = _sizes(config)
    return (config.depth * (4 * attention + 3 * ffn) + 2 * config.vocab) * config.width


def _is_frozen(args: Training) -> bool:
    """As under LoRA."""
    return bool(getattr(args, "rank", None))


def total_memory(device: torch.device) -> float:
    """A device's memory in bytes, or infinity where that is not known."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "xla":
        return math.inf
    if sys.platform == "win32":
        kilobytes = ctypes.c_ulonglong()  # it stays 0 where the firmware does not say
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kilobytes))
        return 1024 * kilobytes.value or math.inf
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):  # a container may be allowed less
        return min(physical, int(Path("/sys/fs/cgroup/memory.max").read_bytes()))
    return physical


def prefer_memory_to_speed() -> None:
    """Have glibc hand back each large tensor after all. The copies made in loading would stay for the run."""
    _glibc("mallopt", _M_MMAP_THRESHOLD, 2**21)


def return_freed() -> None:
    """Loading and saving can make a second copy of the weights, and glibc would keep its memory for the whole run."""
    _glibc("malloc_trim", 0)


def unmap_pages(tokens: np.ndarray) -> None:
    """Each page of a mapped file that has been read counts as this process's memory, until it is handed back."""
    if isinstance(tokens.base, mmap.mmap) and sys.platform != "win32":
        tokens.base.madvise(mmap.MADV_DONTNEED)


def _glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), function):
        getattr(libc, function)(*arguments)

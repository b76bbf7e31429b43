"""Every device and number of processes gives the run of one CPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.fsdp
from helpers import (
    ROOT,
    TINY,
    assert_same_run,
    chat,
    finish,
    log,
    many_ids,
    pretrain,
    prose,
    put,
    python,
    random_model,
    torchrun,
    torchrun_output,
    weights,
    write_chats,
)

import sample
import sft
import train
from extras import lora
from support import checkpoint
from support.machine import Machine, unmap_pages

EXACT = ["--dtype", "float32", "--text", "text.txt"]
DEVICES = [
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")),
    pytest.param("mps", marks=pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Apple GPU")),
]


def wait_for_step(process, step, out="runs/base"):
    path = Path(out, "log.jsonl")
    while process.poll() is None and not (path.exists() and f'"step": {step},' in path.read_text(encoding="utf-8")):
        time.sleep(0.02)


def test_checkpointed_activations_give_equal_gradients_from_less_memory():
    model, x, found = random_model(dropout=0.2), torch.randint(50, (4, 64)), []
    for model.checkpoint_activations in (False, True):
        torch.manual_seed(0)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.numel()) or t, lambda t: t):
            loss = model(x, x)[1]
        found.append((torch.autograd.grad(loss, model.parameters()), sum(kept)))
    torch.testing.assert_close(found[0][0], found[1][0])
    assert found[1][1] < found[0][1] / 4


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("micro_batch", [1, 2, 8])
def test_the_parts_of_all_processes_are_the_batch(replicas, micro_batch):
    machine, seen = Machine("cpu"), []
    machine.replicas, machine.micro_batch = replicas, micro_batch
    for machine.rank in range(replicas):
        parts = machine.micro_batches(
            {"x": torch.arange(7)[:, None], "reward": torch.arange(7), "ids": torch.arange(9)}
        )
        assert all(torch.equal(part["x"][:, 0], part["reward"]) for part in parts)
        assert parts and all(0 < len(part["x"]) <= micro_batch and len(part["ids"]) == 9 for part in parts)
        seen += [row for part in parts for row in part["x"][:, 0].tolist()]
    assert sorted(seen) == list(range(7))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flags", [[], ["--dtype", "float16"], pytest.param(["--compile"], marks=pytest.mark.slow)])
def test_a_gpu_follows_the_cpu(device, flags, trained, capsys):
    chats = [
        "--base",
        str(trained / "runs/base/ckpt_final.pt"),
        "--chats",
        str(trained / "chats.jsonl"),
        "--steps",
        "9",
    ]
    for out, more in [("cpu", ["--device", "cpu"]), ("gpu", ["--device", device, *flags])]:
        pretrain("--steps", 9, "--out", out, *more)
        sft.main([*chats, "--out", f"{out}-chat", *more])
    assert_same_run("cpu", "gpu", 0.1)
    assert_same_run("cpu-chat", "gpu-chat", 0.2)
    sample.main(["--ckpt", str(trained / "runs/chat/ckpt_final.pt"), "--device", device, "--prompt", "the cat"])
    assert capsys.readouterr().out.endswith("sat on the mat\n")


@pytest.mark.slow
def test_two_processes_stop_on_a_signal_and_three_go_on():
    flags = [*TINY, *EXACT, "--batch", 5, "--micro-batch", 2, "--steps", 60, "--optimizer", "adamw"]
    process = torchrun(2, "train.py", *flags)
    wait_for_step(process, 9)
    process.send_signal(signal.SIGTERM)
    said = finish(process, ok=False)
    assert said.count("torchrun --nproc-per-node 2 train.py --resume") == said.count(" documents: ") == 1
    assert "deprecated" not in said and "FutureWarning" not in said
    assert finish(torchrun(3, "train.py", "--resume", "--device", "cpu")).count("step 60: val loss") == 1
    pretrain(*flags, "--out", "alone", "--micro-batch", 5)
    assert_same_run("runs/base", "alone")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "says"),
    [(["--text", "nope.txt"], "does not exist"), (["--batch", 1], "cannot feed"), (["--lr", 1e30], "not finite")],
)
def test_a_mistake_or_a_nan_ends_every_process_with_one_message(flags, says):
    said = finish(torchrun(2, "train.py", *TINY, *EXACT, "--steps", 30, "--weight-decay", 1, *flags), ok=False)
    assert said.count(says) == 1 and "]: Traceback" not in said  # torch puts the rank before a worker's traceback


def edited(code, main="train"):
    """A script that runs some code, and then a stage."""
    opening = f"import os, sys; sys.path.insert(0, {str(ROOT)!r})\nimport json, torch, model, {main}, train\n"
    ending = f"\ntrain.run_script({main}.main)\n"
    return Path(put("edited.py", opening + "rank = os.environ.get('RANK')\n" + code + ending)).resolve()


def alone(script, *flags):
    subprocess.run([python(), script, *map(str, flags), "--out", "alone"], check=True, capture_output=True)


def assert_same_weights(a, b):
    ours, theirs = weights(a), weights(b)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    norms = ([line["grad_norm"] for line in log(out)] for out in (a, b))
    assert next(norms) == pytest.approx(next(norms), rel=1e-3)


HOLDINGS = """
step = train.step
def measured(gpt, optimizer, *rest):
    numbers = step(gpt, optimizer, *rest)
    held = [*gpt.parameters(), *(t for state in optimizer.state.values() for t in state.values())]
    here = sum(getattr(t, "_local_tensor", t).untyped_storage().nbytes() for t in held)
    open(f"held-{rank}", "a").write(f"{here / sum(4 * t.numel() for t in held)} ")
    if rank == "0" and len(open("held-0").read().split()) == 3:
        __import__("signal").raise_signal(15)
    return numbers
train.step = measured
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "more"),
    [
        ("2 --shard", "2 --no-shard", "--optimizer adamw"),
        ("2", "2 --shard", "--tied"),
        ("2 --shard", "1", "--fast --vocab 2400 --checkpoint-activations"),
        ("3 --shard", "2", "--model relm"),
    ],
)
def test_either_engine_gives_one_processs_weights_through_a_stop(first, then, more):
    """The shares are unequal: five rows in micro-batches of one, and fewer rows to validate on than processes."""
    if "--fast" in more:
        many_ids()
    flags = [*"--depth 2 --width 32 --context 32 --batch 5 --steps 6 --eval-every 2 --device cpu".split(), *EXACT]
    flags += ["--val-text", put("val.txt", "the dog flew under a hill"), *more.split()]
    train.main([*flags, "--out", "alone"])
    (processes, *engine), script = first.split(), edited(HOLDINGS)
    said = finish(torchrun(processes, script, *flags, "--micro-batch", 1, *engine), ok=False)
    assert "To go on" in said, said
    stopped = checkpoint.read("runs/base/ckpt_000003.pt")
    for name, state in stopped["optimizer"].items():
        assert all(type(t) is torch.Tensor and t.shape in ((), stopped["model"][name].shape) for t in state.values())
    said = finish(torchrun(then[0], script, "--resume", *then.split()[1:]))
    assert_same_run("runs/base", "alone")
    assert_same_weights("runs/base", "alone")
    assert "UserWarning" not in said and "FutureWarning" not in said

    held = [float(share) for share in Path("held-0").read_text().split()]
    before = 1 / int(processes) if engine else 1
    after = 1 / int(then[0]) if "--shard" in (then.split()[1:] or engine) else 1
    assert held == pytest.approx([before] * 3 + [after] * 3, abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "dtype"), [(sft, "float32"), (sft, "float16"), (lora, "bfloat16")])
def test_sharded_fine_tuning_replays_validates_and_samples(stage, dtype, trained, monkeypatch, capsys):
    chats = write_chats("c.jsonl", [chat(prose(1 + i % 3, i), prose(1 + i % 4, -i)[: 2 + 3 * i]) for i in range(30)])
    flags = ["--base", str(trained / "runs/chat/ckpt_final.pt"), "--chats", chats, "--dtype", dtype]
    flags += "--steps 4 --batch 3 --micro-batch 1 --val-frac 0.1 --replay 1 --eval-every 2 --device cpu".split()
    stage.main([*flags, "--out", "alone"])
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    said = finish(torchrun(2, stage.__file__, *flags, "--shard", "--out", "run"))
    assert_same_run("run", "alone", 1e-4 if dtype == "float32" else 0.05)
    if dtype == "float32":
        assert_same_weights("run", "alone")
        assert re.findall("after: .*", said) == re.findall("after: .*", capsys.readouterr().out) != []


FORK = """
init = model.GPT.__init__
def with_more(self, config):
    init(self, config)
    self.expert, self.never = torch.nn.Linear(32, 32), torch.nn.Linear(32, 32, bias=False)
model.GPT.__init__ = with_more
def loss(gpt, batch, args):  # it never calls GPT.forward, and only some rows reach the expert
    states = gpt.states(batch["x"])
    if batch["x"][0, 0] % 4 == 0:
        states = states + gpt.expert(states)
    return {"loss": gpt.loss(gpt.logits(states), batch["y"], batch["loss_mask"]), "size": states.std()}
train.next_token_loss = loss
"""


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["--no-shard", "--shard"])
def test_a_loss_of_ones_own_with_weights_that_some_rows_or_all_leave_unused(engine):
    flags, script = [*TINY, *EXACT, "--steps", 8, "--batch", 3, "--micro-batch", 1], edited(FORK)
    if engine == "--shard":  # there, an unused weight has a gradient of zero, where it would have none
        if not hasattr(torch.distributed.fsdp.FSDPModule, "set_reduce_scatter_unused_params"):
            pytest.skip("this version of FSDP cannot leave a weight unused")
        script = edited(FORK + ZEROS)
    alone(script, *flags)
    finish(torchrun(2, script, *flags, engine))
    assert_same_weights("runs/base", "alone")


ZEROS = """
if not rank:
    every = lambda gpt: sum(map(torch.sum, gpt.parameters()))
    train.next_token_loss = lambda gpt, *rest: {"loss": loss(gpt, *rest)["loss"] + 0 * every(gpt)}
"""


@pytest.mark.slow
def test_gradients_are_exchanged_once_a_step_and_during_the_backward_pass():
    script = edited("""
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
init = torch.nn.parallel.DistributedDataParallel.__init__
def record(what):
    open(f"events-{rank}", "a").write(what)
def watched(self, module, **more):
    init(self, module, **more, bucket_cap_mb=0.01)
    self.register_comm_hook(None, lambda group, bucket: record("x") or allreduce_hook(group, bucket))
    module.model.embed.weight.register_hook(lambda gradient: record("b"))  # the end of a backward pass
torch.nn.parallel.DistributedDataParallel.__init__ = watched
""")
    finish(torchrun(2, script, *TINY, *EXACT, "--steps", 3, "--batch", 6, "--micro-batch", 1))
    assert re.fullmatch("(bbx+bx){3}", Path("events-0").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["--no-shard", "--shard"])
def test_two_compiled_processes_give_the_run_of_one(engine):
    script = edited("""
def counting(graph, inputs):
    open(f"graphs-{rank}", "a").write("g")
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)  # all but generating the code
compile = torch.compile
torch.compile = lambda *args, **more: compile(*args, **more, backend=counting)
""")
    flags = [*TINY, *EXACT, "--steps", 6, "--micro-batch", 1]
    finish(torchrun(2, script, *flags, "--compile", engine))
    assert Path("graphs-0").read_text() == "g" or engine == "--shard"  # whose gathering comes between the blocks
    pretrain(*flags, "--out", "alone")
    assert_same_run("runs/base", "alone")


@pytest.mark.slow
@pytest.mark.parametrize("fails", [True, False])
def test_a_bug_on_one_process_ends_them_all_and_none_waits_to_leave_the_group(fails):
    script = edited(f"""
destroy, batch_at = torch.distributed.destroy_process_group, train.batch_at
torch.distributed.destroy_process_group = lambda: open("left", "a").write(rank) and destroy()
train.batch_at = lambda rows, n, *rest: 1 / 0 if {fails} and (rank, n) == ("1", 2) else batch_at(rows, n, *rest)
""")
    said = finish(torchrun(2, script, *TINY, *EXACT, "--steps", 4), ok=not fails)
    assert ("ZeroDivisionError" in said) == fails and Path("left").exists() != fails


@pytest.mark.slow
@pytest.mark.parametrize("main", ["train", "sft"])
def test_a_machine_that_cannot_see_the_runs_folder_is_found_before_any_work(main, trained):
    Path("1").mkdir()
    flags = [*TINY, *EXACT] if main == "train" else ["--base", trained / "runs/base/ckpt_final.pt", "--device", "cpu"]
    flags += ["--chats", trained / "chats.jsonl"] * (main == "sft")
    said = finish(torchrun(2, edited("os.chdir(rank if rank == '1' else '.')", main), *flags), ok=False)
    assert said.count("on a shared disk") == 1 and not Path("data").exists() and not list(Path("runs").glob("*/*"))


@pytest.mark.slow
def test_nobody_waits_long_for_a_process_that_has_ended_before_they_met():
    """As on a second machine that finds no checkpoint to resume, where torchrun can end only its own processes."""
    script = edited("""
if rank == "1":
    sys.exit(0)
from support import distributed
distributed._MEETING /= 50
""")
    assert "some processes have not started" in finish(torchrun(2, script, *TINY, *EXACT), ok=False)


@pytest.mark.slow
def test_the_lesson_on_all_reduce_gets_the_whole_batchs_gradient():
    lines = re.findall(r"size (\S+), off by (\S+)", torchrun_output(2, "-m", "lessons.all_reduce"))
    sizes, errors = np.array(lines, float).T
    assert sizes.max() > 0.01 and errors.max() < 1e-6


@pytest.fixture
def two_machines():
    """Two network namespaces, joined by a virtual cable and to nothing else: their names, and the first address."""
    names = [f"flatgpt-{os.getpid()}-{i}" for i in range(2)]

    def ip(command, check=True):
        return subprocess.run(["ip", *command.split()], capture_output=True, check=check).returncode

    if not shutil.which("ip") or ip(f"netns add {names[0]}", check=False):
        pytest.skip("network namespaces need Linux, iproute2 and root")
    try:
        ip(f"netns add {names[1]}")
        if ip(f"-n {names[0]} link add wire0 type veth peer name wire1 netns {names[1]}", check=False):
            pytest.skip("this kernel has no virtual cables")
        for i, name in enumerate(names):
            for command in (f"address add 198.18.0.{i + 1}/30 dev wire{i}", f"link set wire{i} up", "link set lo up"):
                ip(f"-n {name} {command}")
        yield names, "198.18.0.1"
    finally:
        for name in names:
            ip(f"netns delete {name}", check=False)


@pytest.mark.slow
def test_two_machines_give_the_run_of_one(two_machines):
    """The command of docs/scaling.md. Neither machine's own name leads to an address that the other can reach."""
    (names, first), flags = two_machines, [*TINY, *EXACT, "--steps", "12"]
    env = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"} | {"OMP_NUM_THREADS": "1"}
    processes = []
    try:
        for node, name in enumerate(names):
            launcher = (
                f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr {first} --nproc-per-node 1"
            )
            command = ["ip", "netns", "exec", name, sys.executable, *launcher.split(), str(ROOT / "train.py"), *flags]
            output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
            processes.append(subprocess.Popen(command, env=env, **output))
        said = [finish(process) for process in processes]
    finally:
        for process in processes:
            process.terminate()
    assert "on 2 x cpu" in said[0] and "val loss" not in said[1] and "deprecated" not in "".join(said)
    pretrain(*flags, "--out", "alone")
    assert_same_run("runs/base", "alone")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells what is resident in this way")
def test_the_pages_of_a_token_file_are_handed_back_and_can_be_read_again():
    def resident():
        return int(re.search(r"(?s)tokens\.bin\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text())[1])

    np.ones(2**21, np.uint16).tofile("tokens.bin")
    tokens = np.memmap("tokens.bin", np.uint16, "r", offset=128)
    total = tokens.sum()
    assert resident() > 4000
    unmap_pages(tokens)
    assert resident() == 0 and tokens.sum() == total


@pytest.mark.skipif(
    sys.platform != "linux" or Machine("cpu").dtype != torch.bfloat16, reason="needs Linux and bfloat16"
)
def test_products_of_ever_new_shapes_do_not_add_up_in_memory():
    program = """if True:
        import os, torch
        from support.machine import Machine
        for name in [name for name in os.environ if name.endswith("CACHE_CAPACITY")]:  # another test's Machine set them
            del os.environ[name]
        Machine("cpu")
        for rows in range(64, 564):
            torch.ones(rows, 64).bfloat16() @ torch.ones(64, 64).bfloat16()
            print(open("/proc/self/statm").read().split()[1])  # the resident pages
    """
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    pages = list(map(int, output.split()))
    assert pages[-1] - pages[250] < 0.25 * (pages[250] - pages[0])

"""A watched program does nothing twice, loses no signal, and its threads notice nothing."""

import contextlib
import functools
import logging
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import uuid
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from planting import planted
from torch.utils.checkpoint import checkpoint
from watching import assert_clean, gaps, kinds, text, watcher

from harness import op
from harness.watching.twin_calls import TwinCalls


@pytest.fixture
def watch(tmp_path):
    (tmp_path / "watches").mkdir()
    return watcher(tmp_path / "watches")


@pytest.fixture
def in_twin(monkeypatch):
    """Has a function called before each op of a twin."""

    def arrange(function):
        call = TwinCalls.__call__
        monkeypatch.setattr(TwinCalls, "__call__", lambda *args: (function(), call(*args))[1])

    return arrange


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@op("(Tensor x, str way, str place) -> Tensor", fake=lambda x, way, place: torch.empty_like(x))
def sends(x, way, place):
    if way == "torch.save":
        torch.save(x, f"{place}/{uuid.uuid4()}")
    elif way == "sqlite":
        sqlite3.connect(f"{place}/{uuid.uuid4()}").execute("create table t(x)")
    else:
        with socket.socket(type=socket.SOCK_DGRAM) as sender:
            sender.sendto(b"1", ("127.0.0.1", int(place)))
    return x * 2


@pytest.mark.parametrize("way", ["torch.save", "sqlite"])
def test_a_kernel_writes_its_file_once(watch, tmp_path, way):
    (folder := tmp_path / "out").mkdir()
    with watch() as run:
        torch.compile(lambda x: sends(x, way, str(folder)), backend="aot_eager")(torch.ones(2))
    assert len(list(folder.iterdir())) == 1 and not run.failed


def test_a_kernel_sends_its_message_once(watch):
    with socket.socket(type=socket.SOCK_DGRAM) as receiver, watch() as run:
        receiver.bind(("127.0.0.1", 0))
        port = str(receiver.getsockname()[1])
        torch.compile(lambda x: sends(x, "udp", port), backend="aot_eager")(torch.ones(2))
        assert receiver.recv(9) == b"1"
        with pytest.raises(BlockingIOError):
            receiver.recv(9, socket.MSG_DONTWAIT)
    assert not run.failed and "may not use the network" in text(run)


def test_no_process_of_the_watch_has_the_programs_socket(watch):
    with socket.create_server(("127.0.0.1", 0)) as listener, watch() as run:
        listener.set_inheritable(True)
        torch.compile(lambda x: past_the_end(x, 0), backend="eager")(torch.ones(2))
        children = [x for x in psutil.Process().children() if "serve(60)" in " ".join(x.cmdline())]
        assert children and not any(each.net_connections() for each in children)
    assert_clean(run)


@op("(Tensor x, int stray) -> Tensor", fake=lambda x, stray: torch.empty_like(x))
def past_the_end(x, stray):
    if stray:
        x.as_strided([stray], [1], x.numel()).zero_()
    return torch.fmax(x, x) * 2


def test_what_only_a_trial_shows_is_found_in_another_process(watch):
    with watch() as run:
        torch.compile(lambda x: past_the_end(x, 1), backend="eager")(torch.ones(4)[:2])
    assert "contract" in kinds(run) and "writes outside the view" in text(run)


def test_a_kernel_that_only_a_library_holds_is_sent_too(watch):
    library = torch.library.Library("harm", "FRAGMENT")
    library.define("keeps(Tensor x) -> Tensor")
    buffer = torch.zeros(2)
    library.impl("keeps", lambda x: buffer.copy_(x), "CPU")
    torch.library.register_fake("harm::keeps", torch.empty_like, lib=library)
    with watch() as run:
        torch.compile(lambda x: torch.ops.harm.keeps(x), backend="eager")(torch.ones(2))
    assert "returns again on the next call" in text(run)


BREACHES = {
    "": lambda x: x * 2,
    "does not declare as mutated": lambda x: x.add_(1) * 2,
    "shares memory with its argument": lambda x: x[:],
    "its fake kernel says": lambda x: x.double(),
    "changes the shape or the memory": lambda x: x.set_(x.clone()) * 2,
}


@pytest.mark.parametrize("said", BREACHES)
def test_the_real_call_shows_a_breach_of_an_op_that_may_communicate(watch, monkeypatch, said):
    calls = []

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def reduces(x):
        calls.append(os.getpid())
        return BREACHES[said](x)

    monkeypatch.setenv("RANK", "0")
    with watch() as run:
        torch.compile(lambda x: reduces(x), backend="eager")(torch.ones(2))
    assert len(calls) == 1 and ("contract" in kinds(run)) == bool(said) and said in text(run)
    assert "so the kernel may communicate" in text(run)


@pytest.mark.parametrize("undone_by", [0.5, 0.6])
def test_a_recorded_kernel_runs_on_other_operands_only_elsewhere(watch, undone_by):
    def moves_a_scale(graph, examples):
        return lambda x: [past_the_end(x.sin() * 2, 0) * undone_by + 1]

    with watch() as run, torch.profiler.profile() as profile:
        torch.compile(lambda x: past_the_end(x.sin(), 0) + 1, backend=moves_a_scale)(torch.rand(64))
    assert [each.name for each in profile.events()].count("aten::fmax") == 1
    assert kinds(run) == ["output"] * (undone_by != 0.5), text(run)


def test_a_kernel_that_waits_for_a_thread_of_the_program(watch):
    with ThreadPoolExecutor(1) as pool, watch() as run:

        @op("(Tensor x) -> Tensor", fake=torch.empty_like)
        def offloads(x):
            return pool.submit(torch.mul, x, 2).result()

        assert torch.compile(lambda x: offloads(x), backend="eager")(torch.ones(1)) == 2
    assert not run.failed and gaps(run) == ["contract"]


COUNTER = torch.zeros(1)


@torch.compiler.allow_in_graph
def counts(x):
    if not torch._subclasses.fake_tensor.is_fake(x):
        COUNTER.add_(1)
    return x * 2


def test_a_function_in_the_graph_writes_to_no_tensor_of_the_program_twice(watch):
    with watch() as run:
        torch.compile(lambda x: counts(x), backend="eager")(torch.ones(1))
    assert COUNTER == 1 and gaps(run) == ["unsafe"]


class ShutdownError(Exception):
    pass


@pytest.fixture
def handler():
    def install(function):
        signal.signal(signal.SIGUSR1, function)
        return function

    earlier = signal.getsignal(signal.SIGUSR1)
    yield install
    signal.signal(signal.SIGUSR1, earlier)


def once(function):
    calls = []
    return lambda *_: calls or (calls.append(1), function())


@pytest.mark.parametrize("place", ["twin", "call"])
def test_what_a_handler_raises_reaches_the_program_and_is_no_finding(
    watch, in_twin, handler, place
):
    @handler
    def raises(*_):
        raise ShutdownError

    send = once(lambda: signal.raise_signal(signal.SIGUSR1))
    in_twin(send if place == "twin" else lambda: None)
    backend = planted(lambda *_: send() and None) if place == "call" else "eager"
    with watch() as run:
        compiled = torch.compile(lambda x: x.sin() + 1, backend=backend)
        with pytest.raises(ShutdownError):
            compiled(torch.ones(2))
        assert signal.getsignal(signal.SIGUSR1) is raises and torch.is_grad_enabled()
        compiled(torch.ones(2))
    assert not run.failed and not run.cut_short and run.summary()["calls_checked"] == 1, text(run)


def test_a_handler_runs_at_once_and_is_no_part_of_the_twin(watch, in_twin, handler, caplog):
    total = torch.zeros(1)

    @handler
    def drains(*_):
        logging.getLogger("server").warning("draining")
        total.add_(1)

    in_twin(once(lambda: (signal.raise_signal(signal.SIGUSR1), seen.append(float(total)))))
    with watch() as run:
        seen = []
        torch.compile(lambda x: past_the_end(x.sin(), 0), backend="eager")(torch.ones(2))
    assert_clean(run)
    assert seen == [1] and caplog.messages.count("draining") == 1


def test_other_threads_see_nothing_of_a_twin(watch, in_twin):
    def look():
        with warnings.catch_warnings(record=True) as caught:
            warnings.warn("Mind this.", stacklevel=1)
        is_in_mode = torch.utils._python_dispatch.is_in_torch_dispatch_mode()
        return len(caught), is_in_mode, other(torch.zeros(1)).item(), torch.get_rng_state().sum()

    def step(x):
        return checkpoint(lambda x: torch.dropout(x.exp(), 0.5, True), x, use_reentrant=False).sum()

    seen, x = [], torch.ones(64, requires_grad=True)
    with watch(calls=1) as run, warnings.catch_warnings():
        warnings.simplefilter("always")
        other = torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")
        in_thread(look)
        in_twin(lambda: seen.append(in_thread(look)))
        torch.compile(step, backend="aot_eager")(x).backward()
        assert len(seen) > 5 and set(map(str, seen)) == {str(in_thread(look))}
    assert_clean(run, backward=1)


DRAWS = [
    lambda x: torch.rand_like(x) + torch.randn(8),
    lambda x: torch.randint(9, (8,)) + torch.randperm(8) + x.bernoulli(0.5),
    lambda x: torch.multinomial(x, 8) + torch.normal(x, 1.0) + x.clone().exponential_(),
    lambda x: torch.nn.functional.rrelu(-x, training=True) + torch.poisson(x),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_a_twin_draws_eagers_numbers_from_generators_of_its_own(watch, draw):
    def program():
        torch.manual_seed(0)
        return torch.compile(draw, backend="eager")(torch.ones(8)).tolist(), torch.rand(1)

    with watch() as run:
        watched = program()
    assert_clean(run)
    assert watched == program()


@pytest.mark.parametrize("rows", [2, 5 << 14], ids=["copied", "lent"])
@pytest.mark.parametrize("is_read", [False, True], ids=["beside", "inside"])
def test_another_threads_write_is_no_finding(watch, rows, is_read):
    cache = torch.zeros(rows, 64)

    def meanwhile(args, outputs):
        if not torch.compiler.is_compiling() and args[0].data_ptr() == cache.data_ptr():
            pool.submit(cache[1].add_, 1).result()

    def backend(graph, examples):
        return planted(meanwhile)(graph, examples)

    with ThreadPoolExecutor(1) as pool, watch(memory=16) as run:
        pool.submit(int).result()
        torch.compile(lambda x: x[:2].sum(), backend=backend)(cache if is_read else cache[0])
    assert not kinds(run) and gaps(run) == ["threads"] * (is_read or rows == 2), text(run)


@contextlib.contextmanager
def a_busy_thread():
    done = threading.Event()
    thread = threading.Thread(target=lambda: all(not done.wait(0.0001) for _ in iter(int, 1)))
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (lambda args, outputs: [outputs[0] + 1], "output"),
        (lambda args, outputs: args[0].as_strided([1], [1], 3).add_(1), "mutation"),
    ],
    ids=["output", "mutation"],
)
def test_a_fault_is_still_found_while_other_threads_run(watch, fault, kind):
    with watch() as run, a_busy_thread():
        torch.compile(lambda x: x * 2, backend=planted(fault))(torch.zeros(4)[:2])
    assert kinds(run) == [kind], text(run)


def test_a_long_check_says_so_once(watch, in_twin, monkeypatch, capsys):
    for limit, times in ((600, 0), (0, 1)):
        monkeypatch.setattr("harness.watching.process_state.SAYS_AFTER", limit)
        with watch():
            torch.compile(torch.sin, backend="eager")(torch.ones(2))
        assert capsys.readouterr().err.count("harness watch: checking call 1 of") == times


COUNTS = """
import os, signal, sys
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
signal.signal(signal.SIGUSR1, lambda *_: (print(len(got)), sys.exit()))
print(os.getpid(), flush=True)
while True:
    signal.pause()
"""


@contextlib.contextmanager
def serving(project):
    project.write("main.py", COUNTS, "")
    (temporary := project.root / "tmp").mkdir()
    with subprocess.Popen(
        [sys.executable, "-m", "harness", "watch", "main.py"],
        cwd=project.root,
        env=os.environ | {"TMPDIR": str(temporary)},
        stdout=subprocess.PIPE,
        start_new_session=True,
    ) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(project, send):
    with serving(project) as process:
        (program,) = [x for x in psutil.Process(process.pid).children() if "main.py" in x.cmdline()]
        # With the wrapper stopped, one that it passes on cannot merge with the first.
        process.send_signal(signal.SIGSTOP)
        send(process.pid, signal.SIGTERM)
        while program.status() != psutil.STATUS_SLEEPING:
            time.sleep(0.01)
        process.send_signal(signal.SIGCONT)
        while int(_pending(process.pid), 16):
            time.sleep(0.01)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.read() == b"1\n"


def _pending(pid):
    with Path(f"/proc/{pid}/status").open() as status:
        return next(line.split()[1] for line in status if line.startswith("ShdPnd"))


def test_a_kill_of_the_wrapper_ends_the_program_and_leaves_no_folder(project):
    with serving(project) as process:
        assert list((project.root / "tmp").iterdir())
        process.kill()
        assert process.stdout.read() == b""
    assert not list((project.root / "tmp").iterdir())


def test_an_empty_entry_of_the_path_stays(project):
    project.write("mine.py", "", "")
    project.write("bin/main.py", "import mine; print('imported')", "")
    command = [sys.executable, "-m", "harness", "watch", "bin/main.py"]
    environment = os.environ | {"PYTHONPATH": ":x"}
    done = subprocess.run(command, cwd=project.root, env=environment, capture_output=True)
    assert done.stdout == b"imported\n"


def test_the_wrapper_ends_though_its_parent_ignores_children(project):
    command = [sys.executable, "-m", "harness", "watch", "true"]
    ignore = functools.partial(signal.signal, signal.SIGCHLD, signal.SIG_IGN)
    done = subprocess.run(command, preexec_fn=ignore, capture_output=True, timeout=120)
    assert done.returncode == 1 and b"Nothing was compiled" in done.stderr


def test_a_kernel_can_catch_what_a_handler_raises(watch, handler, monkeypatch):
    @handler
    def raises(*_):
        raise ShutdownError

    @op("(Tensor x) -> Tensor", fake=torch.empty_like)
    def falls_back(x):
        with contextlib.suppress(ShutdownError):
            signal.raise_signal(signal.SIGUSR1)
        return x * 2

    monkeypatch.setenv("RANK", "0")
    with watch() as run:
        assert torch.compile(lambda x: falls_back(x), backend="eager")(torch.ones(1)) == 2
    assert not run.failed


def test_a_fork_during_a_check_keeps_its_handlers(watch, in_twin, handler):
    @handler
    def raises(*_):
        raise ShutdownError

    def fork():
        if not (child := os.fork()):
            try:
                signal.raise_signal(signal.SIGUSR1)
            finally:
                os._exit(7 * (sys.exc_info()[0] is ShutdownError))
        endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    endings = []
    in_twin(once(lambda: in_thread(fork)))
    with watch():
        torch.compile(torch.sin, backend="eager")(torch.ones(1))
    assert endings == [7]


def test_a_new_trace_sets_no_generator_back(watch):
    drawn = []

    @torch.compiler.assume_constant_result
    def meanwhile():
        drawn.append(in_thread(lambda: torch.rand(1).item()))
        return 2

    drop = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    with watch() as run:
        compiled = torch.compile(lambda x: x * meanwhile(), backend="eager", options=drop)
        compiled(torch.ones(2)), compiled(torch.ones(1))
    assert_clean(run)
    assert len(drawn) == 2 and torch.rand(1).item() != drawn[1]

"""The entry point of a worker, of a template that forks workers, or of a tokenizer's process. It is run by its path:

    launch.py CHANNEL_FD ARENA_FD LEASE_BASE BUSY_POLL_NS SERVER_PID [TITLE]
    launch.py template CONTROL_FD SERVER_PID [IMPLEMENTATION...]
    launch.py tokenizer CHANNEL_FD SERVER_PID

It finds Despina by its own location and adds nothing to `sys.path`, so the interpreter that runs
it need not have Despina installed and sees none of the server's other packages.
"""

import ctypes
import functools
import importlib.util
import os
import signal
import sys
import threading
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_WATCH_SECONDS = 0.5


def _die_with_server(server_pid: int) -> None:
    """Has this process killed when the server dies. The channel's end would not stop a worker stuck in a model."""
    prctl = getattr(ctypes.CDLL(None), "prctl", None)
    if not prctl or prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL)):
        threading.Thread(target=_poll_for_server_death, args=[server_pid], name="watch-server", daemon=True).start()
    if os.getppid() != server_pid:
        sys.exit("the server has gone")


def _poll_for_server_death(server_pid: int) -> None:
    """Polls for the server's death, where the kernel cannot signal it. A model that holds the GIL escapes this."""
    while os.getppid() == server_pid:
        time.sleep(_WATCH_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


def _leave_signals_to_the_server() -> None:
    """Ignores SIGINT and SIGTERM: an init system may signal all processes, and the server needs workers to drain."""

    def handle(handler: "signal._HANDLER") -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, handler)

    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # an embedding program may have blocked some
    handle(lambda *_: None)  # SIG_IGN would be inherited by programs that the model runs
    os.register_at_fork(after_in_child=lambda: handle(signal.SIG_DFL))


def _import_package_by_path(folder: Path) -> None:
    spec = importlib.util.spec_from_file_location(folder.name, folder / "__init__.py")
    assert spec and spec.loader
    sys.modules[folder.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _import_despina() -> None:
    """Imports `despina` and Triton's two modules from beside this file, without using `sys.path`."""
    here = Path(__file__).resolve().parent
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    _import_package_by_path(here.parent)
    for name in ("triton_python_backend_utils", "c_python_backend_utils"):
        _import_package_by_path(here.parent.with_name(name))


def _join_server(server_pid: int) -> None:
    """Ties this process to the server. A fork inherits neither setting."""
    _die_with_server(server_pid)
    _leave_signals_to_the_server()


def _main() -> None:
    arguments, is_template = sys.argv[1:], sys.argv[1] == "template"
    del sys.argv[1:]  # some models parse the command line
    server_pid = int(arguments[2 if is_template or arguments[0] == "tokenizer" else 4])
    _join_server(server_pid)
    _import_despina()
    from despina.core.system.cpu_policy import use_batch_scheduling

    use_batch_scheduling()
    if arguments[0] == "tokenizer":
        from despina.runtime.tokenizer_process import serve

        serve(int(arguments[1]))
        return

    from despina.runtime.forking.loop import ForkRequest
    from despina.runtime.process_runtime import run_template, run_worker

    rejoin = functools.partial(_join_server, server_pid)
    if is_template:
        run_template(int(arguments[1]), arguments[3:], rejoin)
    else:
        channel_fd, arena_fd, lease_base, busy_poll_ns = map(int, arguments[:4])
        run_worker(ForkRequest(channel_fd, arena_fd, lease_base, busy_poll_ns), rejoin)


if __name__ == "__main__":
    _main()
elif __name__ == "__mp_main__":  # a child that the model spawns with multiprocessing imports the model again
    _import_despina()

    from despina.runtime.gpu.variable import hold_if_parent_does

    hold_if_parent_does()

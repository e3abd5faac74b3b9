"""Workers on this machine start as forks of one process that has imported torch already.

Ray starts a new process for every actor, about seven in a round, and each would spend up to six seconds on
imports. Ray runs this file in place of Python. It sends its command to the server, and acts as the fork's proxy.
"""

import gc
import importlib
import json
import os
import runpy
import select
import shlex
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

# Importing these starts neither CUDA nor a connection, which a fork could not inherit.
_LIBRARIES = ("ray.data", "ray.train.torch", "timm", "cv2", "scipy.optimize", "sklearn.preprocessing")
_PACKAGE = (
    "gramsld_ray.detectors.families.dinov2",
    "gramsld_ray.inference.tasks.detection",
    "gramsld_ray.training.tasks.detector",
)


@contextmanager
def start_fork_server(directory: str, environment: Mapping[str, str], with_package: bool = True) -> Iterator[str]:
    """Yields a command for Ray's `py_executable`. Only the owner of `directory` can reach the server."""
    address = f"{directory}/warm"
    modules = _LIBRARIES + _PACKAGE if with_package else _LIBRARIES
    path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))} if with_package else {}
    variables = {**os.environ, **environment, **path}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen(256)
        command = [sys.executable, "-P", __file__, "serve", str(listener.fileno()), *modules]
        server = subprocess.Popen(
            command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], env=variables, start_new_session=True
        )
    with server:
        try:
            yield shlex.join([sys.executable, "-I", "-S", __file__, address])
        finally:
            server.kill()


def _run_proxy(address: str, arguments: list[str]) -> None:
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b"\0"], [1, 2])
        connection.sendall(json.dumps([arguments, dict(os.environ), os.path.realpath(".")]).encode() + b"\n")
        connection.recv(1)


def _serve_forks(listener: socket.socket, modules: list[str]) -> None:
    for module in modules:
        importlib.import_module(module)
    # The collector would otherwise write to every shared page.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # Standard input closes when the driver ends, however it ends.
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                _run_worker(connection)
                return


def _run_worker(connection: socket.socket) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Ray ends a worker's whole process group.
    os.setsid()
    for target_descriptor, descriptor in enumerate(socket.recv_fds(connection, 1, 2)[1], 1):
        os.dup2(descriptor, target_descriptor)
        os.close(descriptor)
    sys.argv, environment, directory = json.loads(connection.makefile("rb").readline())
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(directory)
    # This is how Ray hands a job's code to a worker.
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))

    def exit_with_proxy() -> None:
        connection.recv(1)
        os._exit(1)

    threading.Thread(target=exit_with_proxy, daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        _serve_forks(socket.socket(fileno=int(sys.argv[2])), sys.argv[3:])
    else:
        _run_proxy(sys.argv[1], sys.argv[2:])

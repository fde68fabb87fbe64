"""Runs fairseq's commands in forks of one process, which has imported torch and fairseq already.

Those imports take longer than most of a test's commands do. `serving(folder)` writes a script of
the same name for each command. It hands its arguments, environment and streams to a new fork.
"""

import contextlib
import json
import os
import shlex
import socket
import sys

# fairseq-train is not among them, since it sets up its log before it imports fairseq.
COMMANDS = ["generate", "hydra-generate", "interactive", "plugin"]
SCRIPTS = os.path.dirname(sys.executable)
STREAMS = [0, 1, 2]


@contextlib.contextmanager
def serving(folder):
    """Yield the environment in which the commands, and `warm-python SCRIPT`, are forks."""
    import subprocess

    programs = {f"fairseq-{name}": [f"{SCRIPTS}/fairseq-{name}"] for name in COMMANDS}
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := str(folder / "socket"))
        listener.listen()
        for name, words in (programs | {"warm-python": []}).items():
            client = shlex.join([sys.executable, "-S", __file__, address, *words])
            (folder / name).write_text(f'#!/bin/sh\nexec {client} "$@"\n')
            (folder / name).chmod(0o755)
        path = os.pathsep.join([str(folder), SCRIPTS, os.environ["PATH"]])
        environment = os.environ | {"PATH": path, "OMP_NUM_THREADS": "1"}
        with subprocess.Popen(
            [sys.executable, __file__], stdin=listener, env=environment
        ) as server:
            listener.close()  # If the server dies, a command then fails, and does not wait.
            try:
                yield environment
            finally:
                server.kill()


def ask(address, *arguments):
    """Have the server run a Python script, and return its exit status."""
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], STREAMS)
        server.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        return int(server.recv(16))


def wait_for_a_command():
    """Serve for ever. This returns only in a fork, which has become the command's process."""
    listener = socket.socket(fileno=0)
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            break
        client.close()
    _, streams, *_ = socket.recv_fds(client, 1, len(STREAMS))
    sys.argv, folder, environment = json.loads(client.makefile().readline())
    if command := os.fork():
        client.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(command, 0)[1]))
        os._exit(0)
    listener.detach()
    for received, stream in zip(streams, STREAMS, strict=True):
        os.dup2(received, stream)
        os.close(received)
    # Python's stream objects remember what kind of file they were opened on.
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


def serve():
    import gc
    import runpy

    import fairseq  # noqa: F401

    import fairseq_plugin

    gc.freeze()
    wait_for_a_command()
    if os.environ.get("FAIRSEQ_PLUGIN") == "1":  # A new process does this as it imports fairseq.
        fairseq_plugin.enable()
    sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    sys.exit(ask(*sys.argv[1:]) if sys.argv[1:] else serve())

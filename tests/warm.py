"""A stand-in for the `python` command, whose scripts find heavy libraries already imported.

Importing torch takes a new interpreter seconds, and a framework longer. So a server imports them
once, and forks for each script. The script gets the command's arguments, folder, environment and
standard streams, and its own session. It ends as any Python program does, and the command then ends
likewise. Our own package is never imported beforehand.

Tests of starting, of imports and of job control need a true interpreter.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import types

# The libraries read these on import, so each value needs a server of its own.
READ_ON_IMPORT = ("OMP_NUM_THREADS", "HF_HUB_OFFLINE")


def python(*libraries):
    """Return the command.

    conftest.py names the folder for the servers' sockets, and the process that they end with.
    """
    if sys.platform != "linux":
        return [sys.executable]
    return [sys.executable, "-I", "-S", __file__, "request", ",".join(["torch", *libraries])]


def _connected(libraries):
    """Return a connection to the server of these libraries, after starting it if there is none."""
    import fcntl
    import zlib

    identity = repr([libraries, *map(os.environ.get, READ_ON_IMPORT)])
    address = os.path.join(os.environ["WARM_FOLDER"], str(zlib.crc32(identity.encode())))
    with open(f"{address}.log", "a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not os.path.exists(address):
            with socket.create_server(address, family=socket.AF_UNIX) as listener:
                command = [
                    sys.executable,
                    "-P",
                    __file__,
                    "serve",
                    libraries,
                    str(listener.fileno()),
                ]
                # Python notes at its start whether stdout can seek, and a script's is usually a
                # pipe.
                streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": log}
                subprocess.Popen(
                    command,
                    pass_fds=[listener.fileno()],
                    cwd="/",
                    start_new_session=True,
                    **streams,
                )
        fcntl.flock(log, fcntl.LOCK_UN)  # The server has the file open too.
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    return connection


def _request(libraries, *arguments):
    connection = _connected(libraries)
    socket.send_fds(connection, [b"."], [0, 1, 2])
    connection.sendall(json.dumps([arguments, os.getcwd(), dict(os.environ)]).encode() + b"\n")
    if not (answer := connection.recv(16)):
        sys.exit(f"The server has failed. Its log is in {os.environ['WARM_FOLDER']}.")
    if (code := int(answer)) < 0:
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def _accepted(listener):
    """Fork for each connection, and return it in the child."""
    session = os.pidfd_open(int(os.environ["WARM_SESSION"]))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while session not in select.select([listener, session], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            listener.close()
            os.close(session)
            return connection
        connection.close()
    os._exit(0)


def _report_end(script, connection):
    """Send the script's exit code.

    If the command goes first, as on a timeout, the script is ended.
    """
    try:
        if connection in select.select([connection, os.pidfd_open(script)], [], [])[0]:
            os.killpg(script, signal.SIGKILL)
        connection.sendall(b"%d" % os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]))
    finally:
        os._exit(0)


def _run(arguments):
    """Do what the interpreter does with these arguments."""
    sys.modules["numpy"].random.seed()
    sys.modules["torch"].seed()
    sys.modules["warm"] = sys.modules["__main__"]
    sys.modules["__main__"] = main = types.ModuleType("__main__")
    sys.orig_argv = [sys.executable, *arguments]
    search = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    match arguments:
        case ["-m", module, *rest]:
            sys.argv, sys.path[:0] = ["-m", *rest], [os.getcwd(), *search]
            runpy._run_module_as_main(module)
        case ["-c", code, *rest]:
            sys.argv, sys.path[:0] = ["-c", *rest], ["", *search]
            exec(code, vars(main))
        case [script, *_]:
            main.__file__ = os.path.abspath(script)
            sys.argv, sys.path[:0] = arguments, [os.path.dirname(main.__file__), *search]
            with open(script, "rb") as file:
                code = compile(file.read(), main.__file__, "exec")
            exec(code, vars(main))


def _serve(libraries, descriptor):
    for library in libraries.split(","):
        importlib.import_module(library)
    gc.freeze()  # Or each script's collections would copy all these pages.
    connection = _accepted(socket.socket(fileno=int(descriptor)))
    streams = socket.recv_fds(connection, 1, 3)[1]
    with connection.makefile() as lines:
        arguments, folder, environment = json.loads(lines.readline())
    if script := os.fork():
        for stream in streams:
            os.close(stream)
        _report_end(script, connection)
    connection.close()
    os.setsid()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _run(arguments)


if __name__ == "__main__":
    {"request": _request, "serve": _serve}[sys.argv[1]](*sys.argv[2:])

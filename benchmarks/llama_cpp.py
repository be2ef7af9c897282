"""llama.cpp's own programs, which must be on the PATH. The commands are those of docs/deploy.md."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from shutil import which
from urllib.request import urlopen


def convert(checkpoint, out, *options):
    command = [sys.executable, which("convert_hf_to_gguf.py"), checkpoint, "--outfile", out, *options]
    subprocess.run(command, check=True, capture_output=True)
    return out


@contextmanager
def listening(command, port):
    """Runs a server, and gives its URL once it is ready."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not _is_ready(port):
                assert server.poll() is None, f"this ended early: {command}"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def _is_ready(port):
    with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def serving(model, projector, threads):
    port = free_port()
    options = ["--port", port, "--threads", threads, "--parallel", 1, "--ctx-size", 4096]
    return listening([*map(str, ["llama-server", "-m", model, "--mmproj", projector, *options])], port)

"""A real `v41 serve` on loopback."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.plugin.server import faults
from tests.plugin.server.warm_start import start_warm, stop_with_parent

MODEL = "deepseek-v4.1-flash"
TIMEOUT_SECONDS = 900  # only so that a hang ends; no test is about speed
LOG_TAIL = 6000  # characters, which hold a traceback
READY = "v41 is serving"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.1)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def plugin_environment(folder, *modules):
    """Installs `modules` in `folder` as vLLM plugins. Each process of a server then calls their `plant`."""
    names = [f"v41_test_{Path(module.__file__).stem}" for module in modules]
    for name, module in zip(names, modules, strict=True):
        info = folder / f"{name}-0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 0\n")
        (info / "entry_points.txt").write_text(f"[vllm.general_plugins]\n{name} = {name}:plant\n")
        (folder / f"{name}.py").symlink_to(module.__file__)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "VLLM_PLUGINS": ",".join(names)}


def fault_environment(folder, *other_modules, at_load=""):
    """As `plugin_environment`, with the plugin that plants faults. `at_load` may be "refuse", "stall" or "starve"."""
    return plugin_environment(folder, faults, *other_modules) | {faults.AT_LOAD: at_load}


def start_cold(module, arguments, environment, log):
    command = [sys.executable, "-m", module, *arguments]
    streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=environment, start_new_session=True, preexec_fn=stop_with_parent, **streams)


class Server:
    def __init__(self, home, flags, env, key, port, cold=False, module="v41"):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.temporary = home / "tmp"
        self.temporary.mkdir()
        self._log = home / "log"
        self._seen = set()
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("VLLM_")}
        own_flags = ["--port", self.port, *(["--api-key", key] if key else [])]
        arguments = ["serve", *map(str, [*own_flags, *flags])]
        environment = {**inherited, "TMPDIR": str(self.temporary), "XDG_STATE_HOME": str(home / "state"), **env}
        on_cpu = ("--device", "cpu") in pairwise(arguments)
        with self._log.open("w") as log:
            self.process = (start_warm if on_cpu and not cold else start_cold)(module, arguments, environment, log)
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=TIMEOUT_SECONDS, trust_env=False)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=key or "unused",
            max_retries=0,
            timeout=TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for_log(self, text):
        wait_until(lambda: self.processes() is None or text in self.log)
        assert text in self.log, self.log
        self.processes()

    def wait_for_exit(self):
        wait_until(lambda: self.processes() is None)
        return self.process.returncode

    def processes(self):
        """The launcher's descendants, or None once it has ended. Each is remembered for `leftovers`."""
        if self.process.poll() is not None:
            return None
        found = psutil.Process(self.process.pid).children(recursive=True)
        self._seen.update(found)
        return found

    def leftovers(self):
        return [*filter(is_alive, self._seen), *self.temporary.glob("v41-*"), *self.temporary.glob("vllm*")]

    def press_ctrl_c(self):
        os.killpg(self.process.pid, signal.SIGINT)

    def post_completion(self, prompt, **fields):
        body = {"model": MODEL, "prompt": prompt, "temperature": 0, "ignore_eos": True, "max_tokens": 6}
        return self.http.post("/v1/completions", json=body | {"return_token_ids": True} | fields)

    def complete(self, prompt, **fields):
        """The only choice of a completion, which is greedy and ignores the end token unless `fields` say otherwise."""
        response = self.post_completion(prompt, **fields)
        assert response.status_code == 200, f"{response.text}\n{self.log[-LOG_TAIL:]}"
        (choice,) = response.json()["choices"]
        return choice

    def encode(self, text):
        body = {"model": MODEL, "prompt": text, "add_special_tokens": False}
        return self.http.post("/tokenize", json=body).json()["tokens"]

    def metrics(self):
        """Our own counters, by name."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = (sample for family in families for sample in family.samples)
        return {sample.name: sample.value for sample in samples if sample.name.startswith("v41_")}

    def metric(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        (value,) = (sample.value for family in families for sample in family.samples if sample.name == name)
        return value

    def close(self):
        self.http.close()
        self.openai.close()
        self.process.terminate()
        try:
            self.wait_for_exit()
        finally:
            for process in filter(is_alive, self._seen):
                process.kill()
            self.process.kill()


@contextmanager
def launched(*flags, env=None, key=None, port=None, cold=False, module="v41"):
    """A server that has been started, and may not be ready yet. With `--device cpu` it starts warm, unless `cold`."""
    # Not under pytest's long tmp_path, for which the server would pick another parent for its sockets.
    with tempfile.TemporaryDirectory() as home:
        server = Server(Path(home), flags, env or {}, key, port, cold, module)
        try:
            yield server
        finally:
            server.close()


@contextmanager
def serving(*flags, **options):
    with launched(*flags, **options) as server:
        server.wait_for_log(READY)
        yield server

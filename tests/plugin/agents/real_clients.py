"""The real coding agents, set up with what `v41 connect` prints and nothing else that concerns the server."""

import subprocess
import sys

from tests.plugin.agents.isolation import run_isolated
from tests.plugin.agents.scripted_model import calls, invoke
from tests.plugin.agents.shared_server import KEY

FILE = "greeting.txt"
BEFORE, AFTER = "Hello, world", "Hello, Volta"


class Agent:
    def __init__(self, packages, server, home):
        (self.program,) = (packages / "node_modules").glob(self.PROGRAM)
        self.server = server
        self.home = home
        self.project = home / "project"
        self.project.mkdir()
        self.file = self.project / FILE
        self.file.write_text(f"{BEFORE}\n")
        self.environment = {"PATH": "/usr/bin:/bin", "HOME": str(home), "TMPDIR": str(home), "VLLM_API_KEY": KEY}
        connect = [sys.executable, "-m", "v41", "connect", self.NAME, "--url", server.url]
        printed = subprocess.run(connect, env=self.environment, stdout=subprocess.PIPE, text=True, check=True).stdout
        (home / self.SETTINGS).parent.mkdir(parents=True, exist_ok=True)
        (home / self.SETTINGS).write_text(printed)

    def run(self, task, resume=False):
        return run_isolated(self.command(task, resume), self.server.port, self.project, self.environment | self.QUIET)


class ClaudeCode(Agent):
    NAME = "claude"
    PROGRAM = "@anthropic-ai/claude-code-linux-x64/claude"
    SETTINGS = "settings.sh"
    QUIET = dict.fromkeys(["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING", "DISABLE_AUTOUPDATER"], "1")

    def command(self, task, resume):
        options = ["--permission-mode", "acceptEdits", *(["--continue"] if resume else [])]
        return ["sh", "-c", f'. ~/{self.SETTINGS} && exec "$@"', "sh", self.program, *options, "--print", task]

    def read(self):
        return calls(invoke("Read", file_path=str(self.file)))

    def view(self, image):
        return calls(invoke("Read", file_path=str(image)))

    def edit(self):
        return calls(invoke("Edit", new_string=AFTER, old_string=BEFORE, file_path=str(self.file)))


class Codex(Agent):
    NAME = "codex"
    PROGRAM = "@openai/codex-linux-x64/vendor/*/bin/codex"
    SETTINGS = ".codex/config.toml"
    QUIET = dict.fromkeys(["DO_NOT_TRACK"], "1")

    def command(self, task, resume):
        quiet = ["analytics.enabled=false", "feedback.enabled=false", "check_for_update_on_startup=false"]
        options = [f"--config={setting}" for setting in [*quiet, "sandbox_mode=workspace-write"]]
        return [
            self.program,
            "exec",
            *options,
            "--skip-git-repo-check",
            *(["resume", "--last"] if resume else []),
            task,
        ]

    def read(self):
        return calls(invoke("exec_command", cmd=f"cat {FILE}"))

    def view(self, image):
        return calls(invoke("view_image", path=str(image)))

    def edit(self):
        patch = f"*** Begin Patch\n*** Update File: {FILE}\n@@\n-{BEFORE}\n+{AFTER}\n*** End Patch"
        return calls(invoke("exec_command", login=False, cmd=f"apply_patch <<'END'\n{patch}\nEND"))


class Opencode(Agent):
    NAME = "opencode"
    PROGRAM = "opencode-linux-x64-baseline/bin/opencode"
    SETTINGS = ".config/opencode/opencode.json"
    QUIET = dict.fromkeys(
        (f"OPENCODE_DISABLE_{name}" for name in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")), "1"
    )

    def command(self, task, resume):
        return [self.program, "run", *(["--continue"] if resume else []), task]

    def read(self):
        return calls(invoke("read", filePath=str(self.file)))

    def view(self, image):
        return calls(invoke("read", filePath=str(image)))

    def edit(self):
        return calls(invoke("edit", newString=AFTER, oldString=BEFORE, filePath=str(self.file)))

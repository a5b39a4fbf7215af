"""Real fedleaf processes on loopback."""

import json
import os
import socket
import subprocess
import time
from contextlib import AbstractContextManager

from fedleaf_server.deployment.folder import ServerFolder
from fedleaf_server.deployment.summary import summarise
from support import command

PATIENCE_S = 300


def free_port():
    """A port of loopback on which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Process:
    """A running command, whose output goes to the file `log`."""

    def __init__(self, arguments, log, **environment):
        self._log = log
        with log.open("w") as output:
            self.popen = subprocess.Popen(
                arguments, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=os.environ | environment
            )

    @property
    def output(self):
        return self._log.read_text()

    def until(self, ready):
        """Wait for a text in the output, or for a function to return something true."""
        end = time.monotonic() + PATIENCE_S
        while not (ready in self.output if isinstance(ready, str) else ready()):
            assert self.popen.poll() is None and time.monotonic() < end, self.output
            time.sleep(0.02)
        return self

    def ends(self, status=0):
        """Wait for the exit, check its status and that no traceback was shown, and return the output."""
        assert self.popen.wait(PATIENCE_S) == status, self.output
        assert "Traceback" not in self.output, self.output
        return self.output

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Site(AbstractContextManager):
    """A server's folder, with each lab's photos, invite and home beside it. Leaving the block ends every process."""

    def __init__(self, root):
        self.root = root
        self.server = ServerFolder(root / "server")
        self._processes = []

    def __exit__(self, *_):
        for process in self._processes:
            process.kill()

    def init(self, *labs):
        self.server.create("127.0.0.1", free_port())
        for lab in labs:
            self.invite(lab)
        return self

    def invite(self, lab, days=1):
        return self.server.invite(lab, self.root / f"{lab}.invite", days)

    def spawn(self, arguments, **environment):
        self._processes.append(Process(arguments, self.root / f"{len(self._processes)}.log", **environment))
        return self._processes[-1]

    def start(self, *options):
        return self.spawn(command("server", "start", self.server.path, *options))

    def join(self, lab, *options, photos=None, home=None):
        places = "--photos", photos or self.root / lab, "--home", home or self.home(lab)
        return self.spawn(command("client", "join", self.root / f"{lab}.invite", *places, *options))

    def home(self, lab):
        return self.root / f"{lab}-home"

    def results(self, lab):
        return json.loads((self.home(lab) / "results.json").read_text())

    def status(self):
        return summarise(self.server)

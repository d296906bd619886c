"""An sshd on loopback with its own keys, its own NBFINETUNE_HOME, and a talkative login."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from tests.cluster.slurm import AWKWARD, for_workers
from tests.training import wait_until


class LoginNode:
    def __init__(self, folder, sshd, port):
        self._folder, self._sshd, self._port = folder, sshd, port
        self.programs, self.home = folder / "bin", folder / f"home {AWKWARD}"
        self.programs.mkdir(parents=True)
        Path("/run/sshd").mkdir(exist_ok=True)
        for key in ("host", "user"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
        (folder / "known_hosts").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
        (folder / "sshd_config").write_text(
            f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
            "PidFile none\nStrictModes no\nUsePAM yes\n"
            "PasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            f'SetEnv "NBFINETUNE_HOME={self.home}" SLURM_CONF={os.environ["SLURM_CONF"]} '
            + " ".join(f'"{name}={value}"' for name, value in for_workers().items())
        )
        (folder / "ssh_config").write_text(
            "Host stranger\nUserKnownHostsFile /dev/null\n"
            f"Host *\nHostName 127.0.0.1\nPort {port}\nIdentityFile {folder}/user\nIdentitiesOnly yes\n"
            f"IdentityAgent none\nUserKnownHostsFile {folder}/known_hosts\n"
        )
        # The real ssh, with this configuration in place of the developer's own.
        (self.programs / "ssh").write_text(
            f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/ssh_config "$@"\n'
        )
        (self.programs / "ssh").chmod(0o755)
        self.settings = {
            "compute__host": "login",
            "compute__setup": f"echo Welcome\nexport PATH={Path(sys.executable).parent}:$PATH",
        }

    def start(self):
        self._daemon = subprocess.Popen([self._sshd, "-D", "-e", "-f", self._folder / "sshd_config"])
        wait_until(self._listens, 30)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def cut(self):
        """Drops every connection, and takes no new one until `start`."""
        if self._daemon.poll() is None:
            daemon = psutil.Process(self._daemon.pid)
            for process in [*daemon.children(recursive=True), daemon]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    if process.name().startswith("sshd"):
                        process.kill()
            self._daemon.wait()

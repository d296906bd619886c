"""Stands in for apptainer, docker, or an srun with Pyxis: `runtime.py NAME ARGUMENT...`.

It takes only the options below, which are in each one's manual. It gives the inner command just the
environment that the runtime would, and records the call in $RUNTIME_CALLS. It isolates nothing.
"""

import argparse
import json
import os
import sys
from pathlib import Path

SWITCHES = {
    "apptainer": ["--cleanenv", "--no-eval", "--nv", "--rocm"],
    "docker": ["--rm", "--interactive", "--init"],
}
WITH_A_VALUE = {
    "apptainer": ["--bind", "--pwd"],
    "docker": [
        *("--network", "--ipc", "--ulimit", "--user", "--workdir", "--gpus", "--device", "--group-add"),
        *("--security-opt", "--mount", "--env", "--entrypoint"),
    ],
    "srun": ["--container-image", "--container-mounts", "--container-workdir", "--container-env"],
}


def parse(name, words):
    parser = argparse.ArgumentParser(name, allow_abbrev=False)
    for option in SWITCHES.get(name, []):
        parser.add_argument(option, action="store_true")
    for option in WITH_A_VALUE[name]:
        parser.add_argument(option, action="append", default=[])
    if name == "srun":
        return parser.parse_known_args(words)
    assert words[0] == {"apptainer": "exec", "docker": "run"}[name]
    parser.add_argument("image")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args(words[1:])
    return options, options.command


def main(name, words):
    options, command = parse(name, words)
    # The "image" is this Python, with the variables in $RUNTIME_IMAGE.
    env = json.loads(os.environ["RUNTIME_IMAGE"]) | {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}
    if name == "apptainer":
        env |= {key[13:]: value for key, value in os.environ.items() if key.startswith("APPTAINERENV_")}
        mounts, folder = [bind.split(":")[0] for bind in options.bind], options.pwd[0]
    elif name == "docker":
        env |= dict(word.split("=", 1) if "=" in word else (word, os.environ[word]) for word in options.env)
        mounts = [
            dict(part.partition("=")[::2] for part in mount.split(","))["source"] for mount in options.mount
        ]
        command, folder = [*options.entrypoint, *command], options.workdir[0]
    else:
        env = os.environ | env
        mounts = [mount.split(":")[0] for mount in options.container_mounts[0].split(",")]
        command, folder = ["srun", *command], options.container_workdir[0]
    assert all(Path(mount).exists() for mount in mounts), mounts
    with Path(os.environ["RUNTIME_CALLS"]).open("a") as calls:
        print(json.dumps({"words": words, "mounts": mounts}), file=calls)
    os.chdir(folder)
    os.execvpe(command[0], command, env)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])

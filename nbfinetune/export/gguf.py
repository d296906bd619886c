"""Exports GGUF through the user's own llama.cpp."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

from nbfinetune.errors import InputError, RunError
from nbfinetune.export.merge import merged_folder
from nbfinetune.model.result import Result
from nbfinetune.progress import progress
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import whole_folder

_BY_THE_CONVERTER = ("f32", "f16", "bf16", "q8_0")
_CONVERTER, _QUANTISER = "convert_hf_to_gguf.py", "llama-quantize"
_GET_IT = (
    "Get it with `git clone https://github.com/ggml-org/llama.cpp`, and set LLAMA_CPP to that folder. "
    "The converter also needs `pip install sentencepiece`."
)


def gguf(run: str, output: str | None, quantization: str, checkpoint: int | str | None) -> Path:
    result, kind = Result.open(run, checkpoint), quantization.lower()
    if TASKS[result.plan.task].classifies:
        raise InputError(f"The run {result.folder.name} trained a classifier. GGUF is for text generators.")
    convert, quantise = _converter(), None if kind in _BY_THE_CONVERTER else _quantiser(kind)
    merged = merged_folder(result)
    target = Path(output) if output else result.folder.exports / f"gguf{result.suffix}-{kind}"
    name = f"{result.folder.name}-{kind}.gguf"
    with FileLock(result.folder.exports / "gguf.lock"), whole_folder(target) as draft:
        progress("Converting to GGUF.")
        first, precision = (draft / "unquantised.gguf", "auto") if quantise else (draft / name, kind)
        options = ["--outtype", precision, "--model-name", result.folder.name]
        _run([*convert, merged, "--outfile", first, *options], "converter")
        if quantise:
            progress(f"Quantising to {kind}.")
            _run([quantise, first, draft / name, kind.upper()], "quantiser")
            first.unlink()
        from nbfinetune.export.modelfile import modelfile

        (draft / "Modelfile").write_text(modelfile(result, name), encoding="utf-8")
    return target / name


def _find(name: str) -> str | None:
    if given := os.environ.get("LLAMA_CPP"):
        for place in (".", "bin", "build/bin"):
            if (path := Path(given).expanduser() / place / name).is_file():
                return str(path.absolute())
    return shutil.which(name)


def _converter() -> list[str]:
    if not (script := _find(_CONVERTER)):
        given = os.environ.get("LLAMA_CPP")
        where = f"neither in LLAMA_CPP ({given}) nor" if given else "not"
        raise InputError(f"GGUF needs llama.cpp's {_CONVERTER}, which is {where} on the PATH. {_GET_IT}")
    own = Path(script).parent / ".venv" / "bin" / "python"
    return [str(own) if own.is_file() else sys.executable, script]


def _quantiser(kind: str) -> str:
    if not (program := _find(_QUANTISER)):
        raise InputError(
            f"{kind} needs llama.cpp's {_QUANTISER}, in LLAMA_CPP's build/bin or on the PATH. Build or "
            f"install llama.cpp, or choose one of {', '.join(_BY_THE_CONVERTER)}, which need no build."
        )
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, stdin=subprocess.DEVNULL)
    known = [name.lower() for name in re.findall(r"^\s*\d+\s+or\s+(\w+)", usage.stdout + usage.stderr, re.M)]
    if known and kind not in known:
        raise InputError(f"llama.cpp has no quantization {kind!r}. It has {', '.join(known)}.")
    return program


def _run(command: list[str | Path], role: str) -> None:
    done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        log = done.stdout.decode(errors="replace").strip()
        if lacking := re.search(
            r"ModuleNotFoundError: No module named '(\w+)", log.splitlines()[-1] if log else ""
        ):
            raise InputError(
                f"llama.cpp's {role} needs the Python package {lacking[1]}. Install it with pip."
            )
        ending = "\n".join(log.splitlines()[-8:])
        raise RunError(f"llama.cpp's {role} failed. A newer llama.cpp may know this model.\n{ending}")

"""Commands that use a run's result."""

import contextlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from nbfinetune.api.run import Run
from nbfinetune.cli.arguments import AsJson, RunName
from nbfinetune.errors import InputError

Output = Annotated[Path | None, typer.Option(help="A new or empty folder.", metavar="DIR")]
Checkpoint = Annotated[str | None, typer.Option(help="A step, last or best. Default: the run's output.")]
Dtype = Annotated[str | None, typer.Option(help="bf16, fp16 or fp32. Default: the base model's.")]
Adapter = Annotated[bool, typer.Option("--adapter", help="The adapter alone, not the merged model.")]


def chosen(checkpoint: str | None, **more: Any) -> dict[str, Any]:
    return {"checkpoint": int(checkpoint) if checkpoint and checkpoint.isdecimal() else checkpoint, **more}


def evaluate(
    name: RunName,
    data: Annotated[str | None, typer.Argument(help="Default: the run's own eval rows.")] = None,
    limit: Annotated[int, typer.Option(help="Rows to sample; 0 takes all.")] = 200,
    max_new_tokens: Annotated[
        int | None, typer.Option(help="Default: 256, or a GRPO run's own limit.")
    ] = None,
    checkpoint: Checkpoint = None,
    judge: Annotated[
        str | None, typer.Option(help="A model, or an OpenAI-style address ending in /v1.")
    ] = None,
    judge_model: Annotated[str | None, typer.Option(help="The model to ask for at that address.")] = None,
    benchmark: Annotated[
        list[str] | None, typer.Option(help="A task of lm-evaluation-harness. May be repeated.")
    ] = None,
    drift: Annotated[bool, typer.Option(help="Measure how far the model moved on general prompts.")] = True,
    as_json: AsJson = False,
) -> None:
    """Score the base and the tuned model on held-out rows."""
    found = Run(name).evaluate(
        data,
        limit=limit or None,
        max_new_tokens=max_new_tokens,
        judge={"url": judge, "model": judge_model} if judge_model else judge,
        benchmarks=benchmark,
        drift=drift,
        **chosen(checkpoint),
    )
    print(json.dumps(found.to_dict(), indent=2) if as_json else found)


def merge(name: RunName, output: Output = None, checkpoint: Checkpoint = None, dtype: Dtype = None) -> None:
    """Write the tuned model as a plain Transformers folder, and print its path."""
    print(Run(name).merge(output, **chosen(checkpoint, dtype=dtype)))


def register(
    name: RunName,
    model_name: Annotated[str, typer.Option("--as", help="The model's name in the registry.")],
    alias: Annotated[str | None, typer.Option(help="An alias to point at the version.")] = None,
    tag: Annotated[list[str] | None, typer.Option(help="May be repeated.", metavar="KEY=VALUE")] = None,
    checkpoint: Checkpoint = None,
    dtype: Dtype = None,
    adapter: Adapter = False,
    new_version: Annotated[bool, typer.Option("--new-version", help="Even of the same weights.")] = False,
) -> None:
    """Register the tuned model in MLflow."""
    if wrong := [word for word in tag or [] if "=" not in word]:
        raise InputError(f"--tag {wrong[0]}: write KEY=VALUE.")
    tags = dict(word.split("=", 1) for word in tag or [])
    options = chosen(checkpoint, dtype=dtype, adapter=adapter, new_version=new_version)
    print(Run(name).register(model_name, alias=alias, tags=tags, **options))


def serve(
    name: RunName,
    version: Annotated[str | None, typer.Argument(help="Such as models:/name/1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: a free one.")] = None,
) -> None:
    """Serve the model on loopback until Ctrl-C. Prints its address, a header and OpenAI's base URL."""
    with Run(name).serve(version, port=port) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"{server.url}\nAuthorization: Bearer {server.token}\n{server.base_url}", flush=True)
        server._wait()


def gguf(
    name: RunName,
    output: Output = None,
    quantization: Annotated[str, typer.Option(help="Such as f16, q8_0 or q4_k_m.")] = "q8_0",
    checkpoint: Checkpoint = None,
) -> None:
    """Write a GGUF file and a Modelfile with your llama.cpp, and print the GGUF file's path."""
    print(Run(name).gguf(output, quantization=quantization, **chosen(checkpoint)))


def push(
    name: RunName,
    repo: Annotated[str, typer.Argument(help="owner/name")],
    public: Annotated[bool, typer.Option("--public", help="Let anyone download it.")] = False,
    adapter: Adapter = False,
    checkpoint: Checkpoint = None,
) -> None:
    """Upload the tuned model to the Hugging Face Hub, as a private repository."""
    print(Run(name).push(repo, private=not public, adapter=adapter, **chosen(checkpoint)))


def chat(
    name: RunName,
    prompt: Annotated[str | None, typer.Argument(help="Default: each line of standard input.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(help="An image to ask about. Repeat it for more.")
    ] = None,
    max_new_tokens: int = 256,
) -> None:
    """Answer with the base and the tuned model."""
    run = Run(name)
    if prompt is None and sys.stdin.isatty():
        print("Type a prompt; Ctrl-D ends.", file=sys.stderr)
        batches = ([line.strip()] for line in sys.stdin if line.strip())
    else:
        given = [line.strip() for line in sys.stdin if line.strip()] if prompt is None else [prompt]
        batches = (batch for batch in [given])
    for prompts in batches:
        for answer in run.chat(
            prompts, images=[image] * len(prompts), system=system, max_new_tokens=max_new_tokens
        ):
            print(answer, flush=True)

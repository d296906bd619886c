"""Pins the public interface. Add to these lists; never take from them."""

import inspect
import runpy
import subprocess
import sys
from pathlib import Path

import typer

import nbfinetune
from nbfinetune.cli import app
from nbfinetune.recipe.messages import all_keys

SIGNATURES = {
    "finetune": "recipe name",
    "Run": "name",
    "Run.wait": "self timeout",
    "Run.stop": "self wait force",
    "Run.resume": "self",
    "Run.figure": "self",
    "Run.chat": "self prompt images system max_new_tokens",
    "Run.evaluate": "self data metric limit max_new_tokens checkpoint judge benchmarks drift",
    "Run.inspect": "self row checkpoint",
    "Run.suspects": "self limit answers max_new_tokens checkpoint",
    "Run.fork": "self step name",
    "Run.merge": "self output checkpoint dtype",
    "Run.register": "self name alias tags checkpoint dtype adapter new_version",
    "Run.serve": "self version port",
    "Run.gguf": "self output quantization checkpoint",
    "Run.push": "self repo private adapter checkpoint",
    "Run.export_panel": "self name",
    "Run.results": "self",
    "distributed": "function name",
    "log": "step",
    **dict.fromkeys(("rank", "local_rank", "world_size", "output_dir"), ""),
    "Panel": "recipe",
    "Chat": "run system max_new_tokens idle_seconds",
    "compare": "runs",
    "estimate": "recipe read_data",
    "Sweep": "name",
    "Sweep.wait": "self timeout",
    "Sweep.stop": "self wait force",
    "Sweep.resume": "self",
    "Comparison.figure": "self",
}
FLAGS = {
    "run": "--name --detach --dry-run",
    "wait": "",
    "stop": "--force",
    "resume": "--detach",
    "ls": "--json",
    "show": "--json",
    "logs": "--rank",
    "rm": "",
    "compare": "--json",
    "estimate": "--json",
    "doctor": "--json",
    "lab": "--folder --copy-only",
    "data": "--model --limit --json",
    "evaluate": "--limit --max-new-tokens --checkpoint --json --judge --judge-model --benchmark",
    "rows": "--step --top --json",
    "suspects": "--top --limit --checkpoint --json",
    "inspect": "--checkpoint",
    "fork": "--step --name --detach",
    "merge": "--output --checkpoint --dtype",
    "register": "--as --alias --tag --checkpoint --dtype --adapter --new-version",
    "serve": "--port",
    "gguf": "--output --quantization --checkpoint",
    "push": "--public --adapter --checkpoint",
    "chat": "--system --max-new-tokens",
}
KEYS = {
    "": """model revision trust_remote_code load_in_4bit data task chat_template chat_template_kwargs
        lora engine register_as sweep special_tokens""",
    "samples.": "prompts system max_new_tokens",
    "data.": """source split config revision columns formatting_func sample_by limit eval on_bad_rows
        split_turns encoding column_names ignore label_names exclude weight""",
    "lora.": """r lora_alpha lora_dropout target_modules modules_to_save use_rslora use_dora init_lora_weights
        loftq_config.loftq_bits loftq_config.loftq_iter""",
    "train.": """max_steps num_train_epochs per_device_train_batch_size gradient_accumulation_steps max_length
        packing learning_rate lr_scheduler_type warmup_steps warmup_ratio optim weight_decay max_grad_norm
        bf16 fp16 gradient_checkpointing seed data_seed train_sampling_strategy logging_steps eval_strategy
        eval_steps eval_on_start per_device_eval_batch_size save_strategy save_steps save_total_limit
        load_best_model_at_end early_stopping_patience report_to""",
    "compute.": """gpus processes nodes strategy offload deepspeed max_memory profile slurm env setup stage
        host container.image container.runtime container.mounts""",
}


def test_the_python_interface_keeps_its_names():
    assert {"InputError", "Panel", "Recipe", "Run", "RunError", "finetune", "preview"} <= set(dir(nbfinetune))
    assert {"name", "folder", "recipe", "status", "error", "metrics", "output", "rows"} <= set(
        dir(nbfinetune.Run)
    )
    assert {"name", "status", "runs", "best", "table"} <= set(dir(nbfinetune.Sweep))
    for name, parameters in SIGNATURES.items():
        owner, _, method = name.partition(".")
        function = getattr(getattr(nbfinetune, owner), method) if method else getattr(nbfinetune, owner)
        assert list(inspect.signature(function).parameters)[: len(parameters.split())] == parameters.split()


def test_the_commands_keep_their_flags():
    commands = typer.main.get_command(app).commands
    for name, flags in FLAGS.items():
        assert set(flags.split()) <= {flag for parameter in commands[name].params for flag in parameter.opts}


def test_the_recipe_keeps_its_keys():
    pinned = {section + key for section, keys in KEYS.items() for key in keys.split()}
    assert pinned <= dict(all_keys(nbfinetune.Recipe)).keys()


def test_the_recipe_page_is_the_schemas():
    writer = runpy.run_path(str(Path(__file__).parent.parent / "docs" / "write_recipe_page.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run docs/write_recipe_page.py"


def test_the_command_line_and_the_supervisor_import_no_heavy_library():
    script = "import sys, nbfinetune.cli, nbfinetune.supervisor.supervise; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {
        "torch",
        "transformers",
        "mlflow",
        "pandas",
        "numpy",
        "datasets",
        "plotly",
        "IPython",
    }

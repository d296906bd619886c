"""A run belongs to the weights that it began with."""

import json
import shutil

import pytest

from nbfinetune import InputError
from tests import tiny
from tests.training import start, wait_for_step

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]


def test_other_weights_in_the_models_folder_are_refused_until_the_first_are_back(tmp_path, chats):
    base = tiny.save_model(tmp_path / "base")
    run = start(base, chats, train__max_steps=10_000)
    wait_for_step(run, 1)
    run.stop()
    shutil.copytree(base, tmp_path / "kept")
    tiny.build_model(initializer_range=0.2, rms_norm_eps=0.5).save_pretrained(base)
    said = r"began: model\.safetensors has other contents.*rms_norm_eps in config\.json was 1e-06"
    for use in (run.resume, run.merge, lambda: run.chat("Hello"), lambda: start(run, chats).wait()):
        with pytest.raises(InputError, match=said):
            use()
    assert run.status == "stopped"

    # As new files, and with a config that another release of Transformers has saved.
    shutil.copytree(tmp_path / "kept", base, dirs_exist_ok=True, copy_function=shutil.copyfile)
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"transformers_version": "9", "new_key": 1}))
    assert (run.merge() / "model.safetensors").is_file()
    wait_for_step(run.resume(), run.metrics.step.max() + 1)

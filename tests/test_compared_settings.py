"""Which settings a comparison shows as different."""

from nbfinetune.api.standings import settings_of
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.runs.files import write_json
from nbfinetune.runs.folder import RunFolder


def test_a_detected_task_equals_the_same_task_given(tmp_path):
    def settings(name, **keys):
        (folder := RunFolder(tmp_path / name)).path.mkdir()
        folder.recipe_file.write_text(dump_yaml({"model": "m", "data": "pairs.jsonl", **keys}))
        write_json(folder.plan_file, {"task": "prefer", "learning_rate": 1e-5, "data": {"fingerprint": "f"}})
        return settings_of(folder)

    detected = settings("detected")
    assert detected["task"] == "prefer" and detected == settings("given", task="prefer")

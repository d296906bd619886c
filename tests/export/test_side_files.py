import json

from nbfinetune.model.side_files import add_side_files
from nbfinetune.runs.files import read_json


def test_an_export_gets_the_bases_files_but_keeps_the_template_as_trained_and_no_stray_file(tmp_path):
    special = {"added_tokens_decoder": {"7": {"content": "<end>", "special": True}}}
    files = {
        "base/tokenizer.model": "pieces",
        "base/tokenizer.json": "old",
        "base/tokenizer_config.json": json.dumps({"chat_template": "old", "pad_token": "[PAD]"} | special),
        "base/chat_template.json": '{"chat_template": "old"}',
        "base/video_preprocessor_config.json": "{}",
        "base/customers.json": "private",
        "base/optimizer.pt": "large",
        "export/tokenizer.json": "trained",
        "export/tokenizer_config.json": '{"pad_token": "<end>"}',
        "export/chat_template.jinja": "trained",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    add_side_files(tmp_path / "base", export := tmp_path / "export")
    left_out = {path.name for path in (tmp_path / "base").iterdir() if not (export / path.name).exists()}
    assert left_out == {"customers.json", "optimizer.pt"}
    assert (export / "tokenizer.json").read_text() == "trained"
    assert read_json(export / "chat_template.json") == {"chat_template": "trained"}
    assert read_json(export / "tokenizer_config.json") == {"pad_token": "<end>"} | special

"""A tuned SmolLM2 under the real llama.cpp, whose converter refuses a home-made tokenizer."""

import os
import subprocess

import pytest
import requests

import nbfinetune
from nbfinetune import InputError
from nbfinetune.examples import sql
from nbfinetune.supervisor.processes import kill_group
from tests import tiny
from tests.servers import answers, free_port
from tests.training import start, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
PACKAGE = 'llama.cpp: eval "$(.ci/llama-cpp)"'


def test_the_gguf_of_a_tuned_smollm2_gives_the_tuned_answers(need_program):
    server_program = need_program("llama-server", PACKAGE)
    need_program(os.path.join(os.environ.get("LLAMA_CPP", ""), "convert_hf_to_gguf.py"), PACKAGE)  # noqa: PTH118
    rows = sql.training_questions(4)
    train = {"max_steps": 16, "learning_rate": 2e-3, "per_device_train_batch_size": 2}
    keys = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data": sql.as_chats(rows), "train": train}
    run = nbfinetune.finetune(keys | {"compute": {"gpus": 0}}, "sql")
    said = run.chat([row["question"] for row in rows], system=sql.SYSTEM, max_new_tokens=24)
    assert all(answer.tuned.startswith("SELECT") and answer.tuned != answer.base for answer in said)

    file, port = run.gguf(quantization="f16"), free_port()
    command = [server_program, "--model", file, "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    server = subprocess.Popen([*command, "--ctx-size", "512"], process_group=0)
    try:
        wait_until(lambda: answers(port) or server.poll() is not None)
        for answer in said:
            messages = [{"role": "system", "content": sql.SYSTEM}, {"role": "user", "content": answer.prompt}]
            request = {"messages": messages, "temperature": 0, "max_tokens": 40}
            (choice,) = requests.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request).json()[
                "choices"
            ]
            assert (choice["message"]["content"], choice["finish_reason"]) == (answer.tuned, "stop")
    finally:
        kill_group(server)

    modelfile = (file.parent / "Modelfile").read_text()
    assert modelfile.startswith("FROM ./sql-f16.gguf\n")
    assert 'PARAMETER stop "<|im_end|>"' in modelfile
    assert '{{ "<|im_end|>\\n<|im_start|>assistant\\n" }}"""' in modelfile
    assert run.gguf(quantization="q4_k_m").stat().st_size < file.stat().st_size / 2
    with pytest.raises(InputError, match=r"no quantization 'q9'\. It has .*q4_k_m"):
        run.gguf(quantization="q9")


def test_the_gguf_of_a_sentencepiece_model_has_the_scores_of_its_tokens(
    tmp_path, chats, need_program, monkeypatch
):
    need_program(os.path.join(os.environ.get("LLAMA_CPP", ""), "convert_hf_to_gguf.py"), PACKAGE)  # noqa: PTH118
    monkeypatch.syspath_prepend(f"{os.environ['LLAMA_CPP']}/gguf-py")
    import gguf
    import sentencepiece

    base = tmp_path / "base"
    tiny.build_model("mistral", vocab_size=320).save_pretrained(base)
    options = {"model_type": "bpe", "vocab_size": 320, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(input=chats, model_prefix=base / "tokenizer", **options)
    (base / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    file = start(base, chats, chat_template="plain").gguf(quantization="f32")
    pieces = sentencepiece.SentencePieceProcessor(str(base / "tokenizer.model"))
    scores = gguf.GGUFReader(file).fields["tokenizer.ggml.scores"].contents()
    assert scores == [pieces.get_score(token) for token in range(320)]


def test_with_no_llama_cpp_the_message_says_how_to_get_it(tmp_path, run, monkeypatch):
    monkeypatch.setenv("LLAMA_CPP", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=r"convert_hf_to_gguf\.py, which is neither in LLAMA_CPP.*git clone"):
        run.gguf()
    assert not (run.folder / "exports" / "merged").exists()

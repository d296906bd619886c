import pytest
import torch
from safetensors.torch import save_file

from nbfinetune import RunError
from nbfinetune.model.tensor_files import entries

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 269060552\n"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rows_are_those_that_torch_wrote(tmp_path, dtype):
    matrix, path = torch.randn(9, 5).to(dtype), tmp_path / "model.safetensors"
    save_file({"before": torch.arange(3), "matrix": matrix}, path, {"format": "pt"})
    found = entries(path)
    assert found["matrix"].rows(2, 3).tolist() == matrix[2:5].tolist()
    assert found["matrix"].rows(7, 100).tolist() == matrix[7:].tolist()
    assert found.keys() == {"before", "matrix"} and not found["before"].is_float


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: POINTER, lambda whole: whole[:20], lambda whole: whole[:-1]],
    ids=["empty", "a Git LFS pointer", "cut in the header", "cut in the numbers"],
)
def test_a_damaged_file_is_named(tmp_path, damage):
    save_file({"matrix": torch.ones(9, 5)}, path := tmp_path / "model.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(RunError, match=r"model\.safetensors is cut short, or holds no weights"):
        entries(path)["matrix"].rows(0, 9)

"""`@distributed` and `%%finetune --python`, in a real kernel."""

import pytest

from tests.cells import check_trains, define_trainer

pytestmark = pytest.mark.slow


def test_a_trl_trainer_runs_on_two_ranks_draws_its_chart_and_runs_again(kernel, tiny_model, chats):
    define_trainer(kernel, tiny_model, chats, gpus=0, processes=2)
    check_trains(kernel, 4)
    kernel.printed("first, rate = results, 1e-2")
    kernel.printed("%env PRELOADED_SERVER=")  # these ranks import the Trainer themselves, as a user's do
    check_trains(kernel, 4)
    kernel.printed("assert results[0].checksum != first[0].checksum")


def test_a_failure_has_its_rank_and_the_cells_own_lines(kernel):
    kernel.printed("def share(total):\n    return total / (1 - nbfinetune.rank())  # by the others")
    kernel.printed("@nbfinetune.distributed(processes=2)\ndef work():\n    return share(5)")
    shown = kernel.error("work.distributed()")
    assert "Rank 1 failed: ZeroDivisionError" in shown
    assert "Cell In[2], line 2, in share\n    return total / (1 - nbfinetune.rank())" in shown
    assert "Cell In[3], line 3, in work" in shown
    assert "nbfinetune/user_code" not in shown and "nbfinetune/process" not in shown


def test_a_python_cell_gets_the_values_that_it_reads_and_no_others(kernel):
    kernel.printed(
        "scale = [10]\nwith open('notes.txt', 'w') as file:\n    file.write('beside the notebook')"
    )
    cell = (
        "%%finetune mine --python --processes 2 --wait\n"
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "total = torch.tensor(scale[0] * (nbfinetune.rank() + 1))\n"
        "dist.all_reduce(total)\n"
        "nbfinetune.log(7, total=total)\n"
        "with open('notes.txt') as file:\n"
        "    print(file.read())\n"
        "nbfinetune.rank(), int(total)"
    )
    assert "beside the notebook" in kernel.printed(cell)
    assert kernel.printed("print(mine.results(), mine.metrics.total[0])") == "[(0, 30), (1, 30)] 30.0"

    assert "because of file" in kernel.error("%%finetune --python\nprint(file)")
    assert "line 3: invalid syntax" in kernel.error("%%finetune --python\nx = 1\n!ls")
    assert "line 3, in <module>\n    1 / x" in kernel.error("%%finetune --python --wait\nx = 0\n1 / x")
    assert "pow" in kernel.completions("%%finetune --python\npo")

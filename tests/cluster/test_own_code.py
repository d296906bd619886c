"""`@distributed` on two Slurm nodes, and over ssh."""

import contextlib

import pytest

import nbfinetune
from tests.cells import check_trains, define_trainer
from tests.cluster.slurm import jobs
from tests.notebook.kernel import Kernel
from tests.training import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("slurm", "no_mlflow")]


def test_a_trl_trainer_from_a_kernel_runs_on_two_nodes_twice(tmp_path, tiny_model, chats):
    with contextlib.closing(Kernel(str(tmp_path))) as kernel:
        define_trainer(kernel, tiny_model, chats, processes=1, nodes=2, slurm={})
        for steps in (3, 2):
            check_trains(kernel, steps)
            assert kernel.printed("print(*(result.node for result in results))") == "n1 n2"
    wait_until(lambda: not jobs())


@pytest.mark.own_imports
def test_a_function_sent_over_ssh_brings_back_its_results_and_its_files(login):
    settings = {key.removeprefix("compute__"): value for key, value in login.settings.items()}

    @nbfinetune.distributed(processes=1, nodes=2, slurm={}, **settings)
    def work(word):
        (nbfinetune.output_dir() / word).mkdir(exist_ok=True)
        (nbfinetune.output_dir() / word / str(nbfinetune.rank())).touch()
        nbfinetune.log(1, loss=2)
        return word * nbfinetune.rank()

    assert work.distributed("deep") == ["", "deep"]
    assert sorted(path.name for path in (work.run.output / "deep").iterdir()) == ["0", "1"]
    assert list(work.run.metrics.loss) == [2]

"""What other users of the machine, and readers of a saved notebook, cannot see."""

import inspect
import linecache
import os
import shutil
import stat
import subprocess
import threading
import time
import traceback
from pathlib import Path

import pytest
from IPython.lib.pretty import pretty

import nbfinetune
from nbfinetune import InputError, RunError
from nbfinetune.api.cell import Cell
from nbfinetune.api.distributed import attend
from nbfinetune.api.server import Server
from nbfinetune.cli import exports, runs, training
from nbfinetune.data.store import cache
from nbfinetune.launch import attempt as launching
from nbfinetune.notebook.live.feed import Feed
from nbfinetune.notebook.live.still import as_text
from nbfinetune.plan.hardware.placement import Placement
from nbfinetune.recipe.load import dump_yaml
from nbfinetune.recipe.pickles import pack, unpack
from nbfinetune.runs.folder import RunFolder
from nbfinetune.server.runs import Listing
from tests.notebook.written_run import WrittenRun

COMPUTE = {
    "gpus": 0,
    "env": {"SITE_LOGIN": "planted 'one'", "PEM": "planted-2\nplanted-3"},
    "setup": 'export HF_TOKEN=planted-4 OTHER="planted 5"',
}
RECIPE = {"model": "org/model", "data": "org/data", "compute": COMPUTE}


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.mark.usefixtures("usual_umask")
@pytest.mark.parametrize("made_by_hand", [False, True])
def test_a_new_home_is_its_owners_alone(home, made_by_hand):
    if made_by_hand:
        home.mkdir()
    assert [mode(RunFolder.create("sql").path), mode(home / "runs"), mode(home)] == [0o700] * 3


@pytest.mark.usefixtures("usual_umask")
def test_the_token_cache_is_private_also_if_a_preview_is_the_first_use(home):
    with cache.entry("key", lambda folder: None):
        assert [mode(home / "cache"), mode(home)] == [0o700] * 2


def test_a_sweep_over_the_environment_is_in_no_repr():
    assert "planted" not in repr(
        nbfinetune.Recipe(model="m", data="d", sweep={"compute.env.A": ["planted", "b"]})
    )


@pytest.mark.usefixtures("usual_umask")
@pytest.mark.parametrize(
    "use", [lambda: nbfinetune.Run("stopped"), runs.ls, Listing().runs, lambda: RunFolder.create("new")]
)
@pytest.mark.parametrize("shared", [False, True])
def test_an_earlier_releases_home_is_closed_at_its_first_use(home, use, shared):
    shutil.copytree(Path(__file__).parent / "formats/1/runs", home / "runs")
    for name in ("cache", "mlflow-artifacts", *["a colleague's"] * shared):
        (home / name).mkdir()
    (home / "mlflow.db").touch()
    use()
    modes = {path.name: mode(path) for path in (home, *home.iterdir())}
    ours = {"runs": 0o700, "cache": 0o700, "mlflow-artifacts": 0o700, "mlflow.db": 0o600}
    assert modes == ours | ({"home": 0o755, "a colleague's": 0o755} if shared else {"home": 0o700})


def test_the_servers_token_is_in_no_repr_and_the_command_prints_it_as_a_header(monkeypatch, capsys):
    def child(function, **arguments):
        tokens.append(arguments["token"])
        yield "http://127.0.0.1:5000"

    tokens, run = [], WrittenRun("served")
    run.end()
    monkeypatch.setattr("nbfinetune.api.server.replies", child)
    server = Server(run.folder, None, None, print)
    assert f"{server.token}" == tokens[0] and len(tokens[0]) >= 32
    assert tokens[0] not in pretty([server, server.token, vars(server)])
    exports.serve("served", "models:/sql/1")
    assert capsys.readouterr().out.splitlines() == [
        "http://127.0.0.1:5000/invocations",
        f"Authorization: Bearer {tokens[1]}",
        "http://127.0.0.1:5000/v1",
    ]
    assert tokens[0] != tokens[1]


@pytest.fixture
def launched(monkeypatch, no_mlflow):
    """A run whose script is written, and not started."""
    monkeypatch.setattr(launching, "start_detached", lambda *_, **__: None)
    folder = RunFolder.create("sql")
    folder.recipe_file.write_text(dump_yaml(RECIPE))
    launching.start_attempt(folder, 1, Placement(1, []))
    return folder


def test_the_launch_script_sets_the_values_and_does_not_hold_them(launched):
    script = launched.attempt(1).script.read_text()
    assert "planted" not in script
    shown = script.replace("exec ", 'printenv SITE_LOGIN HF_TOKEN; echo "$python"; : ')
    said = subprocess.check_output(["bash", "-c", shown], text=True).splitlines()
    assert said[:2] == ["planted 'one'", "planted-4"] and Path(said[2]).is_absolute()


def test_values_that_a_run_prints_are_shown_by_their_names(launched, capsys):
    attempt, said = launched.attempt(1), "refused planted 'one', planted-3, planted-4 and planted 5\n"
    for process in ("supervisor", "rank-0"):
        attempt.log(process).write_text(said)
    run = nbfinetune.Run("sql")
    with pytest.raises(RunError) as raised:
        attend(run)
    runs.logs("sql")
    for shown in (str(raised.value), run.error, as_text(Feed(launched)), capsys.readouterr().out):
        assert "refused $SITE_LOGIN, $PEM, $HF_TOKEN and $OTHER" in shown and "planted" not in shown


def test_a_value_that_is_printed_in_two_halves_is_hidden_too(launched, capsys):
    run = WrittenRun("halves")
    shutil.copytree(launched.attempt(1).path, run.attempt.path, dirs_exist_ok=True)
    (log := run.attempt.log("rank-0")).write_text("first\nthen plan")

    def finish():
        time.sleep(0.6)
        log.write_text("first\nthen planted-4")
        run.end()

    threading.Thread(target=finish).start()
    attend(nbfinetune.Run("halves"))
    assert capsys.readouterr().out == "first\nthen $HF_TOKEN"


def test_a_comparison_says_which_runs_share_a_value_and_not_what_it_is():
    for number, value in enumerate(["planted-a", "planted-b", "planted-a"]):
        (run := WrittenRun(f"r{number}")).end()
        compute = {"env": {"KEY": value}, "setup": f"login {value}" if number else None}
        run.folder.recipe_file.write_text(dump_yaml(RECIPE | {"compute": compute}))
    comparison = nbfinetune.compare("r0", "r1", "r2")
    assert "planted" not in repr(comparison) + comparison.table.to_csv()
    assert list(comparison.table["compute.env.KEY"]) == ["(value 1)", "(value 2)", "(value 1)"]


def test_a_recipe_and_a_panel_show_no_value_and_keep_them_all(capsys):
    recipe = nbfinetune.Recipe(**RECIPE)
    panel = nbfinetune.Panel(recipe)
    panel._ipython_display_()
    saved = capsys.readouterr().out + str(panel._cell.get_state()) + pretty(recipe) + str(recipe)
    assert "SITE_LOGIN" in saved and "planted" not in saved
    assert panel.recipe.compute.env == recipe.compute.env == COMPUTE["env"]
    with pytest.raises(InputError, match="Write the value itself"):
        _ = nbfinetune.Panel(panel._cell.text).recipe


def test_a_dry_run_in_a_cell_shows_no_value(tmp_path, monkeypatch, capsys):
    (path := tmp_path / "recipe.yaml").write_text(dump_yaml(RECIPE))
    monkeypatch.setenv("JPY_PARENT_PID", "1")
    training.run(path, dry_run=True)
    assert "export SITE_LOGIN='***'" in (said := capsys.readouterr().out) and "planted" not in said


@pytest.mark.parametrize(
    "compute", [{"env": "KEY=planted"}, {"env": {"KEY=planted": None}}, {"setup": "export KEY=planted ("}]
)
def test_a_mistake_in_env_or_setup_is_refused_without_quoting_it(compute):
    with pytest.raises(InputError, match=r"compute\.(env|setup)") as raised:
        nbfinetune.finetune(RECIPE | {"compute": {"gpus": 0, **compute}})
    assert "planted" not in str(raised.value)


NOTEBOOK = """\
import nbfinetune
from os import environ
OPENAI_API_KEY = "planted-unused"
key = "planted-beside"; twice = lambda n: 2 * n

class Scale:
    def of(self, n):
        return twice(n)

@nbfinetune.distributed(env={"A": "planted-in-a-helper"})
def helper(n):
    return Scale().of(n)

@nbfinetune.distributed(
    env={"B": "planted-in-the-decorator"},
)
def work(n):
    return helper(n) / n, environ.get("SITE_LOGIN")
"""


def test_a_function_travels_with_its_own_lines_and_values_alone(monkeypatch):
    monkeypatch.setenv("SITE_LOGIN", "planted-in-the-environment")
    monkeypatch.setitem(linecache.cache, "<cell>", (0, None, NOTEBOOK.splitlines(True), "<cell>"))
    exec(compile(NOTEBOOK, "<cell>", "exec"), cell := {"__name__": "__main__"})
    data = pack(cell["work"].__wrapped__).data
    assert b"planted" not in data

    del linecache.cache["<cell>"]  # as on a rank
    monkeypatch.setenv("SITE_LOGIN", "the rank's")
    work = unpack(data)
    assert work(3) == (2, "the rank's")
    assert inspect.getsource(work).endswith(NOTEBOOK[NOTEBOOK.index("def work") :])
    with pytest.raises(TypeError) as raised:
        work(None)
    stack = "".join(traceback.format_exception(raised.value))
    assert "line 8, in of\n    return twice(n)" in stack and "lambda n: 2 * n" in stack


@pytest.mark.parametrize(
    ("code", "travels"),
    [
        ("settings.KEY", False),
        ("KEY = load()\nuse(KEY)", False),
        ("with open('f') as file:\n    KEY = file.read()\nuse(KEY)", False),
        ("if a:\n    KEY = 1\nelse:\n    KEY = 2\nuse(KEY)", False),
        ("for KEY in keys:\n    use(KEY)", False),
        ("def ask():\n    return KEY\nKEY = load()\nask()", False),
        ("use(KEY)", True),
        ("KEY += 'x'", True),
        ("if a:\n    KEY = 1\nuse(KEY)", True),
        ("try:\n    KEY = load()\nexcept OSError:\n    pass\nuse(KEY)", True),
        ("def ask():\n    return KEY\ndef main():\n    ask()\nmain()\nKEY = 1", True),
        ("use([KEY for _ in range(2)])\nKEY = 1", True),
    ],
)
def test_a_python_cell_takes_a_variable_only_if_it_may_read_the_notebooks_value(code, travels):
    assert (b"planted" in pack(Cell(code, "<cell>", {"KEY": "planted"})).data) == travels


def test_a_failed_registration_is_an_error_and_a_symptom_is_no_warning():
    run = WrittenRun("ill")
    run.train(5, loss=0.0)
    run.log.note("It is not registered.", "error")
    run.end()
    lines = as_text(Feed(run.folder)).splitlines()
    assert lines[1] == "Error: It is not registered." and lines[2].startswith("The loss is zero")

import json
import urllib.error
import urllib.request
from functools import partial
from urllib.parse import quote

import pytest

from nbfinetune.notebook.live.feed import Feed
from nbfinetune.runs.sweeps import Member
from nbfinetune.server.following import Feeds
from nbfinetune.server.logs import read_log
from nbfinetune.server.runs import Listing
from tests.notebook.conftest import jupyter_lab
from tests.notebook.written_run import WrittenRun

TOKEN = "the-token"


@pytest.fixture
def ask(tmp_path):
    (tmp_path / "root").mkdir()
    with jupyter_lab(tmp_path / "root", TOKEN, "/user/ada/") as url:

        def ask(path, method="GET", token=TOKEN):
            headers = {"Authorization": f"token {token}"} if token else {}
            request = urllib.request.Request(f"{url}nbfinetune/{path}", None, headers, method=method)
            try:
                with urllib.request.urlopen(request) as response:
                    return response.status, json.load(response)
            except urllib.error.HTTPError as error:
                return error.code, error.read().decode()

        yield ask


@pytest.mark.slow
def test_the_routes_need_the_token_and_reach_only_the_runs_folder(ask, home, tmp_path):
    run, moved = WrittenRun("mine"), WrittenRun("moved")
    Member("grid", 1, 1).write(moved.folder)
    moved.end()
    beside = moved.folder.path.rename(tmp_path / "root" / "beside")
    (home / "runs" / "linked.1").symlink_to(beside)
    reads = ["runs", "runs/mine", "runs/mine/logs", "sweeps/grid", "compare?run=mine"]
    calls = [*((path, "GET") for path in reads), ("runs/mine/stop", "POST"), ("runs/mine", "DELETE")]
    for token in (None, "wrong"):
        assert {ask(path, method, token)[0] for path, method in calls} == {403}
    assert not run.attempt.stop_request.exists()

    for name in ("../../root/beside", str(beside), "beside", "linked.1", "..", "mine/../mine", "x" * 300):
        name = quote(name, safe="").replace(".", "%2E")
        calls = [(f"runs/{name}", "GET"), (f"runs/{name}", "DELETE"), (f"runs/{name}/logs", "GET")]
        calls += [(f"runs/{name}/resume", "POST"), (f"sweeps/{name}", "GET"), (f"compare?run={name}", "GET")]
        assert {ask(*call)[0] for call in calls} == {404}, name
    assert (beside / "run.json").exists()
    assert [each["name"] for each in ask("runs")[1]["runs"]] == ["mine"]

    status, said = ask("runs/mine", "DELETE")
    assert status == 409 and "has not ended" in said
    assert ask("runs/mine/stop", "POST")[0] == 200 and run.attempt.stop_request.exists()
    run.end("stopped")
    assert ask("runs/mine", "DELETE")[0] == 200 and not run.folder.path.exists()


def test_a_long_run_comes_as_a_sketch_and_then_whole_to_every_page():
    run, feeds = WrittenRun("long", max_steps=20_000), Feeds()
    run.train(10_000)
    after = partial(feeds.after, "key", partial(Feed, run.folder))
    first = after("")
    assert [message["sketch"] for message in first["messages"]] == [True]
    run.train(1)
    for cursor in ("", first["cursor"]):
        answer = after(cursor)
        assert answer["messages"] == [Feed(run.folder).from_start()]
    assert after(answer["cursor"])["messages"] == []
    run.end()


def test_pages_share_a_feed_and_each_gets_what_it_lacks():
    run, feeds = WrittenRun("shared"), Feeds()

    def after(cursor):
        answer = feeds.after("key", partial(Feed, run.folder), cursor)
        steps = [e["step"] for m in answer["messages"] for e in m["events"] if e["kind"] == "metrics"]
        return answer["cursor"], steps, any("from_start" in message for message in answer["messages"])

    run.train(2)
    slow, _, _ = quick, steps, whole = after("")
    assert (steps, whole) == ([1, 2], True)
    for step in (3, 4):
        run.train(1)
        quick, *news = after(quick)
        assert news == [[step], False]
    assert after(slow)[1:] == ([3, 4], False) and after(quick)[1:] == ([], False)
    assert after("of-a-server-since-restarted")[2]
    run.end()


def test_the_list_follows_a_resume_and_outlasts_a_broken_run():
    run, broken, listing = WrittenRun("long", max_steps=5000), WrittenRun("broken"), Listing()
    broken.end()
    broken.folder.info.write_text("{")
    run.log.note("long " * 2000)
    run.train(3000)
    run.log.note("long " * 2000)
    run.end("stopped")
    (listed,) = listing.runs()
    assert (listed["step"], listed["max_steps"], listed["curve"][-1][0]) == (3000, 5000, 3000)
    assert 12 <= len(listed["curve"]) <= 24 and listed["curve"][0][0] < 300
    run.begin(1000)
    run.train(1, loss=9.0)
    (listed,) = listing.runs()
    assert (listed["status"], listed["phase"], listed["curve"][-1]) == ("running", "training", [1001, 9.0])
    assert [step for step, _ in listed["curve"]] == sorted(step for step, _ in listed["curve"])
    run.end()


def test_a_log_comes_in_whole_lines_with_no_secret_and_no_link_is_followed(tmp_path):
    run, private = WrittenRun("logs"), tmp_path / "private"
    private.write_text("not the run's\n")
    run.attempt.log("rank-0").symlink_to(private)
    for rank in (10, 2):
        run.attempt.log(f"rank-{rank}").write_text("\x1b[1mone\x1b[0m\nhf_" + "a" * 17)
    first = read_log(run.folder, "../../../../private", "")
    assert (first["logs"], first["text"]) == (["rank-2", "rank-10"], "one\n")
    with run.attempt.log("rank-2").open("a") as log:
        print("a" * 17, file=log)
    assert read_log(run.folder, "rank-2", first["cursor"])["text"] == "***\n"
    assert read_log(run.folder, "rank-10", first["cursor"])["replace"]
    run.end()

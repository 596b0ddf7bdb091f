"""`wcacl serve`, as a real process on a port of the loopback address."""

import json
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product

import onnx
import pytest
from served import FOR_TRAINING, PATIENCE, Server, command, reply
from toy_kinds import nearly, quick_run, write_tasks
from toy_run import wcacl

from wcacl_fast import api
from wcacl_fast.cli.parser import make_parser
from wcacl_fast.workflows.opening import open_model
from wcacl_fast.workflows.serve.answerer import Answerer
from wcacl_fast.workflows.serve.queries import Query

SECRET = "confidential"
TEXTS = ["a x", "b y z c", "", "f e " * 20]  # the last is cut
ROWS = {
    **dict.fromkeys(["classification", "regression", "multilabel", "ranking"], TEXTS),
    "tagging": [["a", "x"], "b y z", {"words": ["z"]}],
    "qa": [["a", "a b x c"], {"question": "b", "context": "e f y z x a " * 9, "id": "long"}, ["c", "x"]],
    "pair": [["a", "b x"], {"text": "c d", "query": "y"}],
}
SMALL_LIMITS = "--max-body", 200_000, "--max-rows", 16, "--max-queue", 8
BAD = [
    (400, b'{"rows": ["confidential"', "not JSON"),
    (400, b"\xff\xfe\xfd", "not JSON"),
    (422, [SECRET], "not an object"),
    (422, {"task": "ranking", "row": [SECRET]}, "Did you mean 'rows'?"),
    (422, {"task": "ranking", "rows": "rows.jsonl"}, "has to be a list"),  # `predict` would open that file
    (422, {"rows": [SECRET]}, "Choose from: 'classification'"),
    (422, {"task": "rankin", "rows": [SECRET]}, "Did you mean 'ranking'?"),
    (422, {"task": [SECRET], "rows": ["a"]}, "There is no task"),
    (422, {"task": "ranking", "rows": ["a", {SECRET: "a"}]}, "row 2"),
    (422, {"task": "pair", "rows": [SECRET]}, "this row has 1 part(s)"),
    (422, {"task": "pair", "rows": [{"text": SECRET}]}, "'query'"),
    (422, {"task": "classification", "rows": [["17", SECRET]]}, "where a label would"),
    (422, {"task": "classification", "rows": [SECRET + "\ud83d"]}, "half of a character"),
    (422, {"task": "classification", "rows": [SECRET], "top": 0}, "1 or more"),
    (422, {"task": "classification", "rows": [SECRET], "top": [2]}, "whole number"),
    (422, {"task": "regression", "rows": [SECRET], "top": 1}, "not 'regression'"),
    (422, b'{"task": "ranking", "rows": ' + b"[" * 700 + b"]" * 700 + b"}", "nested too deeply"),
    (422, b"[" * 100_000, "nested too deeply"),
    (422, {"task": "pair", "rows": [SECRET * 15_000]}, "this row has 1 part(s)"),
    (413, {"task": "ranking", "rows": [SECRET] * 17}, "17 rows, and the limit is 16"),
    (413, {"task": "ranking", "rows": [SECRET * 100_000]}, "limit of 200,000 bytes"),
]

# The model waits for a line of input at a text of 7 words, and fails at one of 9, quoting a text.
HOLDS, FAILS = "a " * 7, "a " * 9
GATE = f"""
from wcacl_fast.inference.onnx import OnnxModel
def gated(model, chunks, tasks, answers=OnnxModel.answers):
    if 7 + 2 in chunks[0].lengths:
        print("held", flush=True)
        sys.stdin.readline()
    if 9 + 2 in chunks[0].lengths:
        raise ValueError({SECRET!r})
    return answers(model, chunks, tasks)
OnnxModel.answers = gated
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    pair = {"name": "pair", "train": "rows.jsonl", "text": ["text", "query"], "label": "classification"}
    return api.load_run(quick_run(folder, [*write_tasks(folder), pair]))


@pytest.fixture(scope="module")
def export(run):
    run.export(path := run.path.parent / "toy.onnx", format="onnx")
    return path


@pytest.fixture(scope="module")
def server(export):
    with Server(export, "--port", 0, *SMALL_LIMITS, without=FOR_TRAINING) as server:
        yield server


@pytest.fixture
def held(export):
    """A server whose model is busy with one request, until `release`."""
    with Server(export, "--port", 0, *SMALL_LIMITS, without=FOR_TRAINING, prelude=GATE) as server:
        server.first = server.send(asking(HOLDS))
        assert server.process.stdout.readline() == "held\n"
        yield server
        server.first.close()


def release(server):
    print(file=server.process.stdin, flush=True)


def asking(*rows, task="classification", **keys):
    return {"task": task, "rows": list(rows), **keys}


def right(run, asked):
    answers = run.predict(asked["rows"], asked["task"], top=asked.get("top"))
    return 200, {"answers": nearly(list(answers))}


def assert_answers_every_kind(server, run):
    both = asking(*TEXTS, task=["multilabel", "regression"], top=2)
    for asked in [*(asking(*rows, task=task) for task, rows in ROWS.items()), both, asking()]:
        assert server.ask(asked) == right(run, asked)


def test_an_export_is_served_without_the_libraries_that_train(server, run):
    assert_answers_every_kind(server, run)
    assert server.metrics()["wcacl_cut_rows_total regression"] >= 2


def test_a_run_is_served_too(run):
    with Server(run.path, "--port", 0) as server:
        assert_answers_every_kind(server, run)
        assert server.ask(None, "/health")[1]["model"] == "run"


def test_it_listens_on_the_loopback_address_and_port_8000_by_default(server):
    assert server.address[0] == "127.0.0.1"
    assert make_parser().parse_args(["serve", "toy.onnx"]).port == 8000


def test_health_names_the_model_its_tasks_and_the_limits(server):
    status, health = server.ask(None, "/health")
    assert (status, health["model"], set(health["tasks"])) == (200, "toy.onnx", set(ROWS))
    assert health["tasks"]["pair"] == {"kind": "classification", "text": ["text", "query"]}
    assert health["tasks"]["qa"] == {"kind": "qa", "text": ["question", "context"]}
    assert health["limits"] == {"body": 200_000, "rows": 16, "queue": 8}


@pytest.mark.parametrize("number", range(len(BAD)))
def test_a_bad_request_is_refused_with_its_reason(server, number):
    status, body, reason = BAD[number]
    got, refusal = server.ask(body)
    assert got == status and reason in refusal["error"]


def test_a_body_of_unstated_length_is_limited_too(server):
    assert server.ask(iter([b" " * 150_000] * 2))[0] == 413


def test_a_request_is_read_as_if_no_other_were_in_its_batch(run):
    """In one file, a row would lend its columns and its "no answer" to the next, and shift its number."""
    unanswerable = {"question": "a", "context": "b", "answers": {"text": [], "answer_start": []}}
    requests = [(task, [row]) for task, rows in ROWS.items() for row in rows]
    requests += [("qa", [unanswerable]), ("tagging", [{"text": "a x"}]), ("qa", [])]
    queries = [Query(rows, (task,), False, None) for task, rows in requests]
    *replies, refusal = Answerer(open_model(run.path))(
        [*queries, Query([{"text": "a"}], ("pair",), False, None)]
    )
    assert [each.answers for each in replies] == nearly(
        [list(run.predict(rows, task)) for task, rows in requests]
    )
    assert refusal.status == 422


def test_an_export_that_names_no_columns_takes_pairs_and_texts_in_one_batch(run, export, tmp_path):
    graph = onnx.load(export)
    tasks = next(entry for entry in graph.metadata_props if entry.key == "tasks")
    described = json.loads(tasks.value)["pair"]
    tasks.value = json.dumps({"pair": {key: described[key] for key in described if key != "settings"}})
    onnx.save(graph, tmp_path / "earlier.onnx")
    rows = [["a", "b x"]], ["a"]
    replies = Answerer(open_model(tmp_path / "earlier.onnx"))(
        [Query(r, ("pair",), False, None) for r in rows]
    )
    assert replies[0].answers == nearly(list(run.predict(rows[0], "pair"))) != replies[1].answers


def test_waiting_requests_share_a_batch_and_a_bad_one_fails_alone(held, run):
    good = [asking("a x"), asking("b y", "c"), asking("z", top=1), asking("x y", task="regression")]
    sent = [held.send(asked) for asked in [asking(FAILS), *good, asking({SECRET: "a"})]]
    held.wait_for("wcacl_queue_requests", 7)
    release(held)
    failed, *answered, refused = map(reply, sent)
    assert answered == [right(run, asked) for asked in good]
    assert (failed[0], refused[0]) == (500, 422)
    assert "ValueError at <string>" in held.log() and SECRET not in held.log() + str(failed)
    metrics = held.metrics()
    assert (metrics["wcacl_batch_rows_count"], metrics["wcacl_batch_rows_sum"]) == (2, 8)
    assert [metrics[f"wcacl_requests_total {status}"] for status in (200, 422, 500)] == [5, 1, 1]
    assert (metrics["wcacl_rows_total classification"], metrics["wcacl_request_seconds_count"]) == (5, 5)


def test_a_full_queue_refuses_and_those_who_left_it_are_not_computed(held, run):
    *leaving, staying = [held.send(asking(*["a"] * 10)) for _ in range(7)]
    held.wait_for("wcacl_queue_requests", 8)
    status, refusal = held.ask(asking("a"))
    assert status == 429 and "8 requests wait" in refusal["error"]
    for connection in leaving:
        connection.close()
    assert held.ask(None, "/health")[0] == 200  # by then it has seen them go
    release(held)
    assert reply(staying) == right(run, asking(*["a"] * 10))
    held.wait_for("wcacl_requests_total 499", 6)
    assert held.metrics()["wcacl_batch_rows_sum"] == 11


@pytest.mark.parametrize(("number", "status"), [(signal.SIGTERM, -signal.SIGTERM), (signal.SIGINT, 130)])
def test_a_signal_ends_it_once_it_has_answered_what_it_took(held, run, number, status):
    waiting = [asking(*[text] * 10) for text in TEXTS]  # a batch each
    sent = [held.send(asked) for asked in waiting]
    held.wait_for("wcacl_queue_requests", 5)
    with closing(held.connection()) as idle:
        idle.request("GET", "/health")
        idle.getresponse().read()
        held.process.send_signal(number)
        assert idle.sock.recv(1) == b""  # it hangs up on those who wait for nothing
    time.sleep(0.3)
    assert held.process.poll() is None
    release(held)
    assert list(map(reply, [held.first, *sent])) == [right(run, each) for each in (asking(HOLDS), *waiting)]
    assert held.process.wait(PATIENCE) == status and held.log() == ""


def test_ten_times_the_capacity_gets_right_answers_or_clear_refusals_in_level_memory(server, run):
    """The queue holds 8 requests, and 80 clients each send their next as soon as they have a reply."""
    texts = [
        " ".join(letters) + " z" * (number % 7) for number, letters in enumerate(product("abxy", repeat=3))
    ]
    rng, good = random.Random(0), []
    for task in ("classification", "regression", "multilabel", "tagging") * 12:
        good.append(asking(*rng.sample(texts, rng.randint(1, 16)), task=task))
    cases = [(asked, *right(run, asked)) for asked in good]
    cases += [(body, status, reason) for status, body, reason in BAD]
    statuses, memory = Counter(), []

    def check(case):
        body, status, expected = case
        got, content = server.ask(body)
        if got == 429:
            assert "overloaded" in content["error"]
        else:
            assert got == status and (content == expected if got == 200 else expected in content["error"])
        return got

    with ThreadPoolExecutor(80) as clients:
        for _ in range(4):
            statuses.update(clients.map(check, rng.choices(cases, k=800)))
            memory.append(server.metrics()["process_resident_memory_bytes"])
    assert set(statuses) == {200, 400, 413, 422, 429}, statuses
    assert memory[-1] - memory[0] < 10e6, memory  # the last three rounds send some 55 MB
    assert server.metrics()["wcacl_queue_requests"] == 0
    assert server.ask(good[0]) == right(run, good[0])


def test_nothing_that_a_client_sends_reaches_the_log_or_the_metrics(server):
    for _, body, _ in BAD:
        server.ask(body, f"/predict?text={SECRET}")
    assert server.ask(asking(SECRET * 20))[0] == 200
    for opening in (f"GET /{SECRET} HTTP/1.0\r\n\r\n", f"{SECRET} is no request\r\n\r\n"):
        with socket.create_connection(server.address, PATIENCE) as connection:
            connection.sendall(opening.encode())
            assert connection.recv(12) in (b"HTTP/1.1 404", b"HTTP/1.1 400")
    assert SECRET not in server.log() + str(server.metrics())


def test_a_port_in_use_is_one_clear_error(export, server, capsys):
    assert wcacl("serve", export, "--port", server.address[1]) == 2
    assert f"cannot listen on port {server.address[1]} of 127.0.0.1: Address" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--host", ""], "--host is empty"),
        (["--port", "70000"], "port must be 0-65535"),
        (["--set", "predict.precision=int8"], "Leave out --set"),
        (["--blend", "soft"], "Leave out --blend"),
    ],
)
def test_flags_that_cannot_hold_are_refused(export, flags, reason, capsys):
    assert wcacl("serve", export, *flags) == 2
    assert reason in capsys.readouterr().err


def test_a_file_of_rows_in_the_models_place_is_named_as_that(run, capsys):
    assert wcacl("predict", run.path.parent / "rows.jsonl", run.path) == 2
    assert "rows.jsonl is neither a run nor an ONNX export" in capsys.readouterr().err


def test_a_missing_extra_is_named(export, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert wcacl("serve", export, "--port", 0) == 2
    assert "the extra `serve`" in capsys.readouterr().err


def test_predict_answers_from_an_export_without_the_libraries_that_train(run, export):
    rows, flags = export.parent / "rows.jsonl", ["--task", "multilabel", "--task", "pair", "--copy", "query"]
    arguments = command("predict", export, rows, *flags, "--top", 1, without=FOR_TRAINING)
    lines = subprocess.check_output(arguments, text=True).splitlines()
    expected = list(run.predict(rows, ["multilabel", "pair"], copy="query", top=1))
    assert len(expected) == 200 and list(map(json.loads, lines)) == nearly(expected)


def test_predict_writes_squads_file_from_an_export(run, export, tmp_path):
    (rows := tmp_path / "questions.csv").write_text("id,question,context\nq1,a,a b x c\nq2,b,y x\n")
    assert wcacl("predict", export, rows, "--task", "qa", "--format", "squad", "--out", tmp_path / "a") == 0
    expected = {answer["id"]: answer["prediction"] for answer in run.predict(rows, "qa")}
    assert json.loads((tmp_path / "a").read_text()) == expected


def test_predict_refuses_what_an_export_cannot_do(export, capsys):
    arguments = "predict", export, export.parent / "rows.jsonl", "--task", "pair"
    assert wcacl(*arguments, "--out", export) == wcacl(*arguments, "--format", "glue") == 2
    overwriting, glue = capsys.readouterr().err.splitlines()
    assert "would overwrite" in overwriting and "Give the run" in glue

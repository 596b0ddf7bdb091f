"""The tables that the terminal and the report share."""

from wcacl_fast.cli import tables as terminal
from wcacl_fast.workflows.tables import score_table


def scores(**tasks):
    return {"tasks": tasks, "average": 50.0, "worst": 10.0}


def task(score, metric="accuracy", **more):
    return {"score": score, "metrics": {metric: abs(score)}, "examples": 1200, **more}


def printed_rows(capsys, results):
    terminal.scores(results)
    header, _, *rows = capsys.readouterr().out.splitlines()
    return [line.split() for line in (header, *rows)]


def test_a_tiny_error_is_not_rounded_to_zero(capsys):
    results = scores(price=task(-0.00123, "rmse", baselines={"constant": -0.0456}))
    [(_, cells)] = score_table(results).rows
    expected = ["-0.00123", "-0.0456", "rmse", "0.00123", "1,200"]
    assert " ".join(cell.text for cell in cells).split() == expected
    assert sorted(printed_rows(capsys, results)[1]) == sorted(["price", *expected])


def test_a_column_keeps_its_place_if_the_first_task_lacks_it(capsys):
    results = scores(spans=task(1.0), team=task(2.0, baselines={"tfidf": 3.0}))
    assert score_table(results).columns == ["Task", "Score", "TF-IDF", "Metrics", "Rows scored"]
    assert printed_rows(capsys, results)[:3] == [
        ["task", "score", "tfidf", "examples", "metrics"],
        ["spans", "1.0", "1,200", "accuracy", "1.0"],
        ["team", "2.0", "3.0", "1,200", "accuracy", "2.0"],
    ]


def test_names_stay_text_and_replace_no_total(capsys):
    rows = printed_rows(capsys, scores(**{"average": task(7.0), "[red]X\x1b": task(8.0)}))
    assert [row[:2] for row in rows[1:]] == [
        ["average", "7.0"],
        ["[red]X\\x1b", "8.0"],
        ["average", "50.0"],
        ["worst", "10.0"],
    ]

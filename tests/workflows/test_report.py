"""The pages of real runs, opened in a real browser."""

import json
import os
import shutil

import pytest
import tomli_w
from playwright.sync_api import sync_playwright
from toy_kinds import quick_run, write_tasks
from toy_run import lines, results, train, wcacl, write_experiment

MARKUP = '<img src=x onerror="document.title=1">&amp;</td>'
SCRIPT = "<script>alert(1)</script>"


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    if not chromium:
        (pytest.fail if "WCACL_REQUIRE_BROWSER" in os.environ else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def opened(browser):
    """Every page has to load nothing else, log no error, and fit a laptop's and a phone's width."""

    def open_(folder):
        page, noticed = browser.new_page(), []
        page.on("request", lambda request: noticed.append(request.url))
        page.on("console", lambda message: noticed.append(message.text))
        page.goto((folder / "report.html").as_uri())
        assert noticed == [page.url]
        for width in (390, 1200):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return open_


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return write_experiment(tmp_path_factory.mktemp("toy"), ("moods", "tones"), train={"log_every": 1})


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True, level=2))


def table(page, title, number=0):
    rows = section(page, title).locator("tbody").nth(number).locator("tr").all()
    return {cells[0]: cells[1:] for cells in (row.locator("th, td").all_text_contents() for row in rows)}


def charts(page, title):
    """The names of those that draw a line."""
    figures = section(page, title).locator("figure:not(.overlay)").all()
    assert all(figure.locator(".series path").bounding_box()["width"] > 50 for figure in figures)
    return [figure.locator("b").text_content() for figure in figures]


def test_a_run_shows_its_scores_its_mix_and_the_bandit(toy, tmp_path, opened):
    tasks, page = train(toy, tmp_path, "train.steps=30")["tasks"], opened(tmp_path)
    assert {name: row[0] for name, row in table(page, "Dev scores").items()} == {
        name: f"{task['score']:.1f}" for name, task in tasks.items()
    }
    first_epoch = lines(tmp_path)[14]["tasks"]["moods"]["batches"] / (15 * 4)
    assert table(page, "Task mix per epoch")["moods"][0] == f"{first_epoch:.1%}"
    passes = sum(map(float, table(page, "Task mix per epoch", 1)["moods"]))
    assert passes == pytest.approx(tasks["moods"]["passes"], abs=0.011)
    for title in ("Training loss", "Dev scores by step", "Sampling policy", "Queues"):
        assert charts(page, title) == ["moods", "tones"]
    assert section(page, "Training loss").locator(".overlay li").all_text_contents() == ["moods", "tones"]
    assert list(table(page, "Dev scores per class")) == list(tasks["moods"]["classes"])

    written = (tmp_path / "report.html").read_bytes()
    (tmp_path / "report.html").unlink()
    assert wcacl("report", tmp_path) == 0
    assert (tmp_path / "report.html").read_bytes() == written


def test_fifty_tasks_with_markup_for_names_and_labels_stay_text(toy, tmp_path, opened):
    rows = [{"text": "a b", "label": MARKUP}, {"text": "c d", "label": "plain"}] * 4
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    names = [f"{number}{MARKUP}" for number in range(50)]
    experiment = {
        "model": {"encoder": str(toy.parent / "encoder")},
        "train": {"recipe": "paper", "steps": 4, "epochs": 1, "log_every": 1, "eval_every": 0},
        "task": [{"name": name, "train": "rows.jsonl", "dev": "rows.jsonl"} for name in names],
    }
    (tmp_path / "many.toml").write_text(tomli_w.dumps(experiment))
    train(tmp_path / "many.toml", tmp_path / "run")
    page = opened(tmp_path / "run")
    assert page.locator("img, script").count() == 0
    assert list(table(page, "Training scores")) == charts(page, "Sampling policy") == names
    assert MARKUP in table(page, "Training scores per class")


def titles(page, title):
    return section(page, title).locator("h3, summary, figure b").all_text_contents()


def test_every_kind_shows_where_it_goes_wrong_and_scripts_stay_text(tmp_path, opened):
    tasks = write_tasks(tmp_path)
    rows = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    rows = [
        row | {"text": f"{n:b} {SCRIPT}", "hundred": f"{n % 100}{SCRIPT}"} for n, row in enumerate(3 * rows)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tasks.append({"name": "hundred", "train": "rows.jsonl", "dev": "rows.jsonl", "label": "hundred"})
    train(quick_run(tmp_path, tasks) / "experiment.toml", tmp_path / "whole", "train.eval_rows=600")
    assert wcacl("report", tmp_path / "whole", "--texts") == 0
    page = opened(tmp_path / "whole")
    assert page.locator("img, script").count() == 0
    assert set(titles(page, "Worst mistakes")) == {task["name"] for task in tasks}
    assert SCRIPT in section(page, "Worst mistakes").text_content()
    assert titles(page, "Answers against truths") == ["regression"]
    assert {"classification", "hundred"} <= set(titles(page, "Reliability"))
    matrices = section(page, "Confusions").locator(".tables > div")
    two = matrices.filter(has=page.get_by_role("heading", name="classification")).locator("td")
    assert two.count() == 4
    hundred = matrices.filter(has_text="the 12 most confused of 100 classes")
    assert hundred.locator(".scroll").evaluate("box => box.scrollWidth == box.clientWidth")
    assert (
        hundred.locator("tbody tr").count() == 12
        and SCRIPT in hundred.locator("tbody th").first.text_content()
    )


def test_experts_show_the_gate_and_link_to_their_meta_runs(toy, tmp_path, opened):
    settings = "meta.steps=3", "meta.inner_steps=1", "experts.choose_on=dev"
    confusion = train(toy, tmp_path, *settings, command="experts")["gate"]["confusion"]
    page = opened(tmp_path)
    assert table(page, "The gate")["moods"][:2] == [str(count) for count in confusion["moods"].values()]
    assert "flatters" in page.locator(".warning").text_content()
    page.get_by_role("link", name="experts/moods").click()
    assert charts(page, "Task distribution p(T)") == charts(page, "Dev scores by meta-step")
    assert {"Outer step size β", "Inner steps K"} <= set(charts(page, "The whole run"))


def test_a_comparison_and_its_transfer(toy, tmp_path, opened):
    targets = toy.with_name("targets.toml")
    task = {"name": "new", "train": "tones-train.csv", "dev": "tones-dev.csv", "head": "tones"}
    targets.write_text(tomli_w.dumps({"transfer": {"fractions": [0]}, "task": [task]}))
    flags = "--strategies", "uniform,sqrt", "--seeds", 2, "--transfer", targets, "--out", tmp_path
    assert wcacl("compare", toy, *flags) == 0
    page, uniform = opened(tmp_path), results(tmp_path)["strategies"]["uniform"]
    assert table(page, "Strategies")["uniform"][0] == f"{uniform['average']:.1f} ± {uniform['std']:.1f}"
    assert list(table(page, "Transfer")) == ["new"]
    transferred = tmp_path / uniform["runs"][0] / "transfer"
    zero_shot = results(transferred)["settings"]["0"]["average"]
    assert table(opened(transferred), "Scores per task") == {"new": [f"{zero_shot:.1f}"]}


def test_a_damaged_log_is_named(toy, tmp_path, capsys):
    train(toy, tmp_path, "train.steps=2")
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write("{\n")
    assert wcacl("report", tmp_path) == 2
    assert "metrics.jsonl, line 3" in capsys.readouterr().err

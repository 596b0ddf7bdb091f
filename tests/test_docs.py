"""The manual's commands run, its settings exist, and its links lead somewhere."""

import ast
import json
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import tomllib
from contextlib import ExitStack
from pathlib import Path

import pytest
import tomli_w
from served import Server
from toy_kinds import nearly
from toy_run import results, wcacl, write_encoder

from wcacl_fast.cli.parser import make_parser
from wcacl_fast.config import Experiment
from wcacl_fast.config.file import load_experiment
from wcacl_fast.workflows.compare.variants import variants_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
DEFAULT_URL = "http://127.0.0.1:8000"
LAUNCHED = {
    "wcacl": [],
    "wcacl_fast": [],
    "wcacl_fast/train.py": ["train"],
}  # and the words that each implies


def blocks(text):
    """(the prose before it, language, code) of each fenced block."""
    parts = re.split(r"^```(\w*)\n(.*?)^```$", text, flags=re.DOTALL | re.MULTILINE)
    return list(zip(parts[:-1:3], parts[1::3], parts[2::3], strict=True))


def commands(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [words for words in lines if words]


class Shell(ExitStack):
    """A server runs beside the later commands, as in a second terminal."""

    def __init__(self, training_flags):
        super().__init__()
        self.training_flags, self.replies = training_flags, []

    def run(self, program, *arguments):
        if [program, *arguments[:1]] == ["wcacl", "serve"]:
            self.server = self.enter_context(Server(*arguments[1:], *another_port_if_need_be()))
        elif program == "wcacl":
            trains = arguments[0] in ("train", "transfer", "compare", "experts")
            assert wcacl(*arguments, *self.training_flags * trains) == 0, arguments
        elif program == "curl":
            assert any(argument.startswith(f"{DEFAULT_URL}/") for argument in arguments)
            ours = [argument.replace(DEFAULT_URL, self.server.url) for argument in arguments]
            self.replies.append(json.loads(subprocess.check_output([program, "--noproxy", "*", "-f", *ours])))
        else:
            subprocess.run([program, *arguments], check=True)


def another_port_if_need_be():
    """Something else may be listening on the default one."""
    try:
        socket.create_server(("127.0.0.1", 8000)).close()
    except OSError:
        return ["--port", 0]
    return []


def follow(page, *flags, heading=""):
    """Does what a reader would, from `heading` on. `flags` are added to the commands that train.

    Returns the replies to `curl`.
    """
    text = (ROOT / "docs" / page).read_text()
    with Shell(flags) as shell:
        for prose, language, code in blocks(text[text.index(heading) :]):
            if language == "toml":
                Path(re.findall(r"Save this as `(.+?)`", prose)[-1]).write_text(code)
            elif language == "python":
                exec(code, {})
            elif language and not re.search("configs/|pip install", code):  # those fetch data or packages
                for words in commands(code):
                    shell.run(*words)
    return shell.replies


def test_the_tutorial_and_the_pages_that_continue_it(tmp_path, monkeypatch, capsys):
    (tmp_path / "wcacl_fast").mkdir()
    (tmp_path / "wcacl_fast" / "demo").symlink_to(ROOT / "wcacl_fast" / "demo")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wcacl_fast.plan.effort.FOLDS", 2)  # five would take a minute more
    [reply] = follow("tutorial.md")
    assert [answer["prediction"] for answer in reply["answers"]] == ["billing"]
    assert results("runs/support")["scored_on"] == "cross-validation"
    assert results("runs/support")["worst"] > 50
    assert json.loads(Path("runs/support/calibration.json").read_text())["tasks"]["team"]["temperature"] != 1
    assert (
        Path("support.onnx").stat().st_size < Path("runs/support/model/model.safetensors").stat().st_size / 3
    )
    follow("commands.md", "--set", "train.steps=2")
    follow("python.md")
    follow("model.md", "--set", "train.steps=5", heading="## Adding a task later")
    before, after = (
        list(map(json.loads, Path(name).read_text().splitlines())) for name in ("answers.jsonl", "both.jsonl")
    )
    assert [row["team"] for row in after] == nearly([row["team"] for row in before])
    follow("answers.md")
    reply, health = follow("serving.md", "--set", "train.steps=25")
    assert reply["answers"][0]["team"]["prediction"] == "delivery" and health["limits"]["rows"] == 32
    printed = capsys.readouterr().out
    assert "['billing', 'delivery']" in printed and "'label': 'billing'" in printed


def test_the_loop_that_makes_labels_go_further(tmp_path, monkeypatch):
    """A toy encoder stands in for the tutorial's, and for the student."""
    shutil.copytree(ROOT / "wcacl_fast" / "demo", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("wcacl_fast.plan.effort.FOLDS", 2)
    assert wcacl("init", "tickets.csv", "urgency.csv", "--out", "support.toml") == 0
    toy = {"model": {"encoder": str(write_encoder(tmp_path / "toy"))}, "train": {"steps": 2, "folds": 2}}
    Path("support.toml").write_text(tomli_w.dumps(tomllib.loads(Path("support.toml").read_text()) | toy))
    assert wcacl("train", "support.toml", "--out", "runs/support") == 0
    for _, language, code in blocks((ROOT / "docs" / "labels.md").read_text()):
        if language == "python":
            exec(code, {})
        for words in commands(code) if language == "sh" else ():
            flags = ["--student", "toy", "--set", "train.steps=2"] * (words[1] == "distill")
            assert words[0] != "wcacl" or wcacl(*words[1:], *flags) == 0, words
    assert Path("next.csv").read_text().startswith("id,text,team,")
    assert results("runs/student")["teacher"]["tasks"].keys() == {"team", "urgency"}


def each(name, find):
    """A case for each thing that `find` finds on any page. Finding none at all is an error."""
    cases = [
        pytest.param(found, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, found in enumerate(find(page))
    ]
    return pytest.mark.parametrize(name, cases)


def code_in(*languages):
    return lambda page: [code for _, language, code in blocks(page.read_text()) if language in languages]


def mentions(page):
    """Commands within a sentence or a table, which may leave out arguments."""
    spans = re.findall(r"`((?:wcacl|deepspeed|torchrun|srun|mpirun|make|python) [^`]+)`", page.read_text())
    return [shlex.split(span) for span in spans]


def whole_commands(page):
    """Those of the shell blocks, and the mentions that name an experiment or a run."""
    in_blocks = [words for code in code_in("sh", "bash")(page) for words in commands(code)]
    return in_blocks + [words for words in mentions(page) if re.search(r" (configs|runs)/", " ".join(words))]


def our_arguments(shown):
    """What follows our program's name, whichever launcher comes before it."""
    for words in shown:
        if start := next((word for word in words if word in LAUNCHED), None):
            given = LAUNCHED[start] + words[words.index(start) + 1 :]
            if given and given[0] != "COMMAND":
                yield [word for word in given if word != "..."]


def scripts(page):
    """The repository's file that a `python` command runs, and the flags that it is given."""
    for words in whole_commands(page) + mentions(page):
        if found := re.search(r"python (?:-m (bench\.\w+)|(\S+\.py))(.*)", " ".join(words)):
            yield found[2] or f"{found[1].replace('.', '/')}.py", re.findall(r"--[\w-]+", found[3])


def make_targets(page):
    return [words[1] for words in whole_commands(page) + mentions(page) if words[0] == "make"]


def our_imports(page):
    nodes = [node for code in code_in("python")(page) for node in ast.walk(ast.parse(code))]
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    return [line for line in imports if "wcacl_fast" in line]


@each("arguments", lambda page: our_arguments(mentions(page)))
def test_mentioned_commands_and_flags_exist(arguments, capsys):
    with pytest.raises(SystemExit, match="0"):
        make_parser().parse_args([arguments[0], "--help"])
    flags = re.findall(r"--[\w-]+", capsys.readouterr().out)
    assert [word for word in arguments if word.startswith("--") and word not in flags] == []


@each("arguments", lambda page: our_arguments(whole_commands(page)))
def test_commands_have_real_flags_files_and_keys(arguments, monkeypatch):
    monkeypatch.chdir(ROOT)
    given = make_parser().parse_args(arguments)
    if getattr(given, "ds_config", None):
        assert given.ds_config.is_file()
    if (path := getattr(given, "experiment", None)) and path.parts[0] == "configs":
        experiment = load_experiment(path, given.overrides)
        if given.command == "compare":
            assert variants_of(experiment, ",".join(given.strategies), given.vary)


@each("script", scripts)
def test_scripts_exist_and_have_their_flags(script):
    path, flags = script
    source = (ROOT / path).read_text()
    if "add_arguments(" in source:
        source += (ROOT / "bench" / "cases.py").read_text()
    assert [flag for flag in flags if f'"{flag}"' not in source] == []


@each("target", make_targets)
def test_make_has_the_target(target):
    assert f"\n{target}:" in (ROOT / "Makefile").read_text()


@each("line", our_imports)
def test_python_examples_import_real_names(line):
    exec(line, {})


@each("code", code_in("toml"))
def test_settings_are_valid(code):
    table = tomllib.loads(code)
    tasks = [
        {"name": f"task {number}"} | ({} if task.keys() & {"preset", "dataset"} else {"train": "a"}) | task
        for number, task in enumerate(table.get("task", [{}]))
    ]
    Experiment.model_validate(table | {"task": tasks})


def links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        yield page.parent / target if target else page, anchor


@each("link", links)
def test_links_lead_somewhere(link):
    linked, anchor = link
    assert linked.exists()
    if anchor:
        titles = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_shipped_experiments_are_valid(path):
    assert load_experiment(path).tasks


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {linked for linked, _ in links(PAGES[0])}


def test_the_configuration_reference_is_that_of_the_code():
    script = runpy.run_path(ROOT / "docs" / "make_configuration.py")
    assert script["PAGE"].read_text() == script["page"](), "run python docs/make_configuration.py"
    for section, _ in list(script["TABLES"].values())[1:]:
        assert [key for key, field in section.model_fields.items() if not field.description] == []

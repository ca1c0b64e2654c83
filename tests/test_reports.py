"""Tables, figures and pages of reports, built from synthetic or stored results."""

import csv
import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html import unescape
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest

from svcil_jax.errors import InputError
from svcil_jax.experiment import config_files
from svcil_jax.experiment.planning import plan_runs
from svcil_jax.experiment.resolvers import get_effective_settings
from svcil_jax.experiment.results import FinishedRun
from svcil_jax.experiment.sweep import Sweep
from svcil_jax.reporting import markup
from svcil_jax.reporting.classification import comparison_figures
from svcil_jax.reporting.classification.groups import group_runs
from svcil_jax.reporting.classification.protocols import RunProtocol
from svcil_jax.reporting.classification.published import read_published_results
from svcil_jax.reporting.generation import figures, tables
from svcil_jax.reporting.generation.published import get_published_scores
from svcil_jax.reporting.page import Report, Section
from svcil_jax.reporting.plots import render_figure
from svcil_jax.reporting.reports import build_report
from svcil_jax.runtime.monitor import NULL_MONITOR
from svcil_jax.storage.directory import ManagedDirectory

STORED_DIRECTORY = Path(__file__).parent / "stored"
COSTS = {"memory_bytes": 2720, "seconds": 1.5}
CONFUSION = {"true": [0, 1, 1, 2, 3], "predicted": [0, 1, 2, 2, 3], "count": [5, 3, 2, 5, 5]}
RESULTS = COSTS | {
    "kind": "classifier",
    "split": "test",
    "average_accuracy": 95.0,
    "last_accuracy": 90.0,
    "class_order": list("0123"),
    "tasks": [
        COSTS | {"classes": 2, "accuracy": 100, "accuracy_by_task": [100]},
        COSTS
        | {"classes": 4, "accuracy": 90, "accuracy_by_task": [80, 100], "confusion": CONFUSION},
    ],
}


def build_run(settings, method="icarl", **results):
    """Return a run of `method` on `digits`, with `settings` and `results` replaced."""
    config = plan_runs([config_files.read_config("digits")], {"method": method})[""]
    return FinishedRun(
        name="run",
        directory=STORED_DIRECTORY / "missing",
        settings=get_effective_settings(config) | settings,
        data_digest="digest",
        results=RESULTS | {"method": method} | results,
    )


def write_run(directory, run):
    directory.mkdir(parents=True)
    inputs = {"config": run.settings, "data": run.data_digest}
    ManagedDirectory(directory, "run").write({"inputs": inputs})
    (directory / "results.json").write_text(json.dumps(run.results))
    return directory


def test_report_command_lists_each_run_of_sweep_once(svcil, tmp_path):
    expected, sweep = {"icarl": 91.234, "lwf": 70.5}, tmp_path / "sweep"
    for method, accuracy in expected.items():
        write_run(sweep / method, build_run({}, method, average_accuracy=accuracy))
    ManagedDirectory(sweep, "sweep").write({})
    path = tmp_path / "new/report.html"
    status, output, _ = svcil("report", sweep, sweep, "--out", path, "--format", "csv")
    assert status == 0
    rows = list(csv.DictReader(output.splitlines()))
    assert [row["runs"] for row in rows] == ["1", "1"]
    actual = {row["method"]: float(row["average_accuracy"]) for row in rows}
    assert actual == pytest.approx(expected, abs=0.006)
    page = path.read_text()
    assert page.count("<img") == 2 + len(expected)  # curves, costs, and each method's matrices
    assert output in unescape(page)
    assert r"\begin{tabular}" in page
    assert not re.search("https?:", page)


def test_report_pools_seeds_with_standard_deviation():
    accuracies = enumerate([50, 52, 57])
    report = build_report([build_run({"seed": s}, average_accuracy=a) for s, a in accuracies])
    assert len(report.tables[0].table) == 2
    assert report.tables[0].table[1][:3] == ["icarl", "3", "53.0 ± 3.6"]
    assert report.csv_rows[1][2:4] == [53, 3.61]


@pytest.mark.parametrize(
    ("settings", "results", "expected"),
    [
        ({"backbone.width": 3}, {}, ["backbone"]),
        ({"protocol.order": 1}, {"class_order": list("3210")}, ["class order"]),
        ({"memory.size": 81}, {}, ["memory"]),
        ({"memory.codec": "avif", "memory.quality": 60}, {}, ["memory"]),
        ({"train.epochs": 81, "memory.bytes": 5}, {}, ["memory", "schedule"]),
        ({"loss.kd": 3, "seed": 4}, {}, []),
    ],
)
def test_group_runs_flags_incomparable_run(settings, results, expected):
    outlier = build_run(settings | {"method": "outlier"}, **results)
    groups = group_runs([outlier, *(build_run({"method": name}) for name in "ab")])
    actual = {group.label: group.differences for group in groups}
    assert actual == {"outlier": expected, "a": [], "b": []}


def test_group_runs_flags_methods_without_memory_even_in_majority():
    groups = group_runs([build_run({}, method) for method in ("lwf", "ewc", "icarl")])
    actual = {group.label: group.differences for group in groups}
    assert actual == {"lwf": ["memory"], "ewc": ["memory"], "icarl": []}


def test_report_plots_swept_numbers_and_escapes_labels(tmp_path):
    labels, method = ["<b>x", "$a^$", "=1+1", "猫"], "<i>$_$"
    line = [build_run({"loss.kd": kd, "method": method}, class_order=labels) for kd in (1, 2)]
    grid = [build_run({"loss.kd": value, "loss.temperature": value}) for value in (1, 2)]
    runs = [replace(run, directory=tmp_path) for run in line + grid]  # It holds no model.
    build_report(runs, include_images=True).write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "&lt;i&gt;$_$: loss.kd<" in page
    assert "icarl: loss.kd and loss.temperature<" in page
    assert "<i>" not in page
    assert "<b>" not in page


def test_markup_escapes_cells():
    table = [["a", "b"], ["=x_y|<b>*\n", "-1.5"], ["[1] 5% \\", "2 ± 1"]]
    assert markup.format_markdown(table).splitlines()[2] == r"| =x_y\|\<b\>\*\\n | -1.5 |"
    assert markup.format_csv(table).splitlines()[1] == r"'=x_y|<b>*\n,-1.5"
    expected_latex = r"{[}1] 5\% \textbackslash{} & 2 $\pm$ 1 \\"
    assert markup.format_latex(table).splitlines()[5] == expected_latex


def test_paper_table_aligns_runs_with_published_rows():
    run = {"data": "mnist", "pair": [8, 2], "class_names": list("0123456789"), "method": "ewc"}
    run |= {"surrogate": "noise", "equal_compute": False, "forgotten": 0.1, "retained": 0.2}
    control = run | {"surrogate": "none", "equal_compute": True}
    runs = [run | {"new": 0.3}, run | {"new": 0.5}, control | {"new": 0.9}, run | {"pair": [3, 2]}]
    _, *rows = tables.build_paper_table(dict(enumerate(runs)))
    assert rows[0] == ["8 → 2", "finetune", "none", "", "", "", "0.77", "0.93", "0.47"]
    assert rows[5] == ["8 → 2", "ewc", "noise", "0.10", "0.20", "0.40", "0.22", "0.93", "0.39"]
    assert rows[6][2:] == ["none, equal compute", "0.10", "0.20", "0.90", "", "", ""]
    assert get_published_scores("fashion_mnist", [9, 0])["finetune", "new_class"] == [0, 0.63, 0.56]


def test_page_and_generator_figures_escape_label(tmp_path):
    label = r"<b>$\nonsense$"
    table = [[label], [label]]
    gains = np.array([[np.nan, 0.1], [-0.1, np.nan]])
    png = render_figure(figures.plot_gains(label, [label, "b"], gains))
    assert png.startswith(b"\x89PNG")
    assert render_figure(figures.plot_table(table)).startswith(b"\x89PNG")
    section = Section(label, note=label, table=table, images={label: png})
    report = Report(title=label, tables=[section], csv_rows=table, sections=[section])
    report.write_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "<b>" not in page
    assert page.count("&lt;b&gt;") == 8 + 2  # in the page, and in its CSV


def test_report_command_reads_stored_generator_without_jax(tmp_path):
    run_directory = STORED_DIRECTORY / "format-1-generator"
    command = [sys.executable, "-X", "importtime", "-m", "svcil_jax.main", "report", run_directory]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "retained" in process.stdout
    assert " jax\n" not in process.stderr


def test_report_command_reads_images_of_stored_classifier(svcil, tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "run")
    path = tmp_path / "report.html"
    assert svcil("report", run_directory, "--include-images", "--out", path)[0] == 0
    assert "Images in memory" in path.read_text()


def test_report_command_refuses_invalid_input(svcil, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = write_run(tmp_path / "run", build_run({}))
    assert "neither a run nor a sweep" in svcil("report", STORED_DIRECTORY / "format-1/model")[2]
    assert "must end in .html" in svcil("report", run, "--out", "run/results.json")[2]
    assert "kind separately" in svcil("report", run, STORED_DIRECTORY / "format-1-generator")[2]
    (run / "results.json").write_text("{")
    assert "damaged" in svcil("report", run)[2]
    (run / "results.json").unlink()
    status, _, error = svcil("report", run)
    assert status == 2
    assert "has not finished" in error
    assert not (tmp_path / "report.html").exists()


@pytest.fixture
def skip_rendering(monkeypatch):
    monkeypatch.setattr("svcil_jax.reporting.classification.report.render_figure", lambda _: b"")


@pytest.mark.usefixtures("skip_rendering")
@pytest.mark.parametrize(
    ("settings", "changes", "expected_title"),
    [
        ({"data.name": "mnist"}, {"data_digest": "other"}, "mnist, 2 + 1×2 classes"),
        ({}, {"data_digest": "other"}, "digits, 2 + 1×2 classes, images other"),
        ({"data.validation": 0.1}, {}, "digits, 2 + 1×2 classes, validation 0.1"),
        ({"protocol.shots": 5}, {}, "digits, 2 + 1×2 classes, 5 shots"),
        ({}, {"results": RESULTS | {"tasks": RESULTS["tasks"][:1]}}, "digits, 2 classes"),
    ],
)
def test_report_ranks_each_protocol_separately(settings, changes, expected_title):
    first, last = (build_run({}, m, average_accuracy=a) for m, a in [("lwf", 99), ("icarl", 1)])
    report = build_report([last, replace(build_run(settings, "ewc"), **changes), first])
    methods = [[row[0] for row in section.table[1:]] for section in report.tables]
    assert methods == [["lwf", "icarl"], ["ewc"]]
    assert report.tables[1].title == f"Results: {expected_title}"
    texts = report.format_tables()
    assert texts["LaTeX"].count(r"\begin{tabular}") == 2
    assert [*csv.DictReader(texts["CSV"].splitlines())][2]["protocol"] == expected_title


@pytest.mark.usefixtures("skip_rendering")
def test_report_shows_added_metrics_beside_run_without_them():
    added = {"last_top5_accuracy": 98.76, "parameter_bytes": 3_000_000, "training_seconds": 7}
    report = build_report([build_run({}, **added), build_run({}, "lwf", average_accuracy=5)])
    columns = {title: cells for title, *cells in zip(*report.tables[0].table, strict=True)}
    assert columns["LAST top-5"] == ["98.8", ""]
    assert columns["parameters"] == ["3.0 MB", ""]
    assert columns["training seconds"] == ["7", ""]


@pytest.mark.usefixtures("skip_rendering")
def test_report_names_missing_runs_of_interrupted_sweep(svcil, tmp_path, monkeypatch):
    def run_first_only(config, path, *_, **__):
        if config.method != "icarl":
            raise KeyboardInterrupt
        write_run(path, build_run({}))

    monkeypatch.setattr("svcil_jax.experiment.sweep.run_experiment", run_first_only)
    monkeypatch.setattr("svcil_jax.experiment.sweep.build_experiment", lambda _: None)
    runs = plan_runs(
        [config_files.read_config("digits")], {"sweep.method": ["icarl", "lwf", "ewc"]}
    )
    sweep = Sweep(runs=runs, path=tmp_path / "sweep", monitor=NULL_MONITOR, write_report=print)
    with pytest.raises(KeyboardInterrupt):
        sweep.run_all()
    page = tmp_path / "report.html"
    _, latex, error = svcil("report", sweep.path, "--out", page, "--format", "latex")
    expected = "Of its 3 runs, these have not finished and are missing: method=lwf, method=ewc."
    assert expected in " ".join(error.split())
    assert expected in latex.splitlines()[0]
    assert re.search(f'class="warning">The sweep .* is incomplete. {expected}', page.read_text())
    for method in "lwf", "ewc":
        write_run(sweep.path / f"method={method}", build_run({}, method))
    assert "incomplete" not in svcil("report", sweep.path, "--out", page)[2]


@pytest.mark.usefixtures("skip_rendering")
def test_published_rows_follow_measured_rows_of_matching_protocol(svcil, tmp_path):
    run, path = write_run(tmp_path / "run", build_run({})), tmp_path / "published.csv"
    path.write_text(
        "method,data,increment,average_accuracy,source\n"
        "Best<b>,digits,2,99.90,=Table 1\nOther data,mnist,2,50,x\nOther tasks,digits,1,50,x\n",
        "utf-8-sig",
    )
    command = "report", run, "--out", tmp_path / "report.html", "--published", path
    lines = svcil(*command)[1].splitlines()
    assert lines[2].startswith("icarl")
    assert lines[3].split() == ["Best<b>", "(published", "[1])", "99.90"]
    assert lines[5:] == ["[1] =Table 1"]
    assert "<b>" not in (tmp_path / "report.html").read_text()
    _, row = csv.DictReader(svcil(*command, "--format", "csv")[1].splitlines())
    assert (row["method"], row["runs"], row["source"]) == ("Best<b> (published)", "", "'=Table 1")
    assert "No published result" in svcil(*command[:-1], "cifar100")[2]


def test_published_row_without_protocol_is_refused_beside_two(tmp_path):
    (path := tmp_path / "published.csv").write_text("method,last_accuracy,source\nA,50,x\n")
    runs = [build_run({}), build_run({"protocol.shots": 5})]
    with pytest.raises(InputError, match="'A' matches several protocols"):
        build_report(runs, published=read_published_results(str(path)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "method,source,last_accuracy,\nA,Müller,65.20,\n\n",
        "sep=;\r\nMethod;Source;last_accuracy\r\nA;Müller;65,20\r\n",
        "method\tsource\tlast_accuracy\nA \tMüller\t65.20 %\n",
    ],
)
def test_read_published_results_accepts_spreadsheet_export(tmp_path, text, encoding):
    (path := tmp_path / "published.csv").write_bytes(text.encode(encoding))
    (result,) = read_published_results(str(path))
    assert (result.method, result.source, str(result.last_accuracy)) == ("A", "Müller", "65.20")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"method,last_accuracy\nA,50", "line 1: expected a header .*'source'"),
        (b"method,source,last_accuracy\nA,,50", "line 2: source: Field required"),
        (b"method,source,last_accuracy\nA,x,101", "less than or equal to 100"),
        (b"method,source,last_accuracy\nA,x,nan", "finite"),
        (b"method,source,accuracy\nA,x,1", "unknown column 'accuracy'"),
        (b"method,source,last_accuracy\nA,x,1,2", "it has 4 cells, and the header 3"),
        (b"method,source\nA,x", "has no accuracy"),
        (b"method,source\n", "has no row"),
        (b"a\x81\xff", "UTF-8"),
        pytest.param(1_000_001 * b"a", "may have 1,000,000 bytes", id="large"),
    ],
)
def test_read_published_results_refuses_invalid_file(tmp_path, content, message):
    (path := tmp_path / "published.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_published_results(str(path))


@pytest.mark.parametrize(
    ("task_sizes", "changes", "expected_method"),
    [
        ([50] + 5 * [10], {}, "TCIL"),
        ([40] + 20 * [3], {}, "PRAKA"),
        (10 * [10], {}, "iCaRL"),
        ([60] + 8 * [5], {"shots": 5}, "CEC"),
        ([60] + 8 * [5], {}, None),
        ([50, 10], {}, None),
        ([50] + 5 * [10], {"shots": 5}, None),
        ([50] + 5 * [10], {"per_class": 10}, None),
        ([50] + 5 * [10], {"validation": 0.1}, None),
    ],
)
def test_bundled_results_match_only_full_size_protocols(task_sizes, changes, expected_method):
    fields = {"data_name": "cifar100", "task_sizes": tuple(task_sizes)} | changes
    protocol = replace(RunProtocol.from_run(build_run({})), **fields)
    methods = [r.method for r in read_published_results("cifar100") if r.matches_protocol(protocol)]
    assert len(set(methods)) == len(methods)
    assert expected_method in methods if expected_method else not methods


def test_report_writes_vector_figures_and_keeps_other_files(svcil, tmp_path):
    run, directory = (
        write_run(tmp_path / "run", build_run({"method": "../$a"})),
        tmp_path / "figures",
    )
    command = "report", run, "--out", tmp_path / "report.html", "--figures", directory
    assert svcil(*command)[0] == 0
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    stems = "accuracy", "costs", "matrices-..-a"
    assert set(files) == {f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "svg")}
    for stem in stems:
        assert b"/FontFile2" in files[f"{stem}.pdf"]  # an embedded TrueType font
        assert not re.search(b"/Type3|/Subtype /Image", files[f"{stem}.pdf"])
        assert b"<image" not in files[f"{stem}.svg"]
    (directory / "matrices-..-a.svg").write_text("<svg/>")
    assert "matrices-..-a.svg exists and is not a svcil figure" in svcil(*command)[2]
    assert (directory / "matrices-..-a.svg").read_text() == "<svg/>"


def test_figures_of_25_methods_have_disjoint_labels():
    groups = group_runs([build_run({"method": f"method_number_{index}"}) for index in range(25)])
    curves = comparison_figures.plot_task_curves(groups, "accuracy", "accuracy")
    costs = comparison_figures.plot_costs(groups)
    titles = [axes.title for axes in curves.axes if axes.get_visible()]
    for figure, labels in (curves, titles), (costs, costs.axes[0].get_yticklabels()):
        figure.draw_without_rendering()
        boxes = [label.get_window_extent() for label in labels]
        assert len(boxes) == 25
        assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))

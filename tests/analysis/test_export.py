import csv
import io
import math

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import dumpd
from dumpd.analysis.export import Export
from tests.support.captures import dumped, during, new_folder, recorded
from tests.support.models import Function, mlp
from tests.support.processes import run_dumpd

NOT_TEXT = [
    *("=1+1", "+1", "-x", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "'quoted", '"=1"', "#N/A"),
    *("007", "1e5", "1.2", "3/4", "12:30", "50%", "TRUE", "MARCH1", "sept.2", "1-dec"),
]
TEXT = ["0.output", "layers.3", "decoder.0", "marker1", "a,=1", 'a"b', "a\n=1", "名前", "a/b", "x" * 300]


def rows_of(capture, filter_text=""):
    Export(capture, filter_text).to_csv(file := io.StringIO(newline=""))
    return list(csv.DictReader(io.StringIO(file.getvalue(), newline="")))


def curves_of(run):
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {tag: [(each.step, each.value) for each in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize("mode", ["tensors", "stats"])
def test_csv_has_each_steps_figures(tmp_path, mode):
    def run(model):
        for step in range(5):
            model(torch.tensor([3.0 * step, -4.0 * step, 0, math.nan, -math.inf]))

    rows = rows_of(during(tmp_path, Function(torch.neg), run, mode=mode, filter="step % 2 == 0"), "kind == 'input'")
    assert [(row["step"], row["name"], row["shape"]) for row in rows] == [(step, "input.0", "[5]") for step in "024"]
    expected = {"min": -8, "max": 6, "mean": -2 / 3, "norm": 10, "zeros": 0.2, "nan": 1, "inf": 1, "negative_inf": 1}
    assert {key: float(rows[1][key]) for key in expected} == pytest.approx(expected)


def test_names_stay_text_in_a_spreadsheet_and_can_be_had_back(tmp_path):
    capture = dumped(tmp_path, dict.fromkeys(NOT_TEXT + TEXT, torch.ones(1)))
    assert [row["name"] for row in rows_of(capture)] == [f"'{name}" for name in NOT_TEXT] + TEXT


def test_no_other_cell_can_hold_a_formula(tmp_path):
    model = Function(lambda: [model.get_submodule("=1")(), dumpd.dump("x", 1, layer_id="=2", note="=3")][0])
    model.add_module("=1", type("=4", (Function,), {})(lambda: torch.ones(1)))
    rows = rows_of(recorded(tmp_path, model))
    assert {"'=1", "'=4"} <= set(rows[0].values())
    assert not [cell for row in rows for cell in row.values() if cell.startswith("=")]


def test_tensorboard_reads_back_a_curve_for_each_rank_call_and_tag(tmp_path):
    folder = new_folder(tmp_path)
    for rank in range(2):
        with dumpd.record(folder, parallel={"dp": (rank, 2)}, mode="stats"):
            for step in range(3):
                dumpd.dump("loss", [2.5, rank, math.nan][step])
                for layer in range(2):
                    dumpd.dump("h", torch.full((4,), step + layer + 0.5), layer_id=layer)
                for name in ("twice", "twice", "../up"):
                    dumpd.dump(name, torch.tensor(1e300, dtype=torch.float64))
                dumpd.dump("empty", torch.zeros(0))
                dumpd.step()
    Export(dumpd.load(folder)).to_tensorboard(tmp_path / "runs")
    runs = sorted((tmp_path / "runs").iterdir())
    assert [run.name for run in runs] == ["local.rank0", "local.rank1"]
    curves = curves_of(runs[1])
    assert all([step for step, _ in curve] == [0, 1, 2] for curve in curves.values())
    assert (curves["loss/mean"][:2], curves["loss/nan"]) == ([(0, 2.5), (1, 1)], [(0, 0), (1, 0), (2, 1)])
    assert curves["h[layer_id=1]/norm"] == [(0, 3), (1, 5), (2, 7)]
    assert all(math.isfinite(curves[f"{name}/max"][0][1]) for name in ("twice", "twice[call=1]", "../up"))


def test_gaps_are_rows_and_the_rest_is_written(tmp_path):
    capture = dumped(tmp_path, {"whole": torch.ones(2), "damaged": torch.ones(64)})
    file = next(capture.path.glob("*/*.safetensors"))
    file.write_bytes(file.read_bytes().replace(torch.ones(64).numpy().tobytes()[:128], bytes(128), 1)[:-1] + b"\1")
    done = run_dumpd("export", capture.path)
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert (done.returncode, file.name in done.stderr, len(rows)) == (2, True, 2)
    assert (rows[1]["dropped"], rows[1]["norm"]) == ("its file is damaged", "")


def test_the_command_writes_both_and_mixes_up_nothing(tmp_path):
    capture, table, runs = recorded(tmp_path, mlp(), torch.ones(4)).path, tmp_path / "new/a.csv", tmp_path / "runs"
    done = run_dumpd("export", capture, "--csv", table, "--tensorboard", runs)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "Exported 8 tensors.\n")
    written = table.read_text()
    assert len(written.splitlines()) == 9
    refused = {
        "holds an export already": ("--csv", table, "--tensorboard", runs),
        "never writes into a capture": ("--csv", capture / "a.csv"),
        "filter": ("--csv", table, "--filter", "layer_id <"),
    }
    for words, flags in refused.items():
        done = run_dumpd("export", capture, *flags)
        assert (done.returncode, words in done.stderr, table.read_text()) == (2, True, written)


def test_a_watch_that_never_fired_says_so(tmp_path):
    capture = recorded(tmp_path, mlp(), torch.ones(4), settings={"trigger": "nan"})
    assert "never fired" in " ".join(Export(capture).problems)


@pytest.mark.parametrize(("is_terminal", "shown"), [(True, r"a\x1b[2J"), (False, "a\x1b[2J")])
def test_a_name_cannot_steer_the_terminal_and_is_whole_in_a_file(tmp_path, is_terminal, shown):
    file = type("Stream", (io.StringIO,), {"isatty": lambda self: is_terminal})()
    Export(dumped(tmp_path, {"a\x1b[2J": torch.ones(1)})).to_csv(file)
    assert f",{shown}," in file.getvalue()

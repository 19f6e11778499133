"""One set of options, from flags, from a YAML file and over HTTP."""

import json
import shutil

import pytest
import torch
import yaml
from typer.testing import CliRunner

from dumpd.cli.main import app
from dumpd.core.errors import DumpdError
from tests.support.captures import in_steps

torch.manual_seed(0)
HIDDEN, IDS = torch.randn(4, 8), torch.tensor([0, 1, 2, 1])
OPTIONS = """\
# The canary's names, and its layout.
renames:
  - {match: '^blocks\\.(\\d+)', replacement: 'layers.\\1', side: target}
overrides:
  - {match: 0, dims: h t, side: target}
  - match: h$
    dims: t h
diff-threshold: ['.*tiny', 'rel <= 1e-9 or max_abs < 0.01', '.*', 'rel <= 1e-9']
allow_skipped_pattern: extra
"""


@pytest.fixture(scope="module")
def sides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    baseline = {"input_ids": IDS, "layers.0.h": HIDDEN, "tiny": HIDDEN / 1000, "extra": 1}
    target = {"input_ids": IDS, "blocks.0.h": HIDDEN.t(), "tiny": HIDDEN / -1000}
    return [str(in_steps(folder, values).path) for values in (baseline, target)]


def run(*arguments):
    return CliRunner().invoke(app, ["compare", *map(str, arguments)], env={"COLUMNS": "300"})


def refusal(*arguments):
    error = run(*arguments).exception
    assert isinstance(error, DumpdError)
    return str(error)


@pytest.mark.parametrize(
    "saved",
    [OPTIONS.encode(), OPTIONS.replace("\n", "\r\n").encode("utf-8-sig"), OPTIONS.encode("utf-16")],
    ids=["plain", "BOM and CRLF", "UTF-16"],
)
def test_a_file_as_people_save_it(sides, tmp_path, saved):
    (path := tmp_path / "options.yaml").write_bytes(saved)
    assert run(*sides, "--config", path).stdout.startswith("match: 3 of 4")
    assert run(*sides, "--config", path, "--diff-threshold", "0.1").stdout.startswith("diverged at tiny")


def test_the_same_as_flags_and_over_http(sides, controller):
    flags = [
        "--rename-target",
        r"^blocks=>layers",
        "--override-target-dims",
        "h$:h t",
        "--override-baseline-dims",
        "h$:t h",
    ]
    assert run("--diff-threshold", 3, *sides, *flags, "--allow-skipped-pattern", "extra").exit_code == 0
    for name, side in zip("ab", sides, strict=True):
        shutil.copytree(side, controller.folder / "options" / name)
    options = yaml.safe_load(OPTIONS.replace("diff-", "diff_").replace("match: 0", "match: '0'"))
    assert controller.client.compare("options/a", "options/b", **options).verdict == "match"


def test_a_name_that_no_threshold_covers_is_an_error(sides):
    result = run(*sides, "--filter", "name=tiny", "--diff-threshold", "tin", "rel < 3", "input_ids", "rel < 1")
    assert (result.exit_code, "No regex of diff_threshold matches" in result.stdout) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--filter", "("], "The regex '(' is not valid"),
        (["--override-dims", "h"], "Write regex:dims"),
        (["--override-dims", "h:t h[tp:zigzg]"], "at column 3: 'zigzg' is not a qualifier. Did you mean 'zigzag'?"),
        (["--override-dims", "h:t t"], "'t' occurs twice"),
        (["--override-dims", "h:t h # tp"], "at column 7"),
        (["--diff-threshold", "a", "b", "c"], "or pairs of a regex and a predicate"),
        (["--diff-threshold", "-1"], "one number of 0 or more"),
        (["--diff-threshold", ".*", "rell < 1"], "Did you mean 'rel'?"),
        (["--diff-threshold", ".*", "__import__('os')"], "is not allowed"),
        (["--rename", "a=>\\3"], "The replacement"),
        (["--preset", "megatron"], "'sglang_megatron'"),
        (["--config", "nowhere.yaml"], "nowhere.yaml cannot be read"),
        (["--tokenizer", "/nowhere"], "Give a hub id or a folder"),
    ],
)
def test_a_bad_flag(sides, arguments, said):
    assert said in refusal(*sides, *arguments)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("overrides:\n\t- match: a", "at line 2, column 1"),
        ("filter: a\nfilter: b", "at line 2, column 1: 'filter' is given twice"),
        ("overides: []", "Did you mean 'overrides'?"),
        ("overrides: [{match: a}]", "'overrides.0.dims' is required"),
        ("overrides: [{match: a, dims: t, sid: target}]", "Did you mean 'side'?"),
        ("- a", "Write keys and values"),
        ("filter: !!python/name:os.system", "could not determine a constructor"),
    ],
)
def test_a_bad_file(sides, tmp_path, text, said):
    (path := tmp_path / "options.yaml").write_text(text)
    message = refusal(*sides, "--override-config", path)
    assert message.startswith(str(path))
    assert said in message


def test_the_three_verbosities(sides):
    minimal, normal, verbose = (run(*sides, "--verbosity", level).stdout for level in ("minimal", "normal", "verbose"))
    assert minimal.splitlines() == normal.splitlines()[:1]
    assert "all 4, paired step by step" in normal
    assert all(text in verbose for text in ("baseline: rank 0", "ids 0, 1, 2, 1", "cosine -1.000000", "std "))


def test_ids_are_decoded_with_a_tokenizer(sides, tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"to": 0, "be": 1, "or": 2}, "to"))
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    assert "'to be or be'" in run(*sides, "--tokenizer", tmp_path).stdout


def test_a_report_file_is_written_but_never_into_a_capture(sides, tmp_path):
    run(*sides, "--report-path", path := tmp_path / "new" / "report.jsonl")
    assert json.loads(path.read_text().splitlines()[-1])["verdict"] == "diverged"
    assert "never writes into a capture" in refusal(*sides, "--report-path", f"{sides[1]}/report.jsonl")

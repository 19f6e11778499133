"""A YAML file means what was written in it."""

import pytest

from dumpd.cli.compare_flags import options_from
from dumpd.core.errors import InvalidValueError


@pytest.fixture
def read(tmp_path):
    def options(text):
        (path := tmp_path / "options.yaml").write_bytes(text.encode())
        return options_from({}, path)

    return options


@pytest.mark.parametrize(
    "layout",
    [
        "overrides:\n  - match: h\n    dims: {}\n",
        "overrides:\r\n  - dims: {}\r\n    match: h",
        "override-dims: h:{}",
        "override_target_dims:\n  - h:{}\n",
        "overrides:\n  - &first\n    match: h\n    dims: {}\n  - <<: *first\n    match: x\n",
    ],
)
@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("t h # tp:replicated", "t h # tp:replicated"),
        ("t h[tp]  #dp:=moe_dp cp:replicated # after the gather", "t h[tp]  #dp:=moe_dp cp:replicated"),
        ("t h # TODO: ask whether it is sharded", "t h"),
    ],
)
def test_dims_keep_their_second_half_and_lose_a_comment(read, layout, written, meant):
    assert {rule.dims for rule in read(layout.format(written)).overrides_of("target")} == {meant}


@pytest.mark.parametrize("pattern", ["1.10", "010", "1e3", "0x10", "1_0", "12:30", "no", "2024-01-01", ".inf", "="])
def test_a_pattern_stays_as_it_was_written(read, pattern):
    options = read(
        f"filter: {pattern} # a comment\nallow-failed-pattern: |\n  {pattern}\ngrouping_skip_keys:\n- {pattern}\n"
        f"diff_threshold:\n- {pattern}\n- rel < 1\nrenames:\n- match: {pattern}\n  replacement: {pattern}"
    )
    (threshold,), (rename,) = options.diff_threshold, options.renames
    patterns = options.filter, options.allow_failed_pattern, threshold.match, rename.match, rename.replacement
    assert {*patterns, *options.skip_keys} == {pattern}


def test_numbers_and_switches_are_read_as_on_the_command_line(read):
    options = read("start-step: 010\nend_step: ~\ncommon_tokens: yes\ndiff_threshold: 1e-3")
    assert (options.start_step, options.end_step, options.common_tokens) == (10, None, True)
    assert options.diff_threshold[0].predicate == "rel <= 0.001"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("start-step: 1\nstart_step: 2", "line 2, column 1: 'start_step' is given twice"),
        ("start_step: true", "'start_step' cannot be 'true'"),
        ("start_step: 1:30", "'start_step' cannot be '1:30'"),
        ("overrides:\n- match: h\n  dims: t h # tp: replicated", "is not understood"),
        ('filter: "\\bhidden"', "single-quote a regex"),
        ("filter:\N{NO-BREAK SPACE}hidden\nstart_step: 1", "line 2, column 11.*no-break spaces"),
    ],
)
def test_what_could_be_misread_is_refused(read, text, said):
    with pytest.raises(InvalidValueError, match=said):
        read(text)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("written", "line"),
    [
        ("overrides:\n- match: h\n  dims: 't h' # tp:replicated", 3),
        ('overrides:\n- match: h\n  dims: "t h"# cp:zigzag tp:replicated', 3),
        ("overrides:\n- match: h\n  dims: 't h' # gathered # tp: replicated", 3),
        ("overrides:\n- match: h\n  dims: t h\n    # tp:replicated", 4),
        ("overrides:\n- match: h\n  dims: t h # tp:replicated\n  # dp:=moe_dp", 4),
        ("overrides:\n- match: h\n  dims: # tp:replicated\n    t h", 3),
        ("overrides:\n- match: h\n  dims: > # tp:replicated\n    t h", 3),
        ("overrides:\n- {match: h, dims: t h} # tp:replicated", 2),
        ("override-dims: ['h:t h'] # tp:replicated", 1),
    ],
)
def test_a_remark_that_yaml_would_take_for_a_comment_is_refused(read, written, line, newline):
    with pytest.raises(InvalidValueError, match=f"ambiguous at line {line}: '# .*inside their quotes"):
        read(written.replace("\n", newline))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("'t h # tp:replicated' # checked on Monday", "t h # tp:replicated"),
        ("'t h' # note: replicated weights are elsewhere", "t h"),
        ("t h\n  # dims: t h # tp:replicated", "t h"),
        ("t h\n  # This one is not tp:replicated.", "t h"),
        ("|\n    t h # tp:replicated\n# TODO:ask", "t h # tp:replicated"),
    ],
)
def test_an_ordinary_comment_beside_dims_is_allowed(read, written, meant):
    assert [rule.dims for rule in read(f"overrides:\n- match: h\n  dims: {written}").overrides] == [meant]

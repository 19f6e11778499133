"""The flags that `compare` and `replay` share, and how they and a YAML file become one set of options."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dumpd.cli.flags import flag
from dumpd.cli.reporting import Format
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened

if TYPE_CHECKING:
    from dumpd.comparator.model.options import Options

_RENAME_SIDES = {"rename": "both", "rename_baseline": "baseline", "rename_target": "target"}


Filter = Annotated[str | None, flag("Compare only names in which this regex is found.", "REGEX")]
StartStep = Annotated[int | None, flag("The first step to compare.", "N")]
EndStep = Annotated[int | None, flag("The last step to compare.", "N")]
DiffThreshold = Annotated[
    list[str] | None,
    flag("The largest rel_diff that passes, or pairs of a regex and a predicate. Replaces the default.", "RULE..."),
]
Preset = Annotated[str | None, flag("sglang_dev (the default), sglang_megatron, vllm_transformers or raw.", "NAME")]
SkipKeys = Annotated[list[str] | None, flag("Tags that do not tell tensors apart. Default: rank.", "KEY...")]
Aligner = Annotated[str | None, flag("auto (the default), per_step, concat_steps or smart.", "NAME")]
CommonTokens = Annotated[bool | None, flag("Tokens that only one run has are no gap.", None, "--common-tokens")]
Quantized = Annotated[bool | None, flag("The target's weights are a rounding of the baseline's.", None, "--quantized")]
Exact = Annotated[bool | None, flag("Only equal bits agree. Lists the modules that make others.", None, "--exact")]
Effects = Annotated[bool | None, flag("Rank modules by how far their own errors move the result.", None, "--effects")]
Overrides = Annotated[list[str] | None, flag("Dims for the names in which the regex is found.", "REGEX:DIMS")]
SideOverrides = Annotated[list[str] | None, flag("Dims for such names, on that side only.", "REGEX:DIMS")]
Renames = Annotated[list[str] | None, flag("Rewrite names before they pair. \\1 is the first group.", "REGEX=>NEW")]
SideRenames = Annotated[list[str] | None, flag("Rewrite that side's names before they pair.", "REGEX=>NEW")]
Pairs = Annotated[str | None, flag("A YAML file of pairs to use, whatever the values say.", "FILE")]
WritePairs = Annotated[str | None, flag("Write the pairs that were found by value to this file.", "FILE")]
AllowSkipped = Annotated[str | None, flag("Whole names that may go uncompared.", "REGEX")]
AllowFailed = Annotated[str | None, flag("Whole names that may differ.", "REGEX")]
ConfigFile = Annotated[
    Path | None, flag("A YAML file of these options. Flags win over it.", "FILE", "--config", "--override-config")
]
Tokenizer = Annotated[str | None, flag("A hub id or a folder, to show token ids as text.", "NAME")]
Verbosity = Annotated[str | None, flag("minimal, normal (the default) or verbose.", "LEVEL")]
OutputFormat = Annotated[Format, typer.Option(help="json prints every record, as JSON Lines.")]
Json = Annotated[bool, flag("The same as --output-format json.", None, "--json")]
ReportPath = Annotated[str | None, flag("Also write the JSON Lines to this file.", "FILE")]
Html = Annotated[str | None, flag("Also write a report with pictures, as one HTML file.", "FILE")]
Scheduler = Annotated[str | None, flag("Have this Dask scheduler's workers read the tensors.", "ADDRESS")]


def options_from(flags: Mapping[str, Any], config: Path | None) -> "Options":
    """Merges a command's arguments over the YAML file's options. Arguments that are no options are ignored."""
    from dumpd.comparator.model.option_files import options_over
    from dumpd.comparator.model.options import Options

    given = {key: value for key, value in flags.items() if key in Options.model_fields and value not in (None, [], ())}
    if "grouping_skip_keys" in given:
        given["grouping_skip_keys"] = list(filter(None, given["grouping_skip_keys"]))
    given["renames"] = [_rename(rule, side) for flag, side in _RENAME_SIDES.items() for rule in flags.get(flag) or ()]
    return options_over(given, config)


def _rename(rule: str, side: str) -> dict[str, str]:
    match, arrow, replacement = rule.rpartition("=>")
    if not (arrow and match):
        raise InvalidValueError(
            f"The rename {shortened(rule)} is not valid. Write regex=>new, as in '^blocks=>layers'."
        )
    return {"match": match, "replacement": replacement, "side": side}

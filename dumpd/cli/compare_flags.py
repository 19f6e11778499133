"""The flags of the commands that compare, and how they and a YAML file become one set of options."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from dumpd.cli.flags import flag
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened

if TYPE_CHECKING:
    from dumpd.comparator.explain.inventory import Decode
    from dumpd.comparator.model.options import Options

_RENAME_SIDES = {"rename": "both", "rename_baseline": "baseline", "rename_target": "target"}

_SideOverrides = Annotated[list[str] | None, flag("Dims for the names that match, on that side only.", "REGEX:DIMS")]
_SideRenames = Annotated[list[str] | None, flag("Rewrite that side's names before they pair.", "REGEX=>NEW")]
Effects = Annotated[bool | None, flag("Rank modules by how far their own errors move the result.", None, "--effects")]
Scheduler = Annotated[str | None, flag("Have this Dask scheduler's workers read the tensors.", "ADDRESS")]


@dataclass(frozen=True)
class CauseFlags:
    """Those that decide which module is blamed."""

    filter: Annotated[str | None, flag("Compare only names in which this regex is found.", "REGEX")] = None
    start_step: Annotated[int | None, flag("The first step to compare.", "N")] = None
    end_step: Annotated[int | None, flag("The last step to compare.", "N")] = None
    diff_threshold: Annotated[
        list[str] | None,
        flag("The largest rel_diff that passes, or pairs of a regex and a predicate. Replaces the default.", "RULE..."),
    ] = None
    quantized: Annotated[
        bool | None,
        flag(
            "The target's weights are a rounding of the baseline's, or both quantize activations.", None, "--quantized"
        ),
    ] = None
    allow_failed_pattern: Annotated[str | None, flag("Whole names that may differ.", "REGEX")] = None
    config: Annotated[
        Path | None, flag("A YAML file of these options. Flags win over it.", "FILE", "--config", "--override-config")
    ] = None
    rename_baseline: _SideRenames = None
    rename_target: _SideRenames = None

    def options(self, **more: Any) -> "Options":
        return options_from({**vars(self), **more}, self.config)


@dataclass(frozen=True)
class ReplayFlags(CauseFlags):
    """All that apply where the baseline is a reference model."""

    common_tokens: Annotated[bool | None, flag("Tokens that only one run has are no gap.", None, "--common-tokens")] = (
        None
    )
    exact: Annotated[
        bool | None, flag("Only equal bits agree. Lists the modules that make others.", None, "--exact")
    ] = None
    allow_skipped_pattern: Annotated[str | None, flag("Whole names that may go uncompared.", "REGEX")] = None
    pairs: Annotated[str | None, flag("A YAML file of pairs to use, whatever the values say.", "FILE")] = None
    write_pairs: Annotated[str | None, flag("Write the pairs that were found by value to this file.", "FILE")] = None
    tokenizer: Annotated[str | None, flag("A hub id or a folder, to show token ids as text.", "NAME")] = None
    override_target_dims: _SideOverrides = None

    def decoder(self) -> "Decode | None":
        from dumpd.comparator.explain.tokenizer import load_decoder

        return load_decoder(self.tokenizer) if self.tokenizer else None


@dataclass(frozen=True)
class CompareFlags(ReplayFlags):
    """All that apply to two captures."""

    override_baseline_dims: _SideOverrides = None
    override_dims: Annotated[
        list[str] | None, flag("Dims for the names in which the regex is found.", "REGEX:DIMS")
    ] = None
    rename: Annotated[
        list[str] | None, flag("Rewrite names before they pair. \\1 is the first group.", "REGEX=>NEW")
    ] = None
    preset: Annotated[
        str | None, flag("sglang_dev (the default), sglang_megatron, vllm_transformers or raw.", "NAME")
    ] = None
    grouping_skip_keys: Annotated[
        list[str] | None, flag("Tags that do not tell tensors apart. Default: rank.", "KEY...")
    ] = None
    token_aligner: Annotated[str | None, flag("auto (the default), per_step, concat_steps or smart.", "NAME")] = None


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

"""What a comparison can be asked: on the command line, in a YAML file and over HTTP alike."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from dumpd.comparator.model.dims import parse_dims
from dumpd.comparator.model.pair_rules import PairRule
from dumpd.comparator.model.thresholds import Predicate
from dumpd.core.errors import InvalidValueError
from dumpd.core.wording import shortened
from dumpd.protocol.filters import compile_regex
from dumpd.protocol.validation import UserInput

Label = Literal["baseline", "target"]
Preset = Literal["raw", "sglang_dev", "sglang_megatron", "vllm_transformers"]
Aligner = Literal["auto", "per_step", "concat_steps", "smart"]
Sensitivity = Literal["auto", "none", "perturb", "rerun"]
Verbosity = Literal["minimal", "normal", "verbose"]

_PRESETS: dict[Preset, tuple[list[str], Aligner]] = {
    "raw": ([], "auto"),
    "sglang_dev": (["rank"], "auto"),
    "sglang_megatron": (["rank", "step"], "concat_steps"),
    # The default preset translates vLLM's names too. This one lets a script say so.
    "vllm_transformers": (["rank"], "auto"),
}

EFFECTS_NEED_A_REFERENCE = "'effects' takes gradients through a reference model, so it goes with a replay."

StepNumber = Annotated[int, Field(ge=0, lt=2**63)]
Regex = Annotated[str, Field(max_length=4096), AfterValidator(lambda pattern: compile_regex(pattern).pattern)]


class _Rule(UserInput):
    match: Regex = Field(description="A regex, searched in the tensor's name.")
    side: Literal["both", "baseline", "target"] = "both"


class Override(_Rule):
    """Gives `dims` to the tensors whose names match, in place of those they were dumped with."""

    dims: Annotated[str, Field(max_length=1024), AfterValidator(lambda text: parse_dims(text).text)] = Field(
        description="Such as `t h[tp]`."
    )


class Rename(_Rule):
    """Rewrites names before the two runs' tensors are paired."""

    replacement: str = Field(max_length=4096, description="What the match becomes. \\1 is its first group.")

    @field_validator("replacement")
    @classmethod
    def _names_only_groups_that_exist(cls, replacement: str, info: ValidationInfo) -> str:
        try:
            # The empty alternative always matches, so that the replacement is expanded.
            compile_regex(f"{info.data['match']}|").sub(replacement, "") if "match" in info.data else None
        except Exception as error:
            raise InvalidValueError(
                f"The replacement {shortened(replacement)} is not valid: {error}. \\1 stands for the first group."
            ) from None
        return replacement


class Threshold(UserInput):
    """A user's own rule for passing, for the tensors whose names match."""

    match: Regex = Field(description="A regex for the tensor's whole name.")
    predicate: Annotated[str, AfterValidator(lambda text: Predicate(text).text)] = Field(
        description="Such as `rel <= 1e-3 or max_abs <= 1e-4`."
    )


def _as_thresholds(value: Any) -> Any:
    """Turns the short forms into a list of rules: one number, or regexes and predicates in turn."""
    if isinstance(value, list) and len(value) == 1 and not isinstance(value[0], dict | Threshold):
        value = value[0]
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        try:
            if 0 <= (number := float(value)) < float("inf"):
                return [{"match": "(?s).*", "predicate": f"rel <= {number!r}"}]
        except (ValueError, OverflowError):
            pass
    elif not (isinstance(value, list) and all(isinstance(word, str) for word in value)):
        return value
    elif len(value) % 2 == 0:
        return [{"match": match, "predicate": text} for match, text in zip(value[::2], value[1::2], strict=True)]
    raise InvalidValueError(
        f"The diff_threshold {shortened(value)} is not valid. Give one number of 0 or more, "
        "or pairs of a regex and a predicate: '.*expert.*' 'rel <= 0.01 or max_abs <= 1e-3' '.*' 'rel <= 1e-3'."
    )


def _as_override(text: str) -> Override:
    # The first colon that is not part of a group's `(?:`.
    colon = next((at for at, char in enumerate(text) if char == ":" and not text[:at].endswith("(?")), 0)
    if not (text[:colon].strip() and text[colon + 1 :].strip()):
        raise InvalidValueError(
            f"The override {shortened(text)} is not valid. Write regex:dims, as in 'hidden:t h[tp]'."
        )
    match, dims = compile_regex(text[:colon].strip()).pattern, parse_dims(text[colon + 1 :].strip()).text
    return Override.model_construct(match=match, dims=dims)


def _checked_override(text: str) -> str:
    _as_override(text)
    return text


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


def _as_pairs(value: Any) -> Any:
    if isinstance(value, str):
        raise InvalidValueError(f"No file is read here, so in place of {shortened(value)} give the list of its pairs.")
    return _as_list(value)


_Listed = BeforeValidator(_as_list)
_ShortOverrides = Annotated[list[Annotated[str, AfterValidator(_checked_override)]], _Listed]


class Options(UserInput):
    """Everything that a user can ask of a comparison."""

    filter: Regex | None = Field(default=None, description="Compare only names in which this regex is found.")
    start_step: StepNumber = Field(default=0, description="The first step to compare.")
    end_step: StepNumber | None = Field(default=None, description="The last step to compare.")
    diff_threshold: Annotated[
        list[Threshold] | None,
        BeforeValidator(_as_thresholds, json_schema_input_type=float | list[str] | list[Threshold] | None),
    ] = Field(default=None, description="The largest rel_diff that passes, or rules by name, in place of the default.")
    preset: Preset = Field(default="sglang_dev", description="Sets grouping_skip_keys and token_aligner.")
    grouping_skip_keys: Annotated[list[str], _Listed] | None = Field(
        default=None, description="Tags that do not tell tensors apart."
    )
    token_aligner: Aligner | None = Field(default=None, description="How tokens are paired. The default is auto.")
    common_tokens: bool = Field(default=False, description="Tokens that only one run has are no gap.")
    greedy_from: StepNumber | None = Field(
        default=None, description="From this position on, each of the target's tokens must be its likeliest."
    )
    quantized: bool = Field(default=False, description="The target's weights are a rounding of the baseline's.")
    exact: bool = Field(default=False, description="Only equal bits agree.")
    effects: bool = Field(default=False, description="In a replay, rank modules by their errors' effect on the result.")
    override_dims: _ShortOverrides = Field(default=[], description="Each as regex:dims. The first match wins.")
    override_baseline_dims: _ShortOverrides = Field(default=[], description="The same, for the baseline alone.")
    override_target_dims: _ShortOverrides = Field(default=[], description="The same, for the target alone.")
    overrides: Annotated[list[Override], _Listed] = Field(default=[], description="The same, written out.")
    renames: Annotated[list[Rename], _Listed] = Field(default=[], description="Applied in turn, before names pair.")
    pairs: Annotated[list[PairRule], BeforeValidator(_as_pairs)] = Field(
        default=[], description="Pairs to use, whatever the values say."
    )
    allow_skipped_pattern: Regex | None = Field(default=None, description="Whole names that may go uncompared.")
    allow_failed_pattern: Regex | None = Field(default=None, description="Whole names that may differ.")
    verbosity: Verbosity = Field(default="normal", description="With verbose, every record has its error per token.")

    @field_validator("end_step")
    @classmethod
    def _range_is_not_empty(cls, end: int | None, info: ValidationInfo) -> int | None:
        if end is not None and end < (start := info.data.get("start_step", 0)):
            raise InvalidValueError(f"The end step {end} is before the start step {start}. Swap them.")
        return end

    @field_validator("exact")
    @classmethod
    def _nothing_allows_for_errors(cls, exact: bool, info: ValidationInfo) -> bool:
        if exact and (other := next(filter(info.data.get, ("diff_threshold", "quantized")), None)):
            raise InvalidValueError(f"With exact only equal bits agree, and {other} allows for more. Choose one.")
        return exact

    @property
    def skip_keys(self) -> frozenset[str]:
        return frozenset(_PRESETS[self.preset][0] if self.grouping_skip_keys is None else self.grouping_skip_keys)

    @property
    def aligner(self) -> Aligner:
        chosen = self.token_aligner or _PRESETS[self.preset][1]
        return "per_step" if chosen == "auto" and "rank" not in self.skip_keys else chosen

    def covers(self, step: int) -> bool:
        return self.start_step <= step and (self.end_step is None or step <= self.end_step)

    def overrides_of(self, side: Label) -> list[Override]:
        own = self.override_baseline_dims if side == "baseline" else self.override_target_dims
        short = [_as_override(text) for text in (*self.override_dims, *own)]
        return short + [rule for rule in self.overrides if rule.side in ("both", side)]

    def renames_of(self, side: Label) -> list[Rename]:
        return [rule for rule in self.renames if rule.side in ("both", side)]

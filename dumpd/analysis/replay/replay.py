"""Judges a capture against a reference model, each module on its own error."""

import contextlib
import itertools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dumpd.agent.control.record import record
from dumpd.agent.runtime.sites import Site, find_sites
from dumpd.analysis.replay.captured_values import CapturedValues
from dumpd.analysis.replay.effects import EffectEstimator, without_weight_gradients
from dumpd.analysis.replay.forcing import Lookup, TeacherForcing
from dumpd.analysis.replay.passes import ForwardPass, plan_passes
from dumpd.analysis.replay.reference import hold_in, load_reference, mixes_dtypes, weights_dtype
from dumpd.analysis.replay.source_line import add_source_line
from dumpd.analysis.replay.stability import unstable_modules
from dumpd.comparator.align.tokens.schedule import plan_rounds
from dumpd.comparator.explain.figures import FigureCollector
from dumpd.comparator.explain.inventory import Decode
from dumpd.comparator.measure.logits import LOGITS_NAMES
from dumpd.comparator.measure.metrics import relative_error
from dumpd.comparator.measure.rounds import Progress, part_of
from dumpd.comparator.model.options import Options, Sensitivity
from dumpd.comparator.model.records import Config, Record, Summary
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.pairing.tree import ModuleTree
from dumpd.comparator.pipeline.comparison import calibrate, compare, measure_outputs
from dumpd.comparator.ports.finding import find_port
from dumpd.comparator.ports.port import Port
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.core.wording import first_line, listing, suggestion
from dumpd.protocol.filters import Filter
from dumpd.store.capture import Capture, load
from dumpd.store.format.records import Entry

_TAGS_OF_MODULES = {"name", "module", "module_class", "kind", "layer_id"}
_RESULTS = rf'module == "" or search("{LOGITS_NAMES}|(^|\.)decoder\.input\.", name)'
"""Given labels, an encoder-decoder has its own tokens only in its decoder's input."""
_PASSES_TO_CHOOSE_FROM = 8
_TRAINED = (
    "The capture is of a model in training mode, whose weights an optimizer may have changed. The reference keeps its "
    "own, so replay only the steps before the first update, with --end-step."
)


def replay(
    capture: Capture,
    reference: str | nn.Module,
    options: Options,
    progress: Progress | None = None,
    *,
    sensitivity: Sensitivity = "auto",
    decode: Decode | None = None,
    scratch: Path | None = None,
    figure_collector: FigureCollector | None = None,
) -> Iterator[Record]:
    """Yields the records of `compare`, with the reference as the baseline.

    The reference's tensors are kept in a temporary folder under `scratch`.
    """
    progress = progress or (lambda fraction: None)
    run = _Replay(capture, reference, options)
    if options.exact:
        run.check_exact(sensitivity)
        sensitivity = "none"
    elif sensitivity == "auto":
        # Which weights a model that mixes dtypes keeps wide is not recorded, so it cannot be rerun as it was.
        sensitivity = "none" if run.low_dtype.itemsize >= 4 else "perturb" if run.mixes_dtypes else "rerun"
    precise = torch.promote_types(run.low_dtype, torch.float32)
    dtype = run.low_dtype if options.exact else precise
    with tempfile.TemporaryDirectory(prefix="dumpd-replay-", dir=scratch) as folder:
        run.pair(Path(folder, "free"), dtype)
        baseline, calibration = run.forced(Path(folder, "forced"), dtype, part_of(progress, 0, 0.3)), None
        outputs = measure_outputs(run.results(Path(folder, "results"), dtype), capture, options, decode, run.port)
        effects = run.effects(baseline, precise, part_of(progress, 0.3, 0.5)) if options.effects else None
        if sensitivity != "none":
            dtype = run.low_dtype if sensitivity == "rerun" else precise
            noisy = run.forced(
                Path(folder, "noisy"), dtype, part_of(progress, 0.5, 0.75), is_perturbed=sensitivity == "perturb"
            )
            calibration = calibrate(baseline, noisy, Options(), part_of(progress, 0.75, 0.85), is_replay=True)
        compared = compare(
            baseline,
            capture,
            options,
            part_of(progress, 0.85, 1),
            noise=calibration,
            decode=decode,
            is_replay=True,
            port=run.port,
            figure_collector=figure_collector,
        )
        for each in compared:
            if isinstance(each, Config):
                name = reference if isinstance(reference, str) else type(reference).__name__
                each.config.update(baseline_path=name, sensitivity=sensitivity)
            elif isinstance(each, Summary):
                outputs.add_to(each, figure_collector)
                if effects:
                    effects.add_to(each)
                if calibration:
                    each.unstable = unstable_modules(calibration, str(run.low_dtype).removeprefix("torch."))
                if each.cause and each.cause.step and run.is_of_training:
                    each.notes.append(_TRAINED)
                if each.cause and run.has_operators:
                    add_source_line(each.cause, baseline, capture, options)
            yield each


class _Replay:
    """A capture and its reference model, checked to fit each other."""

    def __init__(self, capture: Capture, reference: str | nn.Module, options: Options) -> None:
        if capture.holds_only_statistics:
            raise InvalidValueError(
                f"{capture.path} holds only statistics, and a replay feeds the reference each module's real inputs. "
                'Capture again with "mode": "tensors".'
            )
        self._options, self._side = options, Side("target", capture, options)
        if not (places := [place for place in self._side.places if options.covers(place.step)]):
            raise InvalidValueError(f"{capture.path} has no step in that range, so there is nothing to replay.")
        if not any(entry.module for entry in self._tensors_of_a_step()):
            raise InvalidValueError(
                f"{capture.path} has no tensor of any module below the root, and a replay goes from module to module. "
                "Capture again with no filter, or with one that keeps whole layers, such as `layer_id < 4`."
            )
        self._manifest = places[0].replica.ranks[0].manifest
        self._model = load_reference(reference, self._manifest) if isinstance(reference, str) else reference
        self._sites = find_sites(self._model)
        entries = self._tensors_of_a_step()
        self._autocast = next((getattr(torch, entry.autocast) for entry in entries if entry.autocast), None)
        # SGLang's dumps do not say what the weights were.
        if not self._manifest.setup.get("dtypes"):
            self._manifest.setup["dtypes"] = [
                entry.dtype for entry in entries if entry.module and entry.kind == "output"
            ][:1]
        self.mixes_dtypes = mixes_dtypes(self._manifest)
        self.low_dtype: torch.dtype = self._autocast or weights_dtype(self._manifest)
        self.has_operators = bool(self._manifest.settings.get("ops"))
        self.port: Port | None = None
        self.is_of_training = bool(self._manifest.setup.get("training"))
        if self.is_of_training and any(map(_depends_on_mode, self._model.modules())):
            raise InvalidValueError(
                f"{capture.path} was captured in training mode, whose dropout and batch statistics a reference "
                "cannot repeat. Call model.eval() and capture again."
            )

    def check_exact(self, sensitivity: Sensitivity) -> None:
        if sensitivity not in ("auto", "none"):
            raise InvalidValueError("With exact only equal bits agree, and a sensitivity allows for more. Choose one.")
        if self.mixes_dtypes:
            raise InvalidValueError(
                "The captured model's weights have several dtypes, so a reference cannot repeat its bits. "
                "Capture a second run of the same model, and use dumpd compare --exact."
            )

    def pair(self, folder: Path, dtype: torch.dtype) -> None:
        """Where the reference has other modules, a pass of it without forcing shows how the values pair."""
        own, theirs = {site.info.path: site.info for site in self._sites}, self._side.tree.modules
        has_other_names = own.keys() - theirs.keys() and (theirs.keys() - own.keys() or not theirs)
        if self._options.pairs or has_other_names or ("" in theirs and theirs[""].module_class != own[""].module_class):
            passes = itertools.islice(self._passes(lambda fraction: None), _PASSES_TO_CHOOSE_FROM)
            with self._computing_in(dtype) as call, record(folder, self._model, fingerprints=False):
                for each in sorted(passes, key=lambda each: -(each.round.token_count or 0))[:1]:
                    call(each)
            sides = Side("baseline", load(folder), self._options), self._side
            rounds = plan_rounds(*sides, self._options, relative_error).rounds
            self.port = find_port(sides, rounds, self._options, is_replay=True)
        if not (self.port and self.port.record.found):
            self._check_fit(self._tensors_of_a_step(), self._sites)

    def forced(self, folder: Path, dtype: torch.dtype, progress: Progress, *, is_perturbed: bool = False) -> Capture:
        """What the reference computes at each module from the captured values, as a capture."""
        noise, spacing = torch.Generator().manual_seed(0), torch.finfo(self.low_dtype).eps
        forcing, found, sought = TeacherForcing(self._sites), 0, 0

        def lookup_in(values: CapturedValues) -> Lookup:
            def lookup(entry: Entry, own: Tensor) -> Tensor | None:
                value = values.in_place_of(entry, own, unless_rank_local=True)
                if value is None or not (is_perturbed and value.is_floating_point()):
                    return value
                factors = 1 + spacing * (torch.rand(value.shape, generator=noise, dtype=value.dtype) - 0.5)
                return value * factors.to(value.device)

            return lookup

        alike: dict[str, Any] = {key: bool(self._manifest.settings.get(key)) for key in ("params", "ops")}
        with self._computing_in(dtype) as call, record(folder, self._model, filter=self._filter(), **alike):
            own = load(folder)
            for each in self._passes(progress):
                with forcing.during_a_pass(lookup_in(values := self._captured_values(own, each))):
                    call(each)
                found, sought = found + values.found, sought + values.sought
        if sought and 4 * found <= sought:  # Operands and products are never sought, and may be all that there is.
            raise InvalidValueError(
                "The reference has the capture's module names, but few of its tensors have shapes that fit. "
                "Give the very model that was served."
            )
        return load(folder)

    def results(self, folder: Path, dtype: torch.dtype) -> Capture:
        """The logits that the reference computes when nothing is forced, as a capture."""
        with self._computing_in(dtype) as call, record(folder, self._model, filter=_RESULTS, fingerprints=False):
            for each in self._passes(lambda fraction: None):
                call(each)
        return load(folder)

    def effects(self, forced: Capture, dtype: torch.dtype, progress: Progress) -> EffectEstimator:
        estimator, forcing = EffectEstimator(self._sites, ModuleTree(forced.replicas)), TeacherForcing(self._sites)
        with self._computing_in(dtype) as call, without_weight_gradients(self._model), torch.enable_grad():
            for each in self._passes(progress):
                with forcing.during_a_pass(estimator.injecting(values := self._captured_values(forced, each))):
                    returned = call(each)
                estimator.add(returned, values, each.round)
                del returned  # Or memory would hold its graph beside the next pass's.
        return estimator

    @contextlib.contextmanager
    def _computing_in(self, dtype: torch.dtype) -> Iterator[Callable[[ForwardPass], object]]:
        """Gives a function that runs one pass of the reference."""
        uses_autocast = dtype == self._autocast
        hold_in(self._model, weights_dtype(self._manifest) if uses_autocast else dtype, self._manifest)
        device = next((weight.device for weight in self._model.parameters()), torch.device("cpu"))

        def prepared(value: object) -> object:
            if not isinstance(value, Tensor):
                return value
            return value.to(device, dtype if value.is_floating_point() and not uses_autocast else None)

        def call(each: ForwardPass) -> object:
            with _blaming_the_reference():
                return self._model(*map(prepared, each.args), **{key: prepared(it) for key, it in each.kwargs.items()})

        with torch.no_grad(), torch.autocast(device.type, dtype) if uses_autocast else contextlib.nullcontext():
            yield call

    def _passes(self, progress: Progress) -> Iterator[ForwardPass]:
        steps_seen = set()
        for each in plan_passes(self._side, self._model, self._options):
            yield each
            steps_seen.update(each.round.baseline)
            progress(len(steps_seen) / len(self._side.places))

    def _captured_values(self, own: Capture, each: ForwardPass) -> CapturedValues:
        return CapturedValues(self._side, Side("baseline", own, self._options), own.replicas[0], each.round, self.port)

    def _tensors_of_a_step(self) -> list[Entry]:
        first = next(place for place in self._side.places if self._options.covers(place.step))
        return [bundle.entry for bundle in self._side.bundles([first])[0] if bundle.entry.is_tensor]

    def _filter(self) -> str:
        """The capture's own filter, if it means the same for the reference. Using it only saves disk space."""
        text = self._manifest.settings.get("filter") or ""
        same_classes = {each.module_class for each in self._manifest.modules} <= {
            s.info.module_class for s in self._sites
        }
        is_portable = (
            same_classes and Filter(text).tags <= _TAGS_OF_MODULES and not (self._options.renames or self.port)
        )
        return text if is_portable and not any(each.renumbers for each in self._side.stages.values()) else ""

    def _check_fit(self, entries: list[Entry], sites: list[Site]) -> None:
        reference = Side("baseline", self._side.capture, self._options)
        known = {reference.renamed(f"{site.prefix}output").rpartition(".")[0] for site in sites}
        paths = {self._side.common_name(f"{each.module}.output").rpartition(".")[0] for each in entries if each.module}
        if 2 * len(unknown := sorted(paths - known)) > len(paths):
            raise InvalidValueError(
                f"The reference, a {type(self._model).__name__}, lacks {len(unknown)} of the capture's {len(paths)} "
                f"modules: {listing(unknown, 3)}.{suggestion(unknown[0], known)} "
                "Give the model that was served, or pair the names with --rename-target."
            )


def _depends_on_mode(module: nn.Module) -> bool:
    return bool(getattr(module, "p", 0)) if "Dropout" in type(module).__name__ else "BatchNorm" in type(module).__name__


@contextlib.contextmanager
def _blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except DumpdError:
        raise
    except Exception as error:
        reason = first_line(error)
        raise InvalidValueError(
            f"The reference failed on the captured input with {type(error).__name__}: {reason}. "
            "Give the model that was served, whose forward takes the captured inputs, or ids of shape [1, length]."
        ) from None

"""Builds a reproducer from two captures and the target's model, and runs it once."""

import contextlib
import json
import math
import pickle
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dumpd.agent.control.record import record
from dumpd.agent.runtime.sites import Site, find_sites
from dumpd.analysis.replay.captured_values import CapturedValues
from dumpd.analysis.replay.reference import factory_of, hold_in, load_reference, weights_dtype
from dumpd.analysis.repro import script
from dumpd.analysis.repro.calls import CallLog
from dumpd.analysis.repro.steps import Steps, how_to_capture
from dumpd.comparator.align.tokens.schedule import plan_rounds
from dumpd.comparator.measure.metrics import relative_error
from dumpd.comparator.model.options import Options
from dumpd.comparator.model.records import Cause, Summary
from dumpd.comparator.pairing.bundles import Side
from dumpd.comparator.ports.finding import find_port
from dumpd.comparator.ports.port import Port
from dumpd.core.errors import DumpdError, InvalidValueError
from dumpd.core.wording import first_line, suggestion
from dumpd.store.capture import Capture, load
from dumpd.store.format.as_torch import to_tensor

_BETWEEN_RANKS = ("missing_reduction", "doubled_reduction", "replicas_disagree", "permuted_shards")
_QUANTIZED_ROUNDING = 2**-5
_FLOAT32_ROUNDING = 1e-6


@dataclass(frozen=True)
class Outcome:
    """What the script said when it was run, and what that means."""

    shows_the_fault: bool
    said: str
    advice: str


def write_repro(
    baseline: Capture, target: Capture, summary: Summary, model_name: str, options: Options, out: Path
) -> Outcome:
    """`summary` is that of the two captures' comparison. Nothing is written unless the whole folder can be."""
    cause = _reproducible_cause(summary, baseline, target)
    case = _Case(baseline, target, cause, model_name, options)
    port = case.port_to_the_target() if summary.pairs else None
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".repro-", dir=out) as scratch:
        try:
            case.watch_the_module(Path(scratch, "capture"), port)
            case.save(files := Path(scratch, "files"))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InvalidValueError(
                f"The arguments of {case.module} cannot be saved: {first_line(error)}. "
                "Give a model that passes it only tensors, plain data and objects that pickle."
            ) from None
        for file in files.iterdir():
            file.rename(out / file.name)
    done = subprocess.run([sys.executable, out / "repro.py"], capture_output=True, text=True, errors="replace")
    if done.returncode not in (0, 1):
        reason = done.stderr.strip().rpartition("\n")[2]
        raise DumpdError(f"{out / 'repro.py'} is written, and fails with {reason}. Run it to see where.")
    is_shown = bool(done.returncode)
    return Outcome(is_shown and case.is_the_targets_fault, done.stdout.strip(), case.advice(differs=is_shown))


def _reproducible_cause(summary: Summary, baseline: Capture, target: Capture) -> Cause:
    if baseline.holds_only_statistics or target.holds_only_statistics:
        raise InvalidValueError('A reproducer needs real inputs. Capture both runs again with "mode": "tensors".')
    if (cause := summary.cause) is None:
        gap = f" {summary.problems[0]}" if summary.problems else " Capture a request that goes wrong."
        raise InvalidValueError(f"The verdict is {summary.verdict}, so no module is at fault.{gap}")
    if cause.kind == "different_inputs":
        raise InvalidValueError("The runs were given different inputs. Capture the same request in both.")
    if cause.module is None:
        raise InvalidValueError(f"{cause.name} was dumped outside any module. Capture the modules that it comes from.")
    if cause.name.endswith((".grad", ".grad.own")) or ".optimizer." in cause.name:
        raise InvalidValueError(
            f"The first difference is in {cause.name}, and a reproducer runs only a forward pass. "
            + _how_to_check_training(cause)
        )
    return cause


def _how_to_check_training(cause: Cause) -> str:
    if ".optimizer." in cause.name:
        return "That is the optimizer's state, so compare the two runs' optimizers and their settings."
    if cause.kind in _BETWEEN_RANKS:
        return "No module alone shows this fault. Look at how the ranks reduce that gradient."
    if not cause.module:
        return "Look at the model's own code, at the loss, and at how the gradients are scaled, averaged and clipped."
    return (
        f"To check {cause.module} alone, open the baseline with dumpd.load and take step={cause.step}: call the module "
        f"on {cause.module}.input.*, pass {cause.module}.output.grad to backward(), and compare with {cause.name}. "
        "torch.autograd.gradcheck tests a custom backward without a capture."
    )


class _Case:
    """A cause, with the model in which it is to be shown."""

    def __init__(self, baseline: Capture, target: Capture, cause: Cause, model_name: str, options: Options) -> None:
        self._cause, self._name, self._options = cause, model_name, options
        self._baseline, self._target = Side("baseline", baseline, options), Side("target", target, options)
        self._schedule = plan_rounds(self._baseline, self._target, options, relative_error)
        self._replica = next(each for each in self._target.replicas if each.name == cause.replica)
        self._manifest = self._replica.ranks[0].manifest
        self._model = load_reference(model_name, self._manifest)
        hold_in(self._model, weights_dtype(self._manifest), self._manifest)
        self._site = self._site_at_fault()
        self.module = self._site.info.path
        self._log = CallLog(self._site)
        first = next(place for place in self._target.places if place.replica is self._replica)
        self._bundles = self._target.bundles([first])[0]
        self._autocast = next((each.entry.autocast for each in self._bundles if each.entry.autocast), None)
        self._device = next((weight.device for weight in self._model.parameters()), torch.device("cpu"))
        self._from_model: list[str] = []
        self._weights = self._take_weights()

    @property
    def is_the_targets_fault(self) -> bool:
        """Whether the module goes wrong here in about the way that it did in the target."""
        log = self._log
        return math.isinf(log.own_error) or log.distance_to_target < max(log.own_error / 2, self._tolerance)

    def port_to_the_target(self) -> Port | None:
        """For two implementations, finds the baseline's values under the target's names, which are the model's."""
        sides = (
            Side("baseline", self._target.capture, self._options),
            Side("target", self._baseline.capture, self._options),
        )
        names = [{module.path for module in side.replicas[0].ranks[0].manifest.modules} for side in sides]
        own = {site.info.path for site in find_sites(self._model)}
        if len(own ^ names[1]) < len(own ^ names[0]):
            raise InvalidValueError(
                f"{self._name} is the baseline's implementation, and the fault is in the target's. "
                "Give --model a package.module:factory that returns the target's model."
            )
        rounds = plan_rounds(*sides, self._options, relative_error).rounds
        # A file of pairs goes from the baseline to the target, and these sides are the other way round.
        return find_port(sides, rounds, self._options.model_copy(update={"pairs": []}), is_replay=True)

    def watch_the_module(self, scratch: Path, port: Port | None) -> None:
        steps = Steps(self._baseline, self._target, self._schedule, self._cause, self._model)
        module = self.module
        autocast = torch.autocast(self._device.type, getattr(torch, self._autocast)) if self._autocast else None
        # This capture stands for the model's side, whose single rank the lookups ask about.
        with (
            record(scratch, self._model, filter="module == '' and kind == 'input'", fingerprints=False),
            load(scratch) as own,
        ):
            side = Side("target", own, self._options)
            for step in steps:
                paired, replica = step.of_baseline, own.replicas[0]
                baseline = CapturedValues(self._baseline, side, replica, paired, port) if paired else None
                target = CapturedValues(self._target, side, replica, step.of_target, None)
                watching = self._log.during(step.number, baseline, target, is_last=step.number == self._cause.step)
                try:
                    with torch.no_grad(), autocast or contextlib.nullcontext(), watching:
                        step.run()
                except Exception as error:
                    raise InvalidValueError(
                        f"{self._name} fails on the target's step {step.number} with {type(error).__name__}: "
                        f"{first_line(error)}. Give the model that the target served. {how_to_capture(module)}"
                    ) from None
        if steps.starts_late and self._log.is_given_objects and self._log.distance_to_target > self._tolerance:
            raise InvalidValueError(
                f"{module} reads a cache, and the capture lacks the tokens that filled it. Start the capture before "
                "the request, and send one whose prefix is not cached. `dumpd probe` does both."
            )
        is_checked = any(call["expected"] for call in self._log.calls if call["step"] == self._cause.step)
        if self._log.lacks_inputs or not is_checked:
            remedy = "It ran compiled code, so capture it again with --eager." * bool(self._baseline.tree.fused)
            raise InvalidValueError(
                f"The baseline has no {'inputs' if is_checked else 'result'} of {module} that fit {self._name}. "
                + (remedy or how_to_capture(module))
            )

    def save(self, folder: Path) -> None:
        folder.mkdir()
        parameters = dict(self._site.module.named_parameters())
        case: dict[str, Any] = {
            **self._how_to_build(folder),
            "needs_checkpoint": any(name in parameters for name in self._from_model),
            "module": self.module,
            "fault": {key: getattr(self._cause, key) for key in ("kind", "name", "step", "evidence", "source")},
            "from_model": self._from_model,
            "autocast": self._autocast,
            "ran_on_cuda": "cuda" in self._manifest.setup.get("devices", ()),
            "tolerance": self._tolerance,
        }
        (folder / "case.json").write_text(json.dumps(case, indent=2) + "\n", "utf-8")
        torch.save(self._weights, folder / "weights.pt")
        torch.save(self._log.standing_alone(str(self._device), self._autocast), folder / "calls.pt")
        shutil.copyfile(script.__file__, folder / "repro.py")

    def advice(self, *, differs: bool) -> str:
        if differs and self.is_the_targets_fault:
            return ""
        weights = "If the target's weights are not this model's, capture it with --params."
        if differs:
            return f"The module's result is neither the baseline's nor the target's. {weights}"
        if self._log.own_error > self._tolerance:
            return "It does show inside the whole model, so it depends on state that the module is not given."
        if self._target.tree.fused:
            return "The target ran compiled code, and the script runs the module eagerly. Look at the compiled code."
        if self._replica.size > 1:
            return f"The target ran on {self._replica.size} ranks and the script runs on one, so look at the sharding."
        return f"Give --model the code that the target ran, since its engine or device may be at fault. {weights}"

    @property
    def _tolerance(self) -> float:
        """Halfway between rounding and the fault on a log scale, so that either is far from it."""
        manifests = [each.replicas[0].ranks[0].manifest for each in (self._baseline, self._target)]
        dtypes = [*map(weights_dtype, manifests), *([getattr(torch, self._autocast)] if self._autocast else [])]
        rounding = max(_FLOAT32_ROUNDING, *(torch.finfo(dtype).eps / 2 for dtype in dtypes))
        rounding = max(rounding, _QUANTIZED_ROUNDING * self._options.quantized)
        # A fault in how ranks combine their parts may not show in the parts that are put together here.
        is_unmeasured = not self._log.targets_error or (self._cause.kind in _BETWEEN_RANKS and self._replica.size > 1)
        fault = 1.0 if is_unmeasured else min(1.0, max(self._log.targets_error, rounding))
        return math.sqrt(rounding * fault)

    def _site_at_fault(self) -> Site:
        sites = {site.info.path: site for site in find_sites(self._model)}
        if (path := self._cause.module or "") not in sites:
            raise InvalidValueError(
                f"{self._name} has no module {path}.{suggestion(path, sites)} Give the model that the target served."
            )
        # A mask is saved as the model makes it. So where it may be the fault, its maker outside the layers must run.
        if "mask" in (self._cause.unlike_input or "") and not self._schedule.matches:
            while path and (path not in sites or sites[path].info.layer_id is not None):
                path = path.rpartition(".")[0]
        return sites[path]

    def _take_weights(self) -> dict[str, Tensor]:
        """Gives the module the target's weights where the capture has them whole, and copies all before it runs."""
        module, captured = self._site.module, {it.entry.name: it for it in self._bundles if it.entry.kind == "param"}
        # A cause names only the first wrong weight, and the maker of a mask has too many to save.
        is_of_weights = self._cause.kind == "different_weights" or self.module != self._cause.module
        stored = () if is_of_weights else module.state_dict().keys()
        state = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        for name, own in state:
            is_as_built = True
            if (found := captured.get(self._site.prefix + name)) and found.entry.key and found.entry.shape == own.shape:
                shard = found.shards[0]
                value = to_tensor(shard.file.payload(shard.entry), shard.entry.dtype or "", shard.entry.shape).to(own)
                if not (is_as_built := torch.equal(own, value)):
                    own.data = value
            # A table that the code computes, or a wrong weight that the model has itself, is mended in the model.
            if is_as_built and (name not in stored or self._site.prefix + name == self._cause.name):
                self._from_model.append(name)
        return {name: own.new_empty(0) if name in self._from_model else own.detach().clone() for name, own in state}

    def _how_to_build(self, folder: Path) -> dict[str, Any]:
        if factory := factory_of(self._name):
            top = sys.modules[factory[0].partition(".")[0]]
            place = Path(next(iter(getattr(top, "__path__", ())), top.__file__ or "."))
            return {"model": self._name, "class": None, "import_from": str(place.resolve().parent)}
        config: Any = self._model.config
        config.save_pretrained(folder)
        name = str(Path(self._name).resolve()) if Path(self._name).exists() else self._name
        return {"model": name, "class": type(self._model).__name__, "attention": config._attn_implementation}

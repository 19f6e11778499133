"""The order of a probe: find the jobs, search for a cause, explain it or say why there is none, and clean up."""

from collections.abc import Callable
from dataclasses import dataclass

from dumpd_client._errors import DumpClientError, InvalidRequestError
from dumpd_client._models import Summary
from dumpd_client._operations import Operation
from dumpd_client._probe.findings import HAS_NO_LINE, Finding, merged, with_remarks
from dumpd_client._probe.lines import look_closer
from dumpd_client._probe.recording import Recorder
from dumpd_client._probe.search import Judge, Search
from dumpd_client._probe.servers import Prompt, Server, with_new_prefix

DEFAULT_PROMPT = "The three largest cities in France, from north to south, are"
DEFAULT_MAX_TOKENS = 8


@dataclass
class Outcome:
    """A probe's verdict, and the comparisons that it is made of."""

    summary: Summary
    comparisons: list[str]


class Walk:
    """One probe. However it ends, it leaves no capture or comparison running."""

    def __init__(
        self,
        target: str,
        baseline: str | None,
        judge: Judge,
        *,
        has_reference: bool,
        max_bytes: int | None,
        progress: Callable[[str], None] | None,
    ) -> None:
        if has_reference == (baseline is not None):
            raise InvalidRequestError(400, "Give either --baseline, a good server's URL, or --reference, a model.")
        self._servers = [Server("target", target), *([] if baseline is None else [Server("baseline", baseline)])]
        self._judge = judge
        self._say = progress or (lambda sentence: None)
        self._recorder = Recorder(max_bytes, self._say)

    def run(self, model: str | None, prompt: str, count: int) -> Operation[Outcome]:
        if not (isinstance(prompt, str) and prompt):
            raise InvalidRequestError(400, "The prompt is empty, or is no text. Give some words, or leave it out.")
        if type(count) is not int or count < 1:
            raise InvalidRequestError(400, f"The servers cannot generate {count!r} tokens. Ask for 1 or more.")
        # Without a good server's answer, a sampled token is checked as it is fed back, which the last never is.
        count += len(self._servers) == 1
        try:
            outcome = yield from self._decide((yield from self._find_jobs(model, prompt)), prompt, count)
            yield from self._keep_only(outcome.summary)
        except GeneratorExit:
            raise
        except BaseException:
            yield from self._keep_only(None)
            raise
        return outcome

    def _keep_only(self, summary: Summary | None) -> Operation[None]:
        """Each job's newest capture is then the one that the report is about."""
        # Comparisons go first, since a capture cannot be deleted while one reads it.
        yield from self._judge.keep_only(summary.id if summary else None)
        yield from self._recorder.undo(kept=[summary.baseline, summary.target] if summary else [])

    def _find_jobs(self, model: str | None, prompt: str) -> Operation[Search]:
        for server in self._servers:
            yield from server.connect(model)
        deployments = []
        for server in self._servers:
            server.fixes_length = all(each.takes_ids for each in self._servers)
            # The user's prompt must not come into a prefix cache yet.
            deployments.append((yield from self._recorder.find(server, with_new_prefix(prompt[:100]))))
        target, baseline = deployments[0], deployments[-1]
        if target is not baseline and (target.job.job, target.replicas) == (baseline.job.job, baseline.replicas):
            raise InvalidRequestError(
                400, f"Both URLs lead to the same replica of {target.job.job}. Give another server as the baseline."
            )
        return Search(deployments, self._recorder, self._judge, self._say)

    def _decide(self, search: Search, prompt: Prompt, count: int) -> Operation[Outcome]:
        """Checks what the servers really run, and goes eager only where that leaves a question open."""
        findings = yield from search.follow(prompt, count)
        verdicts = {each.summary.verdict for each in findings}
        if "diverged" not in verdicts and (search.was_hidden or verdicts != {"match"}) and search.go_eager():
            findings = yield from search.follow(prompt, count)
        if not findings:
            raise DumpClientError(
                "No capture holds a module of the request, even when run eagerly. See `dumpd status`."
            )
        if findings[-1].summary.cause:
            return (yield from self._explain(search, findings[-1]))
        return (yield from self._conclude(findings))

    def _explain(self, search: Search, finding: Finding) -> Operation[Outcome]:
        notes: list[str] = []
        try:
            finding = yield from look_closer(search, finding, notes)
        except DumpClientError as error:  # The verdict stands without its line.
            notes.append(f"No line is named, since a further capture failed: {error}")
        cause = finding.summary.cause
        if cause and cause.kind not in HAS_NO_LINE and not cause.tokens and finding.summary.tokens:
            notes.append(f"No token stands out: the difference is spread over the tokens of step {cause.step}.")
        notes += finding.notes
        return Outcome(with_remarks(finding.summary, notes=notes), [finding.summary.id])

    def _conclude(self, findings: list[Finding]) -> Operation[Outcome]:
        first, problems = findings[0], []
        notes = first.notes
        if len(findings) > 1:
            notes.append(f"This joins {len(findings)} comparisons, which together cover every module.")
        with_logits = [each for each in findings if each.summary.outputs] or findings
        for parted in (each for each in with_logits if each.answers_differ):
            if (parted.summary.outputs or {}).get("top1_changed"):
                notes.insert(0, "The servers answer differently, and their logits are near enough to tie.")
            elif not parted.summary.problems:
                problems.append(
                    "The servers answer differently, and no tie in their logits explains that. "
                    "Compare their samplers, their rules for stopping, and how they turn tokens into text."
                )
        if first.count > 1 and not any(each.covers_decoding for each in findings):
            problems.append(
                "No step of decoding was compared, since the answers ended or parted. Try another --prompt."
            )
        for recording in (each for each in first.recordings if each.is_eager):
            server = recording.deployment.server
            served = yield from server.complete(first.prompt, first.count, self._recorder.new_request_id())
            if served.text != recording.answer.text:
                problems.append(
                    f"The {server.role} answers {served.text!r} from its compiled code, and otherwise when it runs "
                    "eagerly. Only the eager run was compared in full, so look at the compiled code or its graphs."
                )
        summary = with_remarks(merged([each.summary for each in findings]), problems, notes)
        return Outcome(summary, [each.summary.id for each in findings])

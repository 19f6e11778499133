"""The files that a comparison draws on request: the HTML report, and SGLang's pictures."""

from collections.abc import Sequence
from pathlib import Path

from dumpd.cli.output import remark
from dumpd.comparator.explain.figures import LOCAL_ELEMENT_BUDGET, MAX_THUMBNAILS, FigureCollector
from dumpd.core.paths import writable
from dumpd.core.wording import counted
from dumpd.report import pictures
from dumpd.report.html import HtmlReport


class Drawings:
    """Collects a comparison's records and figures, and writes the files that the user asked for."""

    def __init__(
        self,
        captures: Sequence[Path],
        html: str | None,
        tensors_folder: str | None = None,
        tokens_file: str | None = None,
    ) -> None:
        """Checks each path now, so that a mistake in one shows before the comparison has run."""
        if tensors_folder or tokens_file:
            pictures.new_figure(1, 1)
        self._html, self._tokens = (writable(name, captures) if name else None for name in (html, tokens_file))
        self._tensors = writable(tensors_folder, captures, is_folder=True) if tensors_folder else None
        self._report = HtmlReport()
        self.figure_collector = FigureCollector(LOCAL_ELEMENT_BUDGET, with_thumbnails=self._tensors is not None)

    def add(self, line: bytes) -> None:
        if self._html:
            self._report.add(line)

    def write(self) -> None:
        figures = self.figure_collector.figures
        if self._html:
            self._html.write_text(self._report.render(figures), "utf-8")
            remark(f"Wrote {self._html}")
        if self._tokens:
            pictures.draw_tokens(figures, self._tokens)
            remark(f"Wrote {self._tokens}")
        if self._tensors:
            count = pictures.draw_tensors(figures, self._tensors)
            limit = f", of the first {MAX_THUMBNAILS} tensors that failed and that passed" * (count >= MAX_THUMBNAILS)
            remark(f"Wrote {counted(count, 'picture')} to {self._tensors}{limit}")

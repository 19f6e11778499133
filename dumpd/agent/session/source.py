"""The interface between a capture and the places where its values come from."""

from dumpd.agent.session.step import Step
from dumpd.store.format.records import End


class Source:
    """Watches the model for one capture, and gives what it sees to `Step.add`.

    The capture calls these methods under its lock, so none may wait. Each does nothing unless it is overridden.
    """

    def install(self) -> None:
        """Puts its hooks in place. It is called between steps, also when they are in place already."""

    def remove(self) -> None:
        """Takes its hooks away, for steps that are not captured. It is also called when there are none."""

    def begin_step(self, step: Step) -> None:
        """Is called before anything is added to a new step."""

    def end_forward(self, step: Step) -> None:
        """Is called on the serving thread, when a forward pass of the step has returned."""

    def is_waiting(self, step: Step) -> bool:
        """Whether the step must stay open for something that follows its forward pass."""
        return False

    def close_step(self, step: Step) -> None:
        """Adds the step's last values."""

    @property
    def expects_more(self) -> bool:
        """Whether stopping now would lose something, even though the capture's last step has begun."""
        return False

    def stop(self) -> Step | None:
        """Gives up on whatever it waits for. Returns the earliest step that this leaves unfinished."""
        return None

    def finish(self, end: End, counter: int) -> None:
        """Adds what it has to report to the journal's last line. `counter` is that of the next step."""

    def close(self) -> None:
        """Lets go of the model for good. The agent keeps finished captures, which must not keep the model alive."""
        self.remove()

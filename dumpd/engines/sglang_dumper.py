"""The `dumper` that patches written for SGLang call. It loads torch only when it is first used."""

import functools
from collections.abc import Callable, Mapping
from typing import Any


class Dumper:
    """Offers the methods of SGLang's dumper, and passes their calls on to dumpd."""

    may_enable = True
    """It is always true, since a capture can begin at any time."""

    def dump(
        self,
        name: str,
        value: Any,
        save: bool = True,
        dims: str | None = None,
        dims_grad: str | None = None,
        grafter_extras: object = None,
        **tags: Any,
    ) -> None:
        """Calls `dumpd.dump`. The parameters that dumpd does not use are named here so that they do not become tags."""
        from dumpd.agent.sources.dump import dump
        from dumpd.engines.enclosing_layer import layer_tag

        if save:
            dump(name, value, dims=dims, **{**layer_tag(), **tags})

    def dump_dict(self, name_prefix: str, data: Any, save: bool = True, **tags: Any) -> None:
        """Dumps each item of a mapping, or each attribute of another object, as `<name_prefix>_<key>`."""
        from dumpd.engines.enclosing_layer import current_captures

        if current_captures():
            for key, value in data.items() if isinstance(data, Mapping) else _attributes(data).items():
                self.dump(f"{name_prefix}_{key}", value, save, **tags)

    def dump_model(self, model: object, *options: object, **tags: object) -> None:
        """Adds nothing: the settings that switch this call on in SGLang make dumpd keep the weights by itself."""

    def set_ctx(self, **tags: Any) -> None:
        """Tags what this thread captures from now on. None removes a tag."""
        from torch.compiler import is_dynamo_compiling

        from dumpd.agent.runtime.tags import set_tags

        if not is_dynamo_compiling():
            set_tags(tags)

    def ctx(
        self, _extractor: Callable[[Any], Mapping[str, Any]] | None = None, **tags: Any
    ) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """A decorator that sets `tags`, or those that `_extractor` makes of the function's first argument."""
        from dumpd.agent.runtime.tags import context

        def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(function)
            def tagged(*args: Any, **kwargs: Any) -> Any:
                with context(**tags, **(_extractor(args[0]) if _extractor else {})):
                    return function(*args, **kwargs)

            return tagged

        return decorate

    def step(self) -> None:
        from dumpd.agent.sources.dump import step

        step()


def _attributes(holder: object) -> dict[str, Any]:
    found = {}
    for name in dir(holder):
        try:
            if not name.startswith("__") and not callable(value := getattr(holder, name)):
                found[name] = value
        except Exception:  # A property may not apply to this object.
            continue
    return found


dumper = Dumper()

"""The DUMPD_* variables, read in this one place. engines/startup.py reads two more, before pydantic loads."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, ByteSize, Field, SecretStr, TypeAdapter, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from dumpd.core.errors import InvalidValueError

HTTP_PORT = 7460
AGENT_PORT = 7461
HOW_TO_MAKE_A_TOKEN = "Make one with `openssl rand -hex 32`."


def _in_pydantics_spelling(size: object) -> object:
    """Accepts Kubernetes' sizes, such as 20Gi. It refuses the rest, since pydantic would read "1,5GiB" as 1 byte."""
    if not isinstance(size, str):
        return size
    if not (parts := re.fullmatch(r"(\d+(?:\.\d+)?) ?((?:[kKMGT]i?)?)B?", size.strip())):
        raise ValueError("give a size such as 1048576, 500MB or 20GiB")
    return f"{parts[1]}{parts[2]}B"


Size = Annotated[ByteSize, BeforeValidator(_in_pydantics_spelling)]
PositiveSize = Annotated[Size, Field(gt=0)]


def parse_size(text: str) -> int:
    return int(TypeAdapter(PositiveSize).validate_python(text))


class Environment(BaseSettings):
    """The value of each DUMPD_* variable, or its default."""

    model_config = SettingsConfigDict(env_prefix="DUMPD_", env_ignore_empty=True, frozen=True, protected_namespaces=())

    controller: str = f"tcp://127.0.0.1:{AGENT_PORT}"
    job: str = "default"
    replica: str | None = None
    dir: Path = Path("dumps")
    model_class: str | None = None
    spool: bool = False
    graphs: bool = False
    triton: bool = False
    queue_bytes: PositiveSize = ByteSize(256 * 2**20)
    max_bytes: PositiveSize | None = None
    min_free_bytes: Size = ByteSize(2**30)
    token: SecretStr | None = None
    token_file: Path | None = None

    def read_token(self) -> str | None:
        """The file is read anew each time, so that a running agent follows a changed Secret."""
        if self.token is not None:
            source, token = "DUMPD_TOKEN", self.token.get_secret_value().strip()
        elif self.token_file is None:
            return None
        else:
            source = f"DUMPD_TOKEN_FILE ({self.token_file})"
            try:
                token = self.token_file.read_text("utf-8-sig").strip()
            except OSError as error:
                raise InvalidValueError(f"{source} cannot be read: {error.strerror}. Check its path.") from None
            except UnicodeDecodeError:
                raise InvalidValueError(f"{source} is not UTF-8 text. {HOW_TO_MAKE_A_TOKEN}") from None
        if not re.fullmatch(r"[!-~]{1,1024}", token):
            raise InvalidValueError(f"{source} is not one word of up to 1,024 ASCII characters. {HOW_TO_MAKE_A_TOKEN}")
        return token


def read_environment() -> Environment:
    try:
        return Environment()
    except ValidationError as error:
        fault = error.errors()[0]
        variable = f"DUMPD_{str(fault['loc'][0]).upper()}"
        raise InvalidValueError(
            f"{variable}={fault['input']!r} is not valid: {fault['msg'].removeprefix('Value error, ')}."
        ) from None

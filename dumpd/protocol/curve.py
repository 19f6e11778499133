"""Turns the shared token into CURVE keys, which authenticate both ends of the agents' link and encrypt it."""

import functools
import hashlib
import hmac
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils import z85

from dumpd.core.errors import DumpdError


@dataclass(frozen=True, repr=False)
class Keys:
    """The secret keys of the controller and of its agents, both derived from the token."""

    controller_secret: bytes
    agent_secret: bytes

    def secure_controller(self, socket: "zmq.Socket[Any]") -> None:
        socket.setsockopt(zmq.CURVE_SERVER, 1)
        socket.setsockopt(zmq.CURVE_SECRETKEY, self.controller_secret)

    def secure_agent(self, socket: "zmq.Socket[Any]") -> None:
        socket.setsockopt(zmq.CURVE_SERVERKEY, zmq.curve_public(self.controller_secret))
        socket.setsockopt(zmq.CURVE_PUBLICKEY, zmq.curve_public(self.agent_secret))
        socket.setsockopt(zmq.CURVE_SECRETKEY, self.agent_secret)

    def callback(self, domain: str, public_key: bytes) -> bool:
        """Whether a peer is an agent. pyzmq's authenticator calls it by this name."""
        return hmac.compare_digest(public_key, zmq.curve_public(self.agent_secret))


@functools.lru_cache(maxsize=2)
def keys_from(token: str) -> Keys:
    if not zmq.has("curve"):
        raise DumpdError("This pyzmq was built without CURVE, which a token needs. Install pyzmq's own wheel.")
    # A recorded handshake lets anyone test guesses at the token, so each guess is made costly.
    stretched = hashlib.pbkdf2_hmac("sha512", token.encode(), b"dumpd curve keys", 100_000)
    return Keys(z85.encode(stretched[:32]), z85.encode(stretched[32:]))

"""Finds the address at which other ranks reach this machine."""

import os
import socket
from collections.abc import Iterator
from contextlib import suppress

import psutil

from spark_dl_ml._errors import ConfigError, suggest

LOOPBACK = "127.0.0.1"


def own_addresses() -> dict[str, str]:
    """Map this machine's IPv4 addresses to the names of their interfaces."""
    everything = psutil.net_if_addrs().items()
    return {a.address: name for name, own in everything for a in own if a.family == socket.AF_INET}


def address_of(interface: str) -> str:
    by_name = {name: address for address, name in reversed(own_addresses().items())}
    if interface not in by_name:
        listed = ", ".join(f"{name!r} ({address})" for name, address in sorted(by_name.items()))
        advice = suggest(interface, by_name)
        raise ConfigError(
            f"networkInterface is {interface!r}, but {socket.gethostname()} has {listed}. "
            + (advice if advice.endswith("?") else "Choose one of these.")
        )
    return by_name[interface]


def interface_settings(interface: str) -> dict[str, str]:
    """Make the environment for an interface. Without "=", NCCL's "eth1" would match "eth10" too."""
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}


def choose_address(executor: str, driver: str) -> str:
    """Choose this machine's address, from what Spark calls it and the driver's machine."""
    own = own_addresses()
    for given in (executor, os.environ.get("SPARK_LOCAL_IP")):
        if given in own:
            return given
    # A machine's own name is often a loopback address to it, or not known at all.
    guesses = _guesses(executor, driver, list(own))
    return next((each for each in guesses if each in own and not each.startswith("127.")), LOOPBACK)


def _guesses(executor: str, driver: str, own: list[str]) -> Iterator[str]:
    with suppress(OSError):
        yield socket.gethostbyname(executor)
    # The route to the driver, or else the default one. Connecting this way sends nothing.
    for other in (driver, "192.0.2.1"):
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((other, 9))
            yield probe.getsockname()[0]
    yield from own

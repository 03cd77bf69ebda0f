"""The kernel's habit of offering a free port twice is injected."""

import socket
import subprocess
import sys

import pytest

from pipeline.runtime import ports


def offer(monkeypatch, *numbers):
    monkeypatch.setattr(ports, "_unused_tcp_port", iter(numbers).__next__)


@pytest.fixture
def two_ports():
    with ports.reserved_port() as first, ports.reserved_port() as second:
        return first, second


def test_a_reserved_port_is_free_for_its_server_and_for_no_other(two_ports, monkeypatch):
    first, second = two_ports
    offer(monkeypatch, first, first, second, first)
    with ports.reserved_port() as port:
        assert (port, ports.free_port()) == (first, second)
        with socket.socket() as server:  # without SO_REUSEADDR, as a user's own server may be
            server.bind(("127.0.0.1", port))
    assert ports.free_port() == first


def test_a_reservation_holds_against_another_process(two_ports, monkeypatch):
    script = (
        "from pipeline.runtime import ports\n"
        f"ports._unused_tcp_port = iter({two_ports}).__next__\n"
        "print(ports.free_port())"
    )
    offer(monkeypatch, two_ports[0])
    with ports.reserved_port():
        assert int(subprocess.check_output([sys.executable, "-c", script])) == two_ports[1]

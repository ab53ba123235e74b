import queue
import socket
import time
from contextlib import closing
from dataclasses import replace

from spark_dl_ml._worker.channel import Sender, listen


def test_only_a_sender_with_the_secret_is_heard():
    heard = queue.Queue()
    with listen("127.0.0.1", heard.put) as address:
        with socket.create_connection((address.host, address.port), timeout=30) as stranger:
            stranger.sendall(b'wrong\n{"from": "stranger"}\n')
            assert stranger.recv(1) == b""  # Hung up on.
        with closing(Sender(address)) as sender:
            sender.send({"from": "task"})
            assert heard.get(timeout=30) == {"from": "task"}
    assert heard.empty()
    assert address.secret not in repr(address)


def test_what_was_sent_before_the_end_is_heard_by_a_slow_driver():
    def receive(message):
        time.sleep(0.001)
        heard.append(message)

    heard, sent = [], [{"line": line, "output": "x" * 4000} for line in range(500)]
    with listen("127.0.0.1", receive) as address, closing(Sender(address)) as sender:
        sender.ask({})  # Once it is answered, the connection has been accepted.
        for message in sent:
            sender.send(message)
    assert heard[1:] == sent


def test_a_sender_goes_on_without_a_driver():
    heard = []
    with listen("127.0.0.1", heard.append) as address, socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        with closing(Sender(replace(address, port=unanswered.getsockname()[1]))) as sender:
            sender.send({"epoch": 1})
            sender.send({"epoch": 2})
    assert heard == []

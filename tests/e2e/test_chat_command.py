import os
import pty
import select
import subprocess
import termios

import pytest
from loopback import cleave, command_environment
from scripted_model import write_model
from server import BINARY, PATIENCE, SMALL_MODEL


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("scripted"))


class Terminal:
    def __init__(self, descriptor, process):
        self.descriptor = descriptor
        self.process = process
        self.unread = b""

    def type(self, keys):
        os.write(self.descriptor, keys.encode())

    def expect(self, text):
        """What is shown up to and including `text`."""
        while text.encode() not in self.unread:
            assert select.select([self.descriptor], [], [], PATIENCE)[0], self.unread
            self.unread += os.read(self.descriptor, 1 << 16)
        before, _, self.unread = self.unread.partition(text.encode())
        return before.decode() + text


@pytest.fixture
def terminal(model):
    ours, theirs = pty.openpty()
    settings = termios.tcgetattr(theirs)
    settings[3] &= ~termios.ECHO
    termios.tcsetattr(theirs, termios.TCSANOW, settings)
    command = ["setsid", "--ctty", BINARY, "chat", model]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=command_environment())
    os.close(theirs)
    try:
        opened = Terminal(ours, process)
        opened.expect("\n> ")
        yield opened
    finally:
        process.kill()
        process.wait()
        os.close(ours)


def test_a_conversation_is_what_the_server_would_say(client):
    system = "You answer in one short sentence."
    questions = ["My name is Ada.", "What is my name?"]
    messages = [{"role": "system", "content": system}]
    expected = ""
    for question in questions:
        messages.append({"role": "user", "content": question})
        reply = client.chat.completions.create(model="", messages=messages, temperature=0, max_tokens=24)
        messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        expected += reply.choices[0].message.content + "\n"
    flags = ["--system", system, "--temperature", 0, "--max-tokens", 24]
    result = cleave("chat", SMALL_MODEL, *flags, stdin="\n".join(questions))
    assert (result.returncode, result.stdout) == (0, expected)


def test_a_seed_repeats_the_answers(model):
    flags = ["--temperature", 100, "--max-tokens", 30]
    first, again, other = (
        cleave("chat", model, *flags, "--seed", n, stdin="a\nb\n").stdout for n in (0, 0, 1)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("typed", "answers"),
    [
        ("a?\nb?", 2),
        ("\ufeff/help\r\n\r\na?\r\n  \r\nb?\r\n", 2),
        ("a?\n /EXIT \nb?\n", 1),
        ('"""\none~\n\n/exit\ntwo?\n"""\n', 1),
        ("/usr/bin?\n", 1),
        ("", 0),
    ],
)
def test_piped_input(model, typed, answers):
    result = cleave("chat", model, stdin=typed)
    assert (result.returncode, result.stdout) == (0, "ok\n" * answers)


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("/quit\n", "no command /quit"),
        ("caf\udce9?\n", "not UTF-8"),
        ('"""\nunfinished?\n', "before the closing"),
        ("a" * (17 << 20), "limit of 16 MiB"),
    ],
    ids=["command", "encoding", "block", "size"],
)
def test_bad_piped_input_ends_the_program(model, typed, message):
    result = cleave("chat", model, stdin=typed + "more?\n")
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_history_fills_the_context_until_it_is_cleared(model):
    """Each message costs its length and one token for the role."""
    question = "a" * 29 + "?\n"
    flags = ["--system", "Be kind", "--max-model-len", 64]
    full = cleave("chat", model, *flags, stdin=question * 2)
    assert (full.returncode, full.stdout) == (1, "ok\n")
    assert f"takes {8 + 31 + 3 + 31} tokens of 64" in full.stderr
    cleared = cleave("chat", model, *flags, stdin=f"{question}/clear\n{question}{question}")
    assert cleared.stdout == "ok\nok\n"
    assert f"takes {8 + 31 + 3 + 31} tokens of 64" in cleared.stderr


@pytest.mark.parametrize(
    ("flag", "answer", "message"),
    [("--max-model-len", "lalala", "context is full at 8"), ("--max-tokens", "lalalala", "--max-tokens")],
)
def test_says_why_an_answer_was_cut(model, flag, answer, message):
    result = cleave("chat", model, flag, 8, stdin="~\n")
    assert result.stdout == answer + "\n"
    assert message in result.stderr


def test_the_model_cannot_drive_the_terminal(model):
    assert cleave("chat", model, stdin="!\n").stdout == r"\x1b]0;X\x07\x9b2J" + "\n"


def test_needs_a_template(tmp_path):
    (write_model(tmp_path) / "chat_template.jinja").unlink()
    result = cleave("chat", tmp_path)
    assert result.returncode == 1
    assert "--chat-template" in result.stderr


def test_ctrl_c_stops_the_answer_and_not_the_program(terminal):
    terminal.type("~\n")
    terminal.expect("lala")
    terminal.type("\x03")
    terminal.expect("[stopped]\r\n> ")
    terminal.type("?\n")
    assert terminal.expect("> ") == "ok\r\n> "
    terminal.type("\x04")
    assert terminal.process.wait(PATIENCE) == 0


def test_a_mistake_at_the_terminal_is_not_fatal(terminal):
    terminal.type("/quit\n")
    terminal.expect("no command /quit")
    terminal.type("a" * 5000 + "\n")
    terminal.expect("was not sent")
    terminal.type("?\n/exit\n")
    terminal.expect("ok")
    assert terminal.process.wait(PATIENCE) == 0

"""`cleave bench --kernels` and `cleave tune`. No test depends on which side is really faster."""

import json
import signal
import subprocess
import sys

import pytest
from loopback import cleave, command_environment
from server import BINARY, failed_start, serve, wait_until
from tiny_models import random_prompt, served_logprobs, write_checkpoint

WORKLOADS = ["decode", "crowd", "long-decode", "prefill", "long-prefill"]
QUICK = ["--workloads", "decode"]
STEP = {
    "knob": "huge_cache_pages",
    "from": 1,
    "to": 0,
    "effects": {"decode": {"gain": 0.05, "low": 0.03, "high": 0.07, "pairs": 6}},
}

# Stands between the gate and a real contestant, and replaces the times that it reports.
RELAY = """#!{python}
import os, socket, subprocess, sys
gate = socket.socket(fileno=os.dup(3)).makefile("rw", 1)
ours, theirs = socket.socketpair()
os.dup2(theirs.fileno(), 3)
subprocess.Popen([{binary!r}, *sys.argv[1:], *{extra!r}], pass_fds=[3])
child = ours.makefile("rw", 1)
print(child.readline(), end="", file=gate, flush=True)
for line in gate:
    print(line, end="", file=child, flush=True)
    print({seconds!r}[int(line)], child.readline().split()[1], file=gate, flush=True)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe")


@pytest.fixture
def cache(tmp_path):
    return {"XDG_CACHE_HOME": tmp_path / "cache", "CLEAVE_TUNING": "auto"}


def answer(*words, status=(0,), env=None):
    result = cleave(*words, "--json", env=env)
    assert result.returncode in status, result.stderr
    return json.loads(result.stdout)


def refusal(*words, env=None):
    result = cleave(*words, env=env)
    assert result.returncode in (1, 2) and result.stdout == "", result.stderr
    return result.stderr


def tuned_file(model, tmp_path, env=None, flags=()):
    """A file for these conditions, with STEP as if it had been accepted."""
    where = () if env else ("--tuning", tmp_path / "tuning.json")
    path = tmp_path / answer("tune", model, "--minutes", 0, *where, *flags, env=env)["file"]
    path.write_text(json.dumps(json.loads(path.read_text()) | {"steps": [STEP]}))
    return path


def program(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def relay(path, seconds, *extra):
    return program(
        path, RELAY.format(python=sys.executable, binary=str(BINARY), extra=extra, seconds=seconds)
    )


def test_a_profile_accounts_for_the_whole_step(model):
    report = answer("bench", "--kernels", model, "--seconds", 0, "--depth", 700, "--threads", 2)
    assert report["conditions"]["threads"] == "2" and report["conditions"]["weights"] == "F32"
    assert list(report["workloads"]) == WORKLOADS
    assert report["workloads"]["long-decode"]["depth"] == 700
    ceilings = report["ceilings"]
    for workload in report["workloads"].values():
        operations = workload["operations"]
        assert {"qkv", "attention", "store_kv", "router", "experts", "head", "sampler"} < set(operations)
        assert sum(operation["share"] for operation in operations.values()) == pytest.approx(1)
        head = operations["head"]
        assert head["gb_per_second"] * head["ms"] * 1e6 == pytest.approx(300 * 64 * 4)
        assert head["gop_per_second"] * head["ms"] * 1e6 == pytest.approx(
            2 * 300 * 64 * workload["sequences"]
        )
        assert head["of_read_ceiling"] == pytest.approx(
            head["gb_per_second"] / ceilings["read_gb_per_second"]
        )
        assert head["of_arithmetic_ceiling"] == pytest.approx(
            head["gop_per_second"] / ceilings["float32_gop_per_second"]
        )


def test_a_profile_takes_the_flags_that_change_the_arithmetic(model):
    flags = ["--quantize", "q8_0", "--kv-cache-dtype", "fp8", "--workloads", "Decode, crowd", "--seconds", 0]
    result = cleave("bench", "--kernels", "ref", model, *flags)
    assert result.returncode == 0, result.stderr
    for text in (
        "Q8_0",
        "cache fp8",
        "kernels ref",
        "Ceilings: read",
        "\ndecode:",
        "\ncrowd: 16 x 1",
        "  experts",
    ):
        assert text in result.stdout
    assert "prefill" not in result.stdout


def test_bad_requests_name_their_cause(model):
    assert "MODEL is required" in refusal("bench", "--kernels")
    assert "--url" in refusal("bench", "--kernels", model, "--url", "localhost")
    assert "long-prefill" in refusal("bench", "--kernels", model, "--workloads", "prefil")
    assert "2048 tokens" in refusal("tune", model, "--depth", 4096)
    assert "nothing to compare" in refusal("tune", "--gate", model)
    assert "its choices are: 0, 1" in refusal("tune", "--gate", model, "--set", "huge_cache_pages=2")
    assert "no knob 'speed'" in refusal("tune", "--gate", model, "--set", "speed=11")
    assert "KNOB=VALUE" in refusal("tune", "--gate", model, "--set", "huge_cache_pages")
    assert "only `cleave tune --gate`" in refusal("tune", "--contestant", model)
    assert "cannot write" in refusal("tune", model, "--tuning", model / "config.json" / "tuning.json")
    assert "--tuning FILE" in refusal(
        "tune", model, env={"CLEAVE_TUNING": "auto", "HOME": "", "XDG_CACHE_HOME": ""}
    )


def test_a_search_starts_from_the_file_and_adds_what_it_finds(model, tmp_path, cache):
    path = tuned_file(model, tmp_path, cache)
    assert path.parent == tmp_path / "cache/cleave/tuning"
    report = answer("tune", model, *QUICK, env=cache)
    assert report["finished"] and {trial["knob"] for trial in report["trials"]} == set(report["knobs"])
    assert "different_bits" not in [trial["verdict"] for trial in report["trials"]]
    assert next(trial["from"] for trial in report["trials"] if trial["knob"] == STEP["knob"]) == STEP["to"]
    accepted = [trial for trial in report["trials"] if trial.pop("verdict") == "accepted"]
    saved = json.loads(path.read_text())
    assert saved["steps"] == [STEP, *accepted]
    assert sum(saved["rejections"].values()) == len(report["trials"]) - len(accepted)
    assert saved["conditions"] == report["conditions"]
    assert list(path.parent.iterdir()) == [path]


def test_an_interrupted_search_keeps_its_file(model, tmp_path):
    path = tuned_file(model, tmp_path, flags=["--kernels", "ref"])
    log = tmp_path / "log"
    # The plain kernels would take minutes.
    command = [BINARY, "tune", model, "--kernels", "ref", "--tuning", path]
    with (
        log.open("w") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=command_environment()
        ) as process,
    ):
        wait_until(
            lambda: "Starting from huge_cache_pages=0" in log.read_text() or process.poll() is not None
        )
        process.send_signal(signal.SIGINT)
        summary = process.stdout.read().decode()
    assert process.returncode == 130, log.read_text()
    assert f"Saved in {path}" in summary and "+5.0%" in summary
    assert json.loads(path.read_text())["steps"][0] == STEP


def test_an_ablation_covers_the_knobs_and_writes_nothing(model, tmp_path, cache):
    report = answer("tune", model, "--ablate", *QUICK, env=cache)
    assert report["finished"] and report["file"] is None and not (tmp_path / "cache").exists()
    pages = next(trial for trial in report["trials"] if trial["knob"] == "huge_cache_pages")
    assert (pages["from"], pages["to"], list(pages["effects"])) == (0, 1, ["decode"])
    assert "huge_cache_pages" in cleave("tune", model, "--ablate", *QUICK).stdout


def test_servers_and_their_workers_pick_up_a_tuning_with_the_same_bits(model, tmp_path, cache):
    path = tuned_file(model, tmp_path, cache)
    applied = f"Tuned by {path}: huge_cache_pages=0"
    logprobs = []
    for flags, times in [
        ([], 1),
        (["--tuning", "OFF"], 0),
        (["--threads", 2], 0),
        (["--threads", 2, "--expert-workers", 1], 2),
        (["--threads", 2, "--expert-workers", 1, "--tuning", "off"], 0),
    ]:
        with serve(model, *flags, env=cache) as server:
            logprobs.append(served_logprobs(server, random_prompt(70)).tolist())
            assert server.log().count(applied) == times, flags
    assert all(each == logprobs[0] for each in logprobs)
    assert applied in cleave("chat", model, "--log-level", "info", env=cache).stderr


def test_a_file_for_other_conditions_is_neither_applied_nor_replaced(model, tmp_path):
    path = tuned_file(model, tmp_path)
    text = path.read_text()
    with serve(model, "--tuning", path, "--threads", 2) as server:
        assert "other conditions: threads 1 (here 2)" in server.log() and "Tuned by" not in server.log()
    other = write_checkpoint(tmp_path / "other", "granitemoe", seed=1)
    for words, cause in [
        ([other], "model granitemoe"),
        ([model, "--kernels", "ref"], "(here ref)"),
        ([model, "--quantize", "q8_0"], "weights F32 (here"),
        ([model, "--kv-cache-dtype", "q8_0"], "cache bf16 (here q8_0)"),
    ]:
        assert cause in refusal("tune", *words, "--tuning", path)
    assert path.read_text() == text


def test_a_bad_file_is_explained_and_left_alone(model, tmp_path, cache):
    path = tuned_file(model, tmp_path, cache)
    good = json.loads(path.read_text())
    path.write_bytes(b"\xef\xbb\xbf" + json.dumps(good, indent=1).replace("\n", "\r\n").encode())
    assert answer("tune", model, "--minutes", 0, env=cache)["knobs"]["huge_cache_pages"] == 0
    for text, cause in [
        ("", "invalid JSON"),
        ("[]", '"format" is missing'),
        (" " * (5 << 20), "larger than the limit"),
        (json.dumps(good)[:-20], "invalid JSON"),
        (json.dumps(good | {"conditions": good["conditions"] | {"cleave": "0.0.1"}}), "cleave 0.0.1 (here"),
        (json.dumps(good | {"steps": [STEP | {"to": 7}]}), "huge_cache_pages cannot be 7"),
        (json.dumps(good | {"steps": [STEP | {"to": 2**32}]}), '"to" is not a whole number'),
        (json.dumps(good | {"steps": [STEP | {"knob": "turbo"}]}), "no knob 'turbo'"),
        (json.dumps(good | {"steps": [3]}), '"knob" is missing'),
        (json.dumps(good | {"version": 2}), "version 2, and this older Cleave"),
    ]:
        path.write_text(text)
        message = refusal("tune", model, env=cache)
        assert cause in message and str(path) in message
        assert path.read_text() == text
    with serve(model, env=cache) as server:
        assert "version 2" in server.log() and "going on without it" in server.log()
    assert "version 2" in failed_start(model, "--tuning", path)
    assert "absent.json" in failed_start(model, "--tuning", tmp_path / "absent.json", "--expert-workers", 1)


def test_the_gate_compares_two_tunings(model, tmp_path):
    statuses = {"accepted": 0, "loss": 4, "no_win": 5}
    result = cleave(
        "tune", "--gate", model, *QUICK, "--candidate-tuning", tuned_file(model, tmp_path), "--json"
    )
    report = json.loads(result.stdout)
    assert result.returncode == statuses[report["verdict"]] and list(report["effects"]) == ["decode"]
    assert "Baseline: the defaults; candidate: huge_cache_pages=0" in result.stderr
    stopped = answer("tune", "--gate", model, "--set", "huge_cache_pages=0", "--minutes", 0, status=[6])
    assert stopped["verdict"] == "unfinished"


@pytest.mark.parametrize(
    ("seconds", "extra", "status", "verdict"),
    [
        ([0.8, 1], [], 0, "accepted"),
        ([0.5, 0.5], ["--kernels=ref"], 3, "different_bits"),
        ([0.5, 1.1], [], 4, "loss"),
        ([1, 1], [], 5, "no_win"),
    ],
)
def test_the_gate_compares_two_builds(model, tmp_path, seconds, extra, status, verdict):
    baseline = relay(tmp_path / "old", [1, 1])
    candidate = relay(tmp_path / "new", seconds, *extra)
    builds = ["--baseline", baseline, "--candidate", candidate, "--set", "huge_cache_pages=0"]
    report = answer("tune", "--gate", model, "--workloads", "decode,crowd", *builds, status=[status])
    assert report["verdict"] == verdict
    gains = [effect["gain"] for effect in report["effects"].values()]
    assert gains == pytest.approx([] if extra else [1 / time - 1 for time in seconds])


def test_the_gate_reports_a_build_that_does_not_take_part(model, tmp_path):
    def gate(candidate):
        return "tune", "--gate", model, *QUICK, "--candidate", candidate

    assert "the candidate (/absent) could not be run" in refusal(*gate("/absent"))
    assert "killed by signal 9" in refusal(*gate(program(tmp_path / "dies", "#!/bin/sh\nkill -9 $$\n")))
    assert "measures other things" in refusal(*gate(relay(tmp_path / "other", [1], "--workloads=crowd")))
    hung = program(tmp_path / "hangs", "#!/bin/sh\nexec sleep 1000\n")
    assert answer(*gate(hung), "--minutes", 0.01, status=[6])["verdict"] == "unfinished"

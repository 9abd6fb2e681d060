"""Servers on NUMA nodes that hwloc makes up."""

import contextlib
import os
from pathlib import Path

import pytest
import torch
from server import serve, wait_until
from tiny_models import random_prompt, write_checkpoint

from cluster import answers, split, workers

PROMPTS = [random_prompt(300), random_prompt(40, 1)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "granitemoe", dtype=torch.bfloat16)


@pytest.fixture(scope="module")
def expected(model):
    with serve(model) as server:
        return answers(server, PROMPTS)


def affinities(pid):
    found = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError):
            found.add(frozenset(os.sched_getaffinity(int(task.name))))
    return found


def test_the_same_bits_whole_and_split(model, expected):
    three_nodes = {"HWLOC_SYNTHETIC": "numa:3 core:2 pu:2"}
    with serve(model, "--threads", 5, env=three_nodes) as server:
        assert "Cores by NUMA node: 2 on node 0, 2 on node 1, 2 on node 2" in server.log()
        assert answers(server, PROMPTS) == expected

    with serve(model, "--threads", 6, *split(1, 2), env=three_nodes) as server:
        assert answers(server, PROMPTS) == expected
        commands = [Path(f"/proc/{w['pid']}/cmdline").read_text().split("\0") for w in workers(server)]
        assert {words[words.index("--thread-offset") + 1] for words in commands} == {"0", "2", "4"}


@pytest.mark.parametrize("nodes", [1, 2])
def test_threads_are_bound_only_on_several_nodes(model, expected, nodes):
    everywhere = frozenset(os.sched_getaffinity(0))
    if len(everywhere) < 2:
        pytest.skip("this needs two CPUs")
    first, second = sorted(everywhere)[:2]
    topology = f"numa:{nodes} core:{2 // nodes} pu:1(indexes={first},{second})"
    with serve(model, "--threads", 4, env={"HWLOC_SYNTHETIC": topology, "HWLOC_THISSYSTEM": 1}) as server:
        assert answers(server, PROMPTS) == expected
        if nodes == 1:
            assert affinities(server.process.pid) == {everywhere}
        else:
            assert os.sched_getaffinity(server.process.pid) >= {first, second}
            wait_until(lambda: affinities(server.process.pid) >= {frozenset([first]), frozenset([second])})

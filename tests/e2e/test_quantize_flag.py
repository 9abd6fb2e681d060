"""--quantize and --kv-cache-dtype: what they lose, and that every worker loses the same."""

import re

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
from server import failed_start, serve
from tiny_gguf import write_gguf
from tiny_models import (
    load_reference,
    random_prompt,
    reference_logprobs,
    served_logprobs,
    tiny_model,
    write_checkpoint,
)

from cluster import WITH_SECRET, Joined, answers, split, topology, wait_for_workers

PROMPT = random_prompt(400)
WIDE = {"hidden_size": 256, "intermediate_size": 256}
# Of the weights' own size, the error that rounding leaves.
ERRORS = {"q8_0": 0.006, "q6_k": 0.018, "fp8": 0.027, "mxfp8": 0.027, "q5_k": 0.036, "q5_1": 0.038}
ERRORS |= {"q5_0": 0.043, "q4_k": 0.071, "iq4_nl": 0.076, "iq4_xs": 0.077, "q4_1": 0.078, "q4_0": 0.086}
ERRORS |= {"nvfp4": 0.095, "mxfp4": 0.114, "q3_k": 0.15, "q2_k": 0.3}


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A model, its logprobs, and how far transformers' move for each unit of noise in the projections."""
    folder = write_checkpoint(tmp_path_factory.mktemp("wide"), **WIDE)
    model = load_reference(folder).requires_grad_(False)
    exact = reference_logprobs(model, PROMPT)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("proj.weight"):
            weight += 0.05 * weight.std() * torch.randn(weight.shape, generator=generator)
    return folder, exact, distance(reference_logprobs(model, PROMPT), exact) / 0.05


@pytest.mark.parametrize("name", ERRORS)
def test_a_format_costs_what_its_rounding_does(wide, name):
    folder, exact, sensitivity = wide
    with serve(folder, "--quantize", name.upper()) as server:
        assert re.search(rf"Quantizing while loading: .*of {name}\b", server.log())
        expected = sensitivity * ERRORS[name]
        # The rest is for the embedding, the head and 8-bit activations.
        assert 0.5 * expected < distance(served_logprobs(server, PROMPT), exact) < 1.25 * expected + 0.04


def test_q8_0_is_what_the_gguf_package_makes(wide):
    folder, exact, _ = wide
    model = load_reference(folder).requires_grad_(False)
    kind = gguf.GGMLQuantizationType.Q8_0
    for weight in model.parameters():
        if weight.dim() == 2:
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind)))
    with serve(folder, "--quantize", "q8_0", "--kernels", "ref") as server:
        served = served_logprobs(server, PROMPT[:100])
        assert distance(served, reference_logprobs(model, PROMPT[:100])) < 0.6 * distance(served, exact[:99])


def test_the_weights_are_counted_at_their_new_size(wide):
    layers = sum(w.numel() for name, w in tiny_model(**WIDE).named_parameters() if "proj" in name)
    with serve(wide[0], "--quantize", "q4_k") as server:
        [worker] = topology(server)["attention_workers"]
        assert worker["weight_bytes"] == layers // 256 * 144 + 2 * 300 * 210 + 5 * 256 * 4


def test_a_quantized_file_changes_only_to_fewer_bits(tmp_path):
    path = tmp_path / "model.gguf"
    write_gguf(path, tiny_model(), [gguf.GGMLQuantizationType.Q8_0])
    with serve(path) as server:
        stored = answers(server, [PROMPT])
    with serve(path, "--quantize", "fp8") as server:
        assert "--quantize fp8 changes nothing" in server.log()
        assert answers(server, [PROMPT]) == stored
    with serve(path, "--quantize", "q4_0") as server:
        assert "quantized already" in server.log()
        assert answers(server, [PROMPT]) != stored


def test_a_weight_that_is_not_finite_is_named(tmp_path):
    file = write_checkpoint(tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][41, 3] = float("nan")
    safetensors.torch.save_file(tensors, file)
    assert "row 41 of model.layers.1.mlp.up_proj.weight" in failed_start(tmp_path, "--quantize", "q4_0")


@pytest.mark.parametrize(
    "flags",
    [["--quantize", "nvfp4"], ["--kv-cache-dtype", "FP8_e4m3"], ["--kv-cache-dtype", "q8_0"]],
    ids=" ".join,
)
def test_local_and_joined_workers_give_the_bits_of_one_process(tmp_path, flags):
    folder = write_checkpoint(tmp_path, "granitemoe")
    prompts = [PROMPT[:150], [5]]
    with serve(folder) as server:
        plain = answers(server, prompts)
    with serve(folder, *flags) as server:
        expected = answers(server, prompts)
    assert expected != plain
    with serve(folder, *flags, *split(1, 2)) as server:
        assert answers(server, prompts) == expected
    with (
        serve(folder, *flags, *split(0, 0), "--cluster-listen", "127.0.0.1:0", env=WITH_SECRET) as server,
        Joined(server, "--role", "attention"),
        Joined(server),
    ):
        wait_for_workers(server, 1, 1)
        assert answers(server, prompts) == expected


def test_an_8_bit_cache_holds_a_longer_context(tmp_path):
    folder = write_checkpoint(tmp_path, head_dim=32)
    for name, pages in [("bfloat16", 17), ("q8_0", 32)]:
        with serve(folder, "--kv-cache-memory", "544K", "--kv-cache-dtype", name) as server:
            assert server.request("/v1/models").json()["data"][0]["max_model_len"] == 64 * pages

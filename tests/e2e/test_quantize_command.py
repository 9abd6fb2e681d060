"""`cleave quantize`: transformers reads what it writes, the report is true, and a failure leaves nothing."""

import json
import resource
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from loopback import cleave
from server import BINARY, environment, serve, wait_until
from tiny_gguf import write_gguf
from tiny_models import (
    random_prompt,
    reference_logprobs,
    served_logprobs,
    tiny_model,
    tiny_tokenizer,
    write_checkpoint,
)

FORMATS = ["fp8", "mxfp8", "nvfp4"]
PROMPT = random_prompt(150)
TEXT = "The otters ask about the weather,\nand the river answers in kind: ça va.\n" * 6


def run(model, output, *flags, name="fp8"):
    return cleave("quantize", model, "--format", name, "--output", output, "--threads", 2, *flags)


def quantize(model, output, *flags, name="fp8"):
    result = run(model, output, "--json", *flags, name=name)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def load(folder, dtype=torch.float32, **options):
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, experts_implementation="eager", output_loading_info=True, **options
    )
    assert not loading["missing_keys"] and not loading["unexpected_keys"]
    return model


def load_dequantized(folder):
    # NVFP4 experts come in BF16, whatever is asked for.
    return load(folder, quantization_config=transformers.CompressedTensorsConfig(dequantize=True)).float()


def tensors_of(folder):
    files = folder.glob("*.safetensors")
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file).items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def typical(first, second):
    """Unlike a mean, it is not moved by the few tokens for which a near tie between experts flips."""
    return np.median(np.abs(first - second))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("tiny"), dtype=torch.bfloat16)


MODELS = {
    "tied, with biases": ("qwen2", {"tie_word_embeddings": True}),
    "dense and expert layers": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "experts saved in one tensor": ("mixtral", {"save": {"save_original_format": False}}),
    "stacked experts": ("granitemoe", {}),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("family", "settings"), MODELS.values(), ids=MODELS)
def test_transformers_and_cleave_read_the_same_model(tmp_path, family, settings, name):
    original = write_checkpoint(tmp_path / "original", family, dtype=torch.bfloat16, **settings)
    output = tmp_path / "output"
    report = quantize(original, output, "--tokens", 0, name=name)
    exact = reference_logprobs(load(original), PROMPT)
    expected = reference_logprobs(load_dequantized(output), PROMPT)
    loss = typical(expected, exact)
    assert 0.01 < loss < (0.45 if name == "nvfp4" else 0.15)
    assert typical(reference_logprobs(load(output, torch.bfloat16), PROMPT), expected) < 0.05
    with serve(output, "--kernels", "ref") as server:
        assert typical(served_logprobs(server, PROMPT), expected) < min(0.02, loss / 2)

    tensors = tensors_of(output)
    assert report["bytes"] == sum(tensor.nbytes for tensor in tensors.values()) < report["original_bytes"]
    if family in ("qwen3_moe", "mixtral"):
        kinds = {tensor.dtype for key, tensor in tensors.items() if "experts" in key and "scale" not in key}
        assert kinds == {torch.uint8 if name == "nvfp4" else torch.float8_e4m3fn}


def rounded_by_the_package(weight, scheme):
    args = scheme.weights
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    overall = generate_gparam(weight.min(), weight.max()) if args.strategy == "tensor_group" else None
    scale, zero = calculate_qparams(groups.amin(-1), groups.amax(-1), args, global_scale=overall)
    return fake_quantize(weight, scale, zero, args, global_scale=overall)


@pytest.mark.parametrize("name", FORMATS)
def test_the_error_is_no_larger_than_the_packages(tmp_path, name):
    original = write_checkpoint(tmp_path / "original", hidden_size=288, intermediate_size=160, head_dim=16)
    quantize(original, tmp_path / "output", "--tokens", 0, name=name)
    config = json.loads((tmp_path / "output/config.json").read_text())["quantization_config"]
    scheme = QuantizationConfig.model_validate(config).config_groups["group_0"]
    written = tensors_of(tmp_path / "output")
    ours = theirs = 0
    for key, weight in tensors_of(original).items():
        if not key.endswith("proj.weight"):
            assert torch.equal(written[key], weight)
            continue
        parts = {part.rpartition(".")[2]: tensor for part, tensor in written.items() if part.startswith(key)}
        decoded = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
        ours += (decoded.float() - weight).square().sum()
        theirs += (rounded_by_the_package(weight, scheme) - weight).square().sum()
    assert 0.5 * theirs < ours <= 1.001 * theirs
    if name == "nvfp4":
        # vLLM keeps one global scale for the matrices that it joins.
        for part, siblings in [("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"])]:
            keys = [f"model.layers.0.{part}.{sibling}_proj.weight_global_scale" for sibling in siblings]
            assert len({written[key].item() for key in keys}) == 1


def test_nvfp4_experts_of_a_real_models_size_lose_no_more_than_other_matrices(tmp_path):
    model = tiny_model("mixtral")
    experts = model.model.layers[0].mlp.experts
    experts.gate_up_proj *= 0.03
    experts.down_proj *= 0.03
    original = write_checkpoint(tmp_path / "original", "mixtral")
    model.save_pretrained(original)
    quantize(original, tmp_path / "output", "--tokens", 0, name="nvfp4")
    rows = torch.randn(1, 200, 64, generator=torch.Generator().manual_seed(0))
    layers = (each.model.layers[0] for each in (model, load_dequantized(tmp_path / "output")))
    exact, rounded = (layer.mlp(layer.post_attention_layernorm(rows)) for layer in layers)
    # Each of three matrices is off by 0.085, which makes 0.147.
    assert (rounded - exact).norm() < 0.2 * exact.norm()


def test_the_report_is_what_transformers_measures(tmp_path):
    original = write_checkpoint(tmp_path / "original")
    (tmp_path / "clean.txt").write_text(TEXT * 3, encoding="utf-8")
    (tmp_path / "windows.txt").write_text(TEXT * 3, encoding="utf-8-sig", newline="\r\n")
    clean, windows = (
        quantize(original, tmp_path / name, "--text", tmp_path / f"{name}.txt", "--tokens", 560, name="nvfp4")
        for name in ("clean", "windows")
    )
    assert clean == windows and clean["tokens"] == 560
    passages = torch.tensor(tiny_tokenizer().encode(TEXT * 3).ids[:560]).split(512)
    with torch.no_grad():
        p, q = (
            torch.cat([model(passage[None]).logits[0] for passage in passages]).log_softmax(-1)
            for model in (load(original), load_dequantized(tmp_path / "clean"))
        )
    assert clean["kl_divergence"] == pytest.approx((p.exp() * (p - q)).sum(-1).mean().item(), rel=0.1)
    agreement = (p.argmax(-1) == q.argmax(-1)).float().mean().item()
    assert clean["top1_agreement"] == pytest.approx(agreement, abs=0.05)


def test_a_run_repeats_exactly_with_any_threads_and_shards(tiny, tmp_path):
    (tmp_path / "empty").mkdir()
    first = quantize(tiny, tmp_path / "empty")
    assert first["tokens"] == 2048 and 0 < first["kl_divergence"] < 0.05 and 0.6 < first["top1_agreement"] < 1
    assert quantize(tiny, f"{tmp_path}/new/folder/", "--threads", 3) == first
    assert contents(tmp_path / "new/folder") == contents(tmp_path / "empty")
    for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
        assert contents(tmp_path / "empty")[name] == contents(tiny)[name]

    sharded = run(tiny, tmp_path / "sharded", "--max-shard-size", "40KB")
    assert f"Top-1 agreement  {first['top1_agreement']:.1%}" in sharded.stdout
    shards = list((tmp_path / "sharded").glob("model-*.safetensors"))
    assert len(shards) > 2
    assert all(sum(t.nbytes for t in safetensors.torch.load_file(file).values()) <= 40_000 for file in shards)
    whole, parts = (
        reference_logprobs(load_dequantized(tmp_path / name), PROMPT) for name in ("empty", "sharded")
    )
    assert np.array_equal(whole, parts)


def test_what_cannot_be_done_is_refused_and_nothing_is_written(tiny, tmp_path):
    done = tmp_path / "done"
    quantize(tiny, done, "--tokens", 0)
    before = contents(done)
    write_gguf(tmp_path / "model.gguf", tiny_model())
    odd = write_checkpoint(tmp_path / "odd", intermediate_size=72)
    broken = write_checkpoint(tmp_path / "broken")
    tensors = safetensors.torch.load((broken / "model.safetensors").read_bytes())
    tensors["model.layers.1.mlp.down_proj.weight"][7, 3] = float("inf")
    safetensors.torch.save_file(tensors, broken / "model.safetensors")
    (tmp_path / "latin1.txt").write_bytes(TEXT.encode("latin-1"))
    (tmp_path / "empty.txt").touch()
    listing = set(tmp_path.iterdir())
    new = tmp_path / "new"
    for result, cause in [
        (run(tiny, done), "exists already"),
        (run(tiny, done / "config.json"), "exists already"),
        (run(done, new), "quantized already"),
        (run(tmp_path / "model.gguf", new), "name the safetensors model"),
        (run(odd, new, name="nvfp4"), "rows of 72 values, and nvfp4 needs a multiple of 16"),
        (run(broken, new), "row 7 of model.layers.1.mlp.down_proj.weight: it holds the value inf"),
        (run(tiny, new, "--text", tmp_path / "latin1.txt"), "is not UTF-8"),
        (run(tiny, new, "--text", tmp_path / "empty.txt"), "is empty"),
        (run(tiny, new, "--text", tmp_path / "absent.txt"), "cannot read"),
        (run(tiny, new, name="q4_k"), "use one of: fp8, mxfp8, nvfp4"),
        (cleave("quantize", tiny, "--output", new), "--format is required"),
    ]:
        assert result.returncode in (1, 2) and cause in result.stderr
    assert set(tmp_path.iterdir()) == listing and contents(done) == before
    assert quantize(odd, new, "--tokens", 64)["kl_divergence"] < 0.05


def start(model, output, **options):
    command = [BINARY, "quantize", model, "--format", "fp8", "--output", output, "--threads", "1"]
    return subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True, **options)


def test_a_write_that_fails_leaves_nothing(tiny, tmp_path):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    process = start(tiny, tmp_path / "output", preexec_fn=limit_file_size)
    assert "output/model.safetensors: File too large" in process.communicate()[1]
    assert process.returncode == 1 and not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def endless(tmp_path_factory):
    """Gigabytes of zeros that take no room, and far longer to quantize than a signal takes to come."""
    folder = write_checkpoint(tmp_path_factory.mktemp("endless"))
    config = transformers.AutoConfig.from_pretrained(folder, intermediate_size=1 << 17, num_hidden_layers=32)
    config.save_pretrained(folder)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, weight in weights.items():
        header[name] = {
            "dtype": "BF16",
            "shape": weight.shape,
            "data_offsets": [end, end := end + 2 * weight.numel()],
        }
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return folder


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing(endless, tmp_path, number):
    # A shell makes its background jobs ignore SIGINT.
    process = start(
        endless, tmp_path / "new/output", preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )

    def is_writing_weights():
        assert process.poll() is None, process.stderr.read()
        written = Path(f"/proc/{process.pid}/io").read_text().split("wchar:")[1].split()[0]
        return int(written) > 1 << 20

    wait_until(is_writing_weights)
    process.send_signal(number)
    log = process.communicate()[1]
    assert process.returncode == -number and not list(tmp_path.iterdir()), log

import fcntl
import json
import os
import subprocess
import threading

import huggingface_hub
import pytest
from loopback import cleave, closed_port, command_environment
from mock_hub import REPOSITORY, mock_hub
from scripted_model import CONFIG, model_files, write_model
from server import BINARY, serve
from tiny_gguf import write_gguf
from tiny_models import tiny_model

WEIGHTS = "model.safetensors"
FOLDER = "models--acme--tiny"
CUT = 100_000


@pytest.fixture
def hub(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_")):
            monkeypatch.delenv(name)
    with mock_hub(model_files()) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url + "/")
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1,127.0.0.2")
        monkeypatch.chdir(tmp_path)
        yield running


@pytest.fixture
def cache(tmp_path):
    return tmp_path / ".cache/huggingface/hub"


def works(model=REPOSITORY, **env):
    """The log of a run in which the model answered."""
    result = cleave("chat", model, stdin="?\n", env=env)
    assert (result.returncode, result.stdout) == (0, "ok\n"), result.stderr
    return result.stderr


def fails(model=REPOSITORY, **env):
    result = cleave("chat", model, env=env)
    assert result.returncode == 1, result.stderr
    return result.stderr.splitlines()[-1]


def status(code, **headers):
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda exchange: exchange.reply(code, {"error": "scripted"}, named)


def sends(content):
    return lambda exchange: exchange.reply(200, content)


def breaks_off(content, then=lambda exchange: None):
    def fault(exchange):
        exchange.start(200, {"Content-Length": len(content)})
        exchange.wfile.write(content[:CUT])
        then(exchange)

    return fault


def offsets(hub):
    return [first for name, first in hub.downloads if name == WEIGHTS]


def partial_weights(hub, cache, content):
    path = cache / FOLDER / "blobs" / f"{hub.blob_name(WEIGHTS)}.incomplete"
    path.parent.mkdir(parents=True)
    path.write_bytes(content)


# Choosing files


@pytest.mark.parametrize("shards", [1, 3])
def test_downloads_only_what_is_needed_and_only_once(hub, shards):
    needed = model_files(shards) | {"additional_chat_templates/tool_use.jinja": b"{{ tools }}"}
    extras = [
        "README.md",
        "pytorch_model.bin",
        "consolidated.safetensors",
        "onnx/model.onnx",
        "tiny-Q8_0.gguf",
    ]
    hub.files = needed | {name: name.encode() for name in [*extras, "original/config.json", f"fp8/{WEIGHTS}"]}
    works()
    works()
    assert hub.downloaded() == sorted(needed)


@pytest.mark.parametrize(
    ("name", "settings", "supported"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A16_AWQ"}}, {"quant_algo": "NVFP4"}),
        ("quantize_config.json", {"bits": 3}, {"bits": 4}),
    ],
)
def test_quantization_beside_the_configuration_is_checked_before_the_weights(hub, name, settings, supported):
    hub.files[name] = json.dumps(settings).encode()
    assert name in fails()
    assert WEIGHTS not in hub.downloaded()
    hub.files[name] = json.dumps(supported).encode()
    works()


def test_weights_may_have_autogptqs_name(hub):
    hub.files["gptq_model-4bit-128g.safetensors"] = hub.files.pop(WEIGHTS)
    works()
    works(HF_HUB_OFFLINE="1")


GGUFS = [
    "tiny-BF16.gguf",
    "tiny-F16.gguf",
    "mmproj-tiny-F16.gguf",
    "tiny.Q4_0.gguf",
    "tiny.Q4_0_4_4.gguf",
    "tiny-q4_k_m.gguf",
    "tiny-q4_k_m-00001-of-00002.gguf",
    "tiny-q4_k_m-00002-of-00002.gguf",
    "tiny-Q5_K_M.gguf",
    "tiny-UD-Q5_K_M.gguf",
    "Q8_0/tiny one#-Q8_0-00001-of-00002.gguf",
    "Q8_0/tiny one#-Q8_0-00002-of-00002.gguf",
]


@pytest.mark.parametrize(
    ("files", "quant", "expected"),
    [
        (GGUFS, ":f16", ["tiny-F16.gguf"]),
        (GGUFS, ":Q4_0", ["tiny.Q4_0.gguf"]),
        (GGUFS, ":Q4_K_M", ["tiny-q4_k_m.gguf"]),
        (GGUFS, ":q8_0", GGUFS[-2:]),
        (GGUFS, ":ud-q5_k_m", ["tiny-UD-Q5_K_M.gguf"]),
        (GGUFS, ":tiny-Q5_K_M.gguf", ["tiny-Q5_K_M.gguf"]),
        (GGUFS, "", ["tiny-q4_k_m.gguf"]),
        (GGUFS[-4:], "", GGUFS[-2:]),
        (GGUFS[1:3], "", ["tiny-F16.gguf"]),
    ],
)
def test_picks_gguf_files(hub, cache, files, quant, expected):
    """These are no models, so the reader's complaint shows which file it was given."""
    hub.files = {name: name.encode() * 9 for name in files}
    opened = str(cache / FOLDER / "snapshots" / hub.commit / expected[0])
    assert opened in fails(REPOSITORY + quant)
    assert hub.downloaded() == expected
    assert opened in fails(REPOSITORY + quant, HF_HUB_OFFLINE=1)


def test_serves_a_split_gguf_model(hub, tmp_path):
    write_gguf(tmp_path / "tiny-F32.gguf", tiny_model(), tensors_per_part=11)
    hub.files = {f"F32/{part.name}": part.read_bytes() for part in tmp_path.glob("*.gguf")}
    with serve(f"{REPOSITORY}:f32") as server:
        reply = server.post("/v1/completions", prompt=[5, 6], max_tokens=3, ignore_eos=True)
    assert reply["usage"]["completion_tokens"] == 3
    assert len(hub.downloads) == len(hub.files) > 1


@pytest.mark.parametrize(
    ("files", "quant", "message"),
    [
        (GGUFS, ":Q4_K", "no GGUF model that matches Q4_K"),
        (GGUFS, ":Q5_K_M", "one of these: tiny-Q5_K_M, tiny-UD-Q5_K_M"),
        (GGUFS[:3], "", "one of these: tiny-BF16, tiny-F16"),
        (GGUFS[:-1], ":Q8_0", f"lacks the file {GGUFS[-1]}"),
        (["mmproj-F16.gguf"], ":F16", "has no GGUF file"),
        (["config.json", "pytorch_model.bin"], "", "has no weights that Cleave reads"),
        (["gptq_model-4bit-32g.safetensors", "gptq_model-4bit-64g.safetensors"], "", "several files of"),
        (["config.json", WEIGHTS], "", "lacks the file tokenizer.json"),
    ],
)
def test_says_what_a_repository_lacks(hub, files, quant, message):
    hub.files = dict.fromkeys(files, b"{}")
    assert message in fails(REPOSITORY + quant)
    assert hub.downloads == []


@pytest.mark.parametrize(
    "path",
    [
        "./acme/tiny",
        "/absent/tiny",
        "tiny",
        "a/b/c",
        "acme/tiny.gguf",
        "models/tiny",
        "../tiny",
        "acme/tiny:",
    ],
)
def test_a_mistyped_path_is_not_downloaded(hub, tmp_path, path):
    (tmp_path / "work/models").mkdir(parents=True)
    os.chdir("work")
    assert f"{path}: No such file or directory" in fails(path)
    assert hub.tokens == []


def test_a_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / REPOSITORY).mkdir(parents=True)
    write_model(tmp_path / REPOSITORY)
    works()
    assert hub.tokens == []


# Refusing before the weights


def test_an_unsupported_model_is_refused_first(hub):
    hub.files["config.json"] = json.dumps(
        CONFIG | {"model_type": "otter", "architectures": ["Otter"]}
    ).encode()
    assert "otter" in fails().lower()
    assert hub.downloaded() == ["config.json"]


def test_a_model_too_large_for_memory_is_refused_first(hub):
    hub.listed[WEIGHTS] = {"size": 1 << 46}
    assert "memory" in fails()
    assert hub.downloaded() == ["config.json"]


def test_a_download_too_large_for_the_disk_is_refused_first(hub):
    hub.listed["tokenizer.json"] = {"size": 1 << 46}
    assert "not enough disk space" in fails()
    assert hub.downloaded() == ["config.json"]


# The cache


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        ({"XDG_CACHE_HOME": "x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "h", "HF_HUB_CACHE": "c"}, "c"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
    ],
)
def test_variables_place_the_cache(hub, tmp_path, variables, folder):
    works(**variables)
    assert (tmp_path / folder / FOLDER / "refs/main").read_text() == hub.commit


def test_huggingface_hub_reads_our_cache(hub, cache):
    works()
    hub.downloads.clear()
    options = {"cache_dir": cache, "endpoint": hub.url, "token": False}
    for name, content in hub.files.items():
        with open(
            huggingface_hub.hf_hub_download(REPOSITORY, name, local_files_only=True, **options), "rb"
        ) as file:
            assert file.read() == content
    huggingface_hub.snapshot_download(REPOSITORY, **options)
    assert hub.downloads == []
    scanned = huggingface_hub.scan_cache_dir(cache)
    assert scanned.warnings == []
    assert scanned.size_on_disk == sum(map(len, hub.files.values()))


def test_we_read_the_cache_of_huggingface_hub(hub, cache):
    huggingface_hub.snapshot_download(REPOSITORY, cache_dir=cache, endpoint=hub.url, token=False)
    hub.downloads.clear()
    works(HF_HUB_OFFLINE="1")
    works()
    assert hub.downloads == []


def test_waits_for_the_lock_of_huggingface_hub(hub, cache):
    lock = cache / ".locks" / FOLDER / f"{hub.blob_name(WEIGHTS)}.lock"
    lock.parent.mkdir(parents=True)
    with huggingface_hub.utils.WeakFileLock(lock):
        process = subprocess.Popen(
            [BINARY, "chat", REPOSITORY],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=command_environment(),
        )
        assert any(b"waiting for another process" in line for line in process.stderr)
        (cache / FOLDER / "blobs" / hub.blob_name(WEIGHTS)).write_bytes(hub.files[WEIGHTS])
    process.communicate()
    assert process.returncode == 0
    assert offsets(hub) == []


def test_holds_the_lock_while_downloading(hub, cache):
    held = threading.Event()

    def probe(exchange):
        with open(cache / ".locks" / FOLDER / f"{hub.blob_name(WEIGHTS)}.lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                held.set()
        exchange.reply(200, hub.files[WEIGHTS])

    hub.faults[WEIGHTS] = [probe]
    works()
    assert held.is_set()


def test_a_new_revision_downloads_what_changed(hub, cache):
    works()
    hub.downloads.clear()
    hub.files["chat_template.jinja"] += b"{# revised #}"
    works()
    assert hub.downloaded() == ["chat_template.jinja"]
    assert (cache / FOLDER / "refs/main").read_text() == hub.commit


def test_a_failed_update_leaves_the_old_revision_in_use(hub):
    works()
    hub.files = model_files(shards=2)
    hub.faults["model-00002-of-00002.safetensors"] = [status(403)]
    assert "using the cached copy" in works()
    works(HF_HUB_OFFLINE="1")


def test_a_new_revision_keeps_other_quantizations_usable(hub):
    hub.files = {name: name.encode() * 9 for name in GGUFS}
    fails(f"{REPOSITORY}:F16")
    hub.files["README.md"] = b"news"
    fails(f"{REPOSITORY}:BF16")
    assert f"{hub.commit}/tiny-F16.gguf" in fails(f"{REPOSITORY}:F16", HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, CUT)])
def test_a_damaged_cache_is_mended(hub, cache, damage):
    works()
    damage(cache / FOLDER / "blobs" / hub.blob_name(WEIGHTS))
    works()
    assert offsets(hub) == [0, 0]


def test_a_cache_that_cannot_be_written_is_named(hub, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write file/hub" in fails(HF_HOME="file")


# Without the hub


@pytest.mark.parametrize("value", ["1", "True", "YES"])
def test_offline_mode_makes_no_request(hub, value):
    assert "HF_HUB_OFFLINE" in fails(HF_HUB_OFFLINE=value)
    assert hub.tokens == []
    works(HF_HUB_OFFLINE="0")
    hub.tokens.clear()
    works(HF_HUB_OFFLINE=value)
    assert hub.tokens == []


def test_offline_mode_names_a_missing_shard(hub, cache):
    hub.files = model_files(shards=2)
    works()
    (cache / FOLDER / "snapshots" / hub.commit / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors" in fails(HF_HUB_OFFLINE="1")


@pytest.mark.parametrize("fault", [status(503), sends(b"<html>Sign in"), lambda exchange: exchange.stall()])
def test_a_cached_model_starts_after_one_try(hub, fault):
    works()
    hub.tokens.clear()
    hub.faults["api"] = [fault]
    assert "using the cached copy" in works(HF_HUB_DOWNLOAD_TIMEOUT=100_000)
    assert len(hub.tokens) == 1


def test_an_unreachable_hub(hub):
    with closed_port() as url:
        assert f"cannot get {REPOSITORY} from {url}" in fails(HF_ENDPOINT=url)
        works()
        works(HF_ENDPOINT=url)


# Resuming and checking


def test_retries_passing_faults(hub):
    hub.faults["api"] = [status(429, Retry_After=0)]
    hub.faults[WEIGHTS] = [status(503), breaks_off(hub.files[WEIGHTS])]
    works()
    assert offsets(hub) == [0, 0, CUT]


def test_resumes_after_a_stall(hub):
    hub.faults[WEIGHTS] = [breaks_off(hub.files[WEIGHTS], then=lambda exchange: exchange.stall())]
    assert "sent nothing for 1 s" in works(HF_HUB_DOWNLOAD_TIMEOUT=1)
    assert offsets(hub)[-1] == CUT


def test_resumes_in_a_later_run(hub):
    hub.faults[WEIGHTS] = [breaks_off(hub.files[WEIGHTS]), status(403)]
    assert "HTTP 403" in fails()
    assert "HF_HUB_OFFLINE" in fails(HF_HUB_OFFLINE="1")
    works()
    assert offsets(hub) == [0, CUT, CUT]


def test_a_server_may_ignore_the_range(hub, cache):
    partial_weights(hub, cache, hub.files[WEIGHTS][:CUT])
    hub.faults[WEIGHTS] = [sends(hub.files[WEIGHTS])]
    works()
    assert offsets(hub) == [CUT]


@pytest.mark.parametrize(("size", "expected"), [(CUT, [CUT, 0]), (100 * CUT, [0])])
def test_a_damaged_part_is_downloaded_again(hub, cache, size, expected):
    partial_weights(hub, cache, b"x" * size)
    works()
    assert offsets(hub) == expected


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json"])
@pytest.mark.parametrize(("tail", "message"), [(b"#", "does not match its checksum"), (b"##", "is longer")])
def test_wrong_bytes_are_not_kept(hub, cache, name, tail, message):
    hub.faults[name] = [sends(hub.files[name][:-1] + tail)]
    assert f"{name} of {REPOSITORY} {message}" in fails()
    assert not (cache / FOLDER / "blobs" / hub.blob_name(name)).exists()
    works()


# Access


@pytest.mark.parametrize("storage_host", ["127.0.0.1", "127.0.0.2"])
def test_the_token_goes_to_the_hub_alone(hub, storage_host):
    with mock_hub(hub.files, storage_host) as other:
        log = works(HF_ENDPOINT=other.url, HF_TOKEN="hf_secret", CLEAVE_LOG_LEVEL="debug")
    assert set(other.tokens) == {(other.url, "Bearer hf_secret"), (other.storage_url, None)}
    assert "hf_secret" not in log


def test_the_token_does_not_follow_a_next_page_link(hub):
    link = f'<{hub.storage_url}/api/models/{REPOSITORY}/tree/{hub.commit}?recursive=true>; rel="next"'
    hub.faults["api"] = [sends({"sha": hub.commit}), lambda exchange: exchange.reply(200, [], {"Link": link})]
    works(HF_TOKEN="hf_secret")
    assert (hub.storage_url, "Bearer hf_secret") not in hub.tokens


def test_the_token_file(hub, cache):
    cache.mkdir(parents=True)
    (cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_saved\r\n")
    works()
    works(HF_TOKEN="hf_given")
    assert [hub.tokens[0][1], hub.tokens[-1][1]] == ["Bearer hf_saved", "Bearer hf_given"]


@pytest.mark.parametrize(
    ("where", "fault", "token", "message"),
    [
        ("api", status(401), "", "was not found"),
        ("api", status(404, X_Error_Code="RepoNotFound"), "hf_a", "that your token may read it"),
        ("api", status(401), "hf_a", "rejected the token"),
        ("config.json", status(401, X_Error_Code="GatedRepo"), "", "is gated"),
        ("config.json", status(403, X_Error_Code="GatedRepo"), "hf_a", "is gated"),
        ("api", sends(b"<html>"), "", "cannot list"),
        ("api", sends([]), "", "cannot list"),
    ],
)
def test_refusals_are_explained_and_not_retried(hub, where, fault, token, message):
    hub.faults[where] = [fault]
    assert message in fails(HF_TOKEN=token)


def test_masked_checksums_mean_a_gate(hub):
    hub.info["gated"] = "manual"
    hub.listed[WEIGHTS] = {"oid": "*" * 64}
    assert "is gated" in fails()


@pytest.mark.parametrize(
    ("variable", "value"), [("HF_ENDPOINT", "127.0.0.1:0"), ("HF_HUB_DOWNLOAD_TIMEOUT", "soon")]
)
def test_a_bad_variable_is_named(hub, variable, value):
    assert variable in fails(**{variable: value})


# Names from the hub stay inside the cache


@pytest.mark.parametrize(
    "name", ["../../../../../../out-Q8_0.gguf", "{}/out-Q8_0.gguf", "a/../../out-Q8_0.gguf"]
)
def test_a_file_name_cannot_escape(hub, tmp_path, name):
    hub.files = {name.format(tmp_path): b"x"}
    assert "has no weights" in fails()
    assert list(tmp_path.iterdir()) == []


def test_an_index_cannot_escape(hub, tmp_path):
    outside = "../../../../../../out.safetensors"
    hub.files[outside] = hub.files.pop(WEIGHTS)
    hub.files["model.safetensors.index.json"] = json.dumps({"weight_map": {"a": outside}}).encode()
    fails()
    assert hub.downloaded() == ["model.safetensors.index.json"]
    assert list(tmp_path.rglob("out*")) == []


def test_a_hash_cannot_escape(hub, tmp_path):
    hub.listed[WEIGHTS] = {"oid": "../../../../../out".ljust(64, "t")}
    assert "is not a hash" in fails()
    hub.listed.clear()
    hub.info["sha"] = "../../../../../out".ljust(40, "t")
    assert "is not a hash" in fails()
    assert list(tmp_path.iterdir()) == []

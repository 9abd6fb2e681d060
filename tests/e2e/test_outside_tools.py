"""Evaluation and benchmark tools, unchanged. Each is skipped unless its program is on PATH."""

import json
import shutil
import subprocess

import pytest
from server import SMALL_MODEL, environment

CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}


def find(program):
    if not (path := shutil.which(program)):
        pytest.skip(f"{program} is not on PATH: `make clients` installs it and runs this test")
    return path


def run(command, folder):
    settings = environment({"HF_DATASETS_CACHE": folder, "HF_DATASETS_OFFLINE": 1, "no_proxy": "127.0.0.1"})
    done = subprocess.run(command, cwd=folder, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def test_lm_eval_scores_and_generates(server, tmp_path):
    lm_eval = find("lm-eval")
    rows = [
        {"country": country, "city": city, "label": i} for i, (country, city) in enumerate(CAPITALS.items())
    ]
    (tmp_path / "capitals.json").write_text(json.dumps(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "capitals.json")}},
        "test_split": "test",
        "doc_to_text": "The capital of Spain is Madrid. The capital of {{country}} is",
    }
    accuracy = {"metric_list": [{"metric": "acc"}]}
    tasks = {
        "choose": {
            "output_type": "multiple_choice",
            "doc_to_choice": list(CAPITALS.values()),
            "doc_to_target": "label",
        }
        | accuracy,
        "greedy": {"output_type": "loglikelihood", "doc_to_target": " {{city}}"} | accuracy,
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 8},
            "metric_list": [{"metric": "exact_match"}],
        },
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))

    model = f"model=any,base_url={server.url}/v1/completions,tokenizer_backend=remote"
    options = ["--tasks", ",".join(tasks), "--include_path", ".", "--batch_size", "4", "--output_path", "out"]
    run([lm_eval, "--model", "local-completions", "--model_args", model, *options], tmp_path)

    (report,) = tmp_path.glob("out/**/results*.json")
    results = json.loads(report.read_text())["results"]
    assert results["choose"]["acc,none"] == results["greedy"]["acc,none"] == 1
    assert results["write"]["exact_match,none"] == 1


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_guidellm_measures_every_request(server, tmp_path, route):
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=8",
    }
    before = server.metric("generation_tokens_total")
    run([find("guidellm"), "run", *(part for pair in options.items() for part in pair)], tmp_path)

    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    assert benchmark["config"]["backend"]["model"] == SMALL_MODEL
    assert benchmark["requests"]["errored"] == []
    assert server.metric("generation_tokens_total") - before == 4 * 8
    # On a busy machine guidellm 0.8.1 can stop before it has recorded its last result.
    assert [request["output_tokens"] for request in benchmark["requests"]["successful"]] in ([8] * 3, [8] * 4)
    assert all(request["time_to_first_token_ms"] > 0 for request in benchmark["requests"]["successful"])

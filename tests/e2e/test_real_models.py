"""Published models, against transformers in float32."""

import pytest
import tokenizers
import transformers
from gguf import GGMLQuantizationType as Type
from server import DENSE_MODEL, EXPERT_MODEL, SMALL_MODEL, serve
from tiny_gguf import Vocabulary, write_gguf
from tiny_models import load_reference, reference_logprobs, served_logprobs

TEXT = """\
The ferry left the island at 6:40, twenty minutes late, because a crate of lemons had burst on the ramp.
Marta counted the passengers twice and got 57 both times. By the time the mainland came into view, the fog
had lifted, and the children at the rail were arguing about whether seals can sleep under water.

They can: a seal slows its heart, drifts for a few minutes, and comes up to breathe without fully waking.

def mean(values):
    if not values:
        raise ValueError("no values")
    return sum(values) / len(values)

Question: A train covers 180 km in 2.5 hours. What is its average speed?
Answer: 180 / 2.5 = 72, so its average speed is 72 km/h.

La bibliothèque ferme à dix-huit heures, sauf le jeudi.
"""


@pytest.mark.parametrize("model", [DENSE_MODEL, EXPERT_MODEL])
def test_prompt_logprobs(model, record_property):
    prompt = tokenizers.Tokenizer.from_pretrained(model).encode(TEXT).ids
    with serve(model) as server:
        assert server.post("/tokenize", prompt=TEXT)["tokens"] == prompt
        served = served_logprobs(server, prompt)
    difference = float(abs(served - reference_logprobs(load_reference(model), prompt)).mean())
    record_property("mean_difference", difference)
    assert difference < 0.05


def test_a_quantized_gguf_file_streams_an_answer(tmp_path):
    reference = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    vocabulary = Vocabulary(
        reference.backend_tokenizer, "smollm", reference.eos_token_id, reference.chat_template
    )
    model = load_reference(SMALL_MODEL).requires_grad_(False)
    path = write_gguf(tmp_path / "model.gguf", model, (Type.Q8_0,), vocabulary=vocabulary)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serve(path) as server, server.client() as client:
        prompt = reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert server.post("/tokenize", messages=messages)["tokens"] == prompt
        stream = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=12, stream=True
        )
        pieces = [chunk.choices[0].delta.content or "" for chunk in stream]
    assert len(pieces) > 5
    assert "".join(pieces).startswith("The capital of France is Paris")

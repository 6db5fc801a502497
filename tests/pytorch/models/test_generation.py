"""Generating text with a cache of keys and values, and pretrained models from Hugging Face as they are."""

import copy

import pytest
import torch
import zoo
from training import moved

STRATEGIES = {
    "greedy": {},
    "beams": {"num_beams": 3, "no_repeat_ngram_size": 2},
    "static cache": {"cache_implementation": "static", "disable_compile": True},
    "penalty": {"repetition_penalty": 1.3},
}
SAMPLING = {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9}
LANGUAGE_MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]


def generated(model, prompt, count, **strategy):
    torch.manual_seed(0)
    prompt = moved(prompt, model.device)
    return model.generate(**prompt, max_new_tokens=count, min_new_tokens=count, pad_token_id=0, **strategy).tolist()


def assert_generates_as_on_the_cpu(model, prompt, device, strategies, count):
    on_device = copy.deepcopy(model).to(device)
    for strategy in strategies:
        strategy = {"do_sample": False} | STRATEGIES[strategy]
        assert generated(on_device, prompt, count, **strategy) == generated(model, prompt, count, **strategy)
    sampled = generated(on_device, prompt, count, **SAMPLING)
    assert sampled == generated(on_device, prompt, count, **SAMPLING)
    assert sampled != generated(model, prompt, count, do_sample=False)


@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.quick), "gpt2", "gemma2", "mixtral", "t5"])
def test_small_models(device, name):
    model, batch, _ = zoo.task(name)
    model.config.output_router_logits = False
    prompt = {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"].flip(1)}
    assert_generates_as_on_the_cpu(model.eval(), prompt, device, STRATEGIES, count=4)


@pytest.mark.large
@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_pretrained_language_models(device, name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(name)("The quickest way to learn a language is", return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    assert_generates_as_on_the_cpu(model, prompt, device, ["greedy", "beams"], count=10)


@pytest.mark.large
def test_pretrained_sentence_encoder(device):
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    batch = AutoTokenizer.from_pretrained(name)(["A short one.", "This sentence is rather longer."], padding=True)
    batch = batch.convert_to_tensors("pt")
    model = AutoModel.from_pretrained(name)
    with torch.no_grad():
        expected = model(**batch).last_hidden_state
        actual = model.to(device)(**moved(batch, device)).last_hidden_state
    torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.large
def test_pretrained_image_classifier(device):
    import timm

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    images = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model(images)
        torch.testing.assert_close(model.to(device)(images.to(device)).cpu(), expected, rtol=1e-4, atol=1e-4)

"""Real models with `tilery.torch.accelerate`, beside eager PyTorch in one run. It downloads them by name."""

import argparse
import copy
import functools
import os
import subprocess
import sys
import tempfile
import timeit
from pydoc_data.topics import topics

import torch
import transformers
from timing import best_times

import tilery

SMOL, GPT2, VIT = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2", "google/vit-base-patch16-224"
TEXT = " ".join(topics["execmodel"].split())  # English prose that every Python has
PROMPT_TOKENS, SCORED_TOKENS = 128, 1024
COLD = f"""
import time, torch, transformers, tilery
model = transformers.AutoModelForCausalLM.from_pretrained("{SMOL}", dtype=torch.bfloat16)
start = time.perf_counter()
with torch.no_grad():
    tilery.torch.accelerate(model, quiet=True)(torch.arange(32)[None])
print(time.perf_counter() - start)
"""


def variants(model, *formats):
    made = {format or "packed": tilery.torch.accelerate(copy.deepcopy(model), format, quiet=True) for format in formats}
    return {"eager": model, **made}


def race(label, models, call):
    calls = {name: call(model) for name, model in models.items()}
    times = best_times(calls, rounds=3, seconds=0.25, drop_slow=False)
    for name, seconds in times.items():
        print(f"{label:22}{name:8}{seconds * 1e3:9.1f} ms {times['eager'] / seconds:6.2f}x")


def language_model(name, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    return model, transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids


@functools.cache
def _zeros(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def decode():
    model, tokens = language_model(SMOL, torch.bfloat16)
    models = variants(model, None, "int8", "mxfp4")

    def step(model):
        cache = transformers.DynamicCache()
        model(tokens[:, :32], cache=cache)
        return lambda: (model(tokens[:, 32:33], cache=cache), cache.crop(-1))

    race("SmolLM2 bf16 token", models, step)
    # With linear layers that only hand back a stored result, what remains is the rest of the model.
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.forward = lambda x, n=layer.out_features: _zeros(*x.shape[:-1], n)
    rest = best_times({"rest": step(model)}, seconds=0.25)["rest"]
    print(f"SmolLM2 bf16 token    without its linear layers {rest * 1e3:.1f} ms")


def quality():
    model, tokens = language_model(SMOL, torch.bfloat16)
    models, short, long = variants(model, None, "int8", "mxfp4"), tokens[:, :32], tokens[:, :SCORED_TOKENS]
    exact = copy.deepcopy(model).float()(short).logits
    for name, each in models.items():
        error = (each(short).logits - exact).square().mean().sqrt()
        # Eager bf16 takes minutes for this many tokens on a CPU without bf16 instructions.
        perplexity = "" if name == "eager" else f", perplexity {each(long, labels=long).loss.exp():.2f}"
        print(f"SmolLM2 bf16 {name:8}logits' RMS error against float32 {error:.4f}{perplexity}")


def prompt():
    for label, name in (("SmolLM2", SMOL), ("GPT-2", GPT2)):
        for type, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
            model, tokens = language_model(name, dtype)
            # Eager Conv1D in bf16 is slow enough to need a shorter prompt.
            tokens = tokens[:, : 16 if (name, type) == (GPT2, "bf16") else PROMPT_TOKENS]
            race(f"{label} {type} {tokens.numel()}", variants(model, None), lambda each, x=tokens: lambda: each(x))


def vision():
    for type, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        model = transformers.AutoModelForImageClassification.from_pretrained(VIT, dtype=dtype)
        image = torch.randn(1, 3, 224, 224, dtype=dtype)
        race(f"ViT {type}", variants(model, None), lambda each, x=image: lambda: each(x))


def overhead():
    layers, x = variants(torch.nn.Linear(16, 16), None), torch.ones(1, 16)
    for name, layer in layers.items():
        seconds = min(timeit.repeat(lambda layer=layer: layer(x), number=2000, repeat=15)) / 2000
        print(f"Linear(16, 16) {name:8}{seconds * 1e6:.1f} us")
    with tempfile.TemporaryDirectory() as cache:
        seconds = subprocess.check_output([sys.executable, "-c", COLD], env={**os.environ, "TILERY_CACHE_DIR": cache})
    print(f"accelerate and the first token, with an empty cache: {float(seconds):.1f} s")


def main():
    parts = {each.__name__: each for each in (decode, quality, prompt, vision, overhead)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with torch.inference_mode():
        for name in parser.parse_args().parts:
            parts[name]()


if __name__ == "__main__":
    main()

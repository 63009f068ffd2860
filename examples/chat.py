"""Ask a small language model a question, with its linear layers on Tilery. Needs torch and transformers.

python examples/chat.py "Why is the sky blue?" [int8 | mxfp4 | ...]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

import tilery

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def main(question="Why is the sky blue?", weights=None):
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = tilery.torch.accelerate(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16), weights)
    messages = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    model.generate(**prompt, max_new_tokens=80, streamer=streamer)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""`epmoe generate`"""

import argparse
import sys
from typing import Any

import torch
from torch import Tensor

from epmoe import ExpertGroup
from epmoe.checkpoints.files import Files
from epmoe.cli.ranks import positive
from epmoe.comm.choice import TRANSPORTS
from epmoe.comm.ranks import Ranks
from epmoe.formats import FAMILIES

SUMMARY = "Generate text with a transformers model whose experts are spread over the ranks."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint folder or hub id")
    add("--prompt", action="append", required=True, help="repeat it to give each rank its own")
    add("--family", choices=FAMILIES, help="default: the checkpoint's own")
    add("--max-new-tokens", type=positive, default=64, help="for each prompt (default: 64)")
    add("--raw", action="store_true", help="continue the prompt, without the chat template")
    add("--transport", choices=TRANSPORTS, default="auto")


def run(options: argparse.Namespace, device: torch.device) -> int:
    """Rank r takes prompts r, r + R and so on, one at a time. Decoding is greedy."""
    from epmoe.integrations.transformers import in_step, load  # an optional dependency

    ranks = Ranks(None)
    tokenizer, prompts = ranks.together(lambda: _tokenize(options, ranks.rank))
    longest = max(map(len, prompts))
    with ExpertGroup(ranks, longest, transport=options.transport, device=device) as group:
        model = ranks.together(lambda: load(options.model, options.family, group))
        with in_step(model):
            mine = [
                _continuation(model, prompt.to(device), options.max_new_tokens)
                for prompt in prompts[ranks.rank :: ranks.size]
            ]
        group.check()
        answers = ranks.gather(mine)
    if ranks.rank == 0:
        for number, prompt in enumerate(options.prompt):
            turn, rank = divmod(number, ranks.size)
            text = tokenizer.decode(
                answers[rank][turn], skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            print(f"> {prompt}\n{text}\n" if len(prompts) > 1 else text, flush=True)
    return 0


def _tokenize(options: argparse.Namespace, rank: int) -> tuple[Any, list[Tensor]]:
    import transformers

    from epmoe.integrations.transformers import configs

    if rank or not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    tokenizer = configs.tokenizer(Files(options.model))
    prompts = []
    for prompt in options.prompt:
        if tokenizer.chat_template and not options.raw:
            chat = [{"role": "user", "content": prompt}]
            try:
                encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
            except Exception as error:  # a template may raise anything
                raise ValueError(
                    f"the chat template of {options.model} fails ({error}); pass --raw"
                ) from error
        else:
            encoded = tokenizer(prompt)
        if not encoded["input_ids"]:
            raise ValueError(
                f"the prompt {prompt!r} has no tokens; pass some text, and check that "
                f"{options.model} has its tokenizer's files"
            )
        prompts.append(torch.tensor(encoded["input_ids"]))
    return tokenizer, prompts


def _continuation(model: Any, prompt: Tensor, most: int) -> list[int]:
    ids = prompt[None]
    settings = {"max_new_tokens": most, "do_sample": False, "num_beams": 1, "use_cache": True}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **settings)
    return output[0, len(prompt) :].tolist()

"""A model's perplexity with its experts in each family, and its KL divergence from bf16 experts."""

import argparse
import gc
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from epmoe.cli.timing import machine
from epmoe.formats import FAMILIES
from epmoe.integrations.transformers import load
from epmoe.kernels.launch import resolve_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a checkpoint folder or hub id")
    parser.add_argument("text", type=Path, help="a UTF-8 file of prose")
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=list(FAMILIES))
    parser.add_argument("--context", type=int, default=1024, help="tokens predicted in a window")
    parser.add_argument("--windows", type=int, default=4, help="at most this many")
    parser.add_argument("--device", help="default: the GPU if there is one")
    options = parser.parse_args()
    if min(options.context, options.windows) < 1:
        parser.error("--context and --windows must be positive")

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model, trust_remote_code=False)
    ids = torch.tensor(tokenizer(options.text.read_text(encoding="utf-8"))["input_ids"])
    if len(ids) <= options.context:
        parser.error(f"{options.text} has {len(ids)} tokens; pass more text or a smaller --context")
    windows = ids.unfold(0, options.context + 1, options.context)[: options.windows]

    device, baseline = resolve_device(options.device), []
    print(f"{options.model}, {len(windows)} x {options.context} tokens of {options.text.name}")
    print(f"{machine(device)}, transformers {transformers.__version__}\n")
    print("| family | perplexity | KL from bf16 |", "|---|--:|--:|", sep="\n", flush=True)
    for family in dict.fromkeys(["bf16", *options.families]):
        # Only the experts round. On some CPUs, torch is also far slower in bf16.
        model = load(options.model, family, device=device, dtype=torch.float32)
        scores = []
        for number, window in enumerate(windows.to(model.device)):
            logits = _logits(model, window[:-1])
            if family == "bf16":
                baseline.append(logits.cpu())
            scores.append(_scores(logits, baseline[number].to(logits.device), window[1:]))
        loss, divergence = torch.stack(scores).mean(0)
        print(f"| `{family}` | {loss.exp():.3f} | {divergence:.4f} |", flush=True)
        del model
        gc.collect()


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(ids[None], use_cache=False).logits[0]


def _scores(logits: Tensor, baseline: Tensor, targets: Tensor) -> Tensor:
    """The mean negative log-likelihood and the mean KL(baseline || logits), in nats."""
    got, want = logits.float().log_softmax(-1), baseline.float().log_softmax(-1)
    divergence = (want.exp() * (want - got)).sum(-1).mean()
    return torch.stack([torch.nn.functional.nll_loss(got, targets), divergence])


if __name__ == "__main__":
    main()

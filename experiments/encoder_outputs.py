"""Record what Hugging Face's Transformers computes, for the tests to hold our Flax encoders to.

python experiments/encoder_outputs.py --out tests/fixtures/encoders

It needs torch and transformers, and not this package. It writes a tiny random checkpoint of each
architecture, and the first outputs of those and of the public models that the records use.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

TEXTS = ["a stirring, funny and finally transporting film", "Dull.", "naïve " * 40]
_TINY = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
_KEPT = 8


def tiny(folder: Path, model: Any) -> Path:
    with torch.no_grad():
        for weights in model.parameters():
            weights.normal_(0, 0.5)
    model.save_pretrained(folder)
    return folder


def of_images(checkpoint: str | Path, size: int) -> dict[str, Any]:
    pixels = np.random.default_rng(0).uniform(size=(2, size, size, 3))
    standard = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = transformers.AutoModel.from_pretrained(checkpoint).eval()
    outputs = model(torch.tensor(standard, dtype=torch.float32).permute(0, 3, 1, 2))
    return {"size": size, "features": _first(outputs.pooler_output)}


def of_tokens(checkpoint: str | Path, tokens: list[list[int]]) -> dict[str, Any]:
    present = (numbers := torch.tensor(tokens)) != 0
    states = transformers.AutoModel.from_pretrained(checkpoint).eval()(numbers, present).last_hidden_state
    return {"tokens": tokens, "features": _first((states * present[:, :, None]).sum(dim=1))}


def _first(outputs: Any) -> Any:
    return torch.nn.functional.normalize(outputs.detach())[:, :_KEPT].double().numpy().round(7).tolist()


def main(out: Path) -> None:
    for name in ("bert", "dinov2", "outputs.json"):
        if (out / name).exists():
            raise SystemExit(f"{out / name} is already there. Move it away, or choose another --out.")
    torch.manual_seed(0)
    text = transformers.BertConfig(vocab_size=30, intermediate_size=12, max_position_embeddings=16, **_TINY)
    bert = tiny(out / "bert", transformers.BertForSequenceClassification(text))
    images = transformers.Dinov2Config(image_size=24, patch_size=4, mlp_ratio=2, **_TINY)
    outputs = {
        "bert": of_tokens(bert, [[2, 7, 29, 3, 0, 0], [2, 5, 5, 11, 8, 3]]),
        "dinov2": of_images(tiny(out / "dinov2", transformers.Dinov2Model(images)), 16),
        "facebook/dinov2-small": of_images("facebook/dinov2-small", 168),
    }
    tokenizer = transformers.AutoTokenizer.from_pretrained(name := "intfloat/e5-small-v2")
    tokens = tokenizer(TEXTS, padding="max_length", truncation=True, max_length=16)["input_ids"]
    outputs[name] = {"texts": TEXTS, **of_tokens(name, tokens)}
    lines = [f"{json.dumps(name)}: {json.dumps(each)}" for name, each in outputs.items()]
    (out / "outputs.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("runs/encoders"), help="default: runs/encoders")
    main(parser.parse_args().out)

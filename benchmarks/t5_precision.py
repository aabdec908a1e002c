"""Whether flan-t5 translates alike in fp16 and in fp32, with no samples given to the conversion.

    python benchmarks/t5_precision.py export google/flan-t5-small FOLDER    # needs torch and transformers
    python benchmarks/t5_precision.py compare FOLDER [--device cuda]

The converted files run in a Session as they are stored, so every 16-bit tensor is really held in 16 bits.
"""

import argparse
import json
from pathlib import Path

import numpy as np

PROMPTS = (
    "translate English to German: The ferry left before dawn.",
    "translate English to German: My sister bakes bread every Sunday, and the whole street can smell it.",
    "translate English to German: Where is the nearest railway station?",
    "translate English to French: The library closes at six.",
    "translate English to French: We walked along the river until it began to rain.",
    "translate English to French: Please do not open the window.",
    "translate English to Romanian: The children are playing in the garden.",
    "translate English to Romanian: I would like a cup of coffee.",
)
PARTS = ("encoder", "decoder")
START = 0
END = 1
MOST_TOKENS = 32


def export(repository, folder):
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(repository).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, input_ids, attention_mask):
            return self.model.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]

    class Decoder(Encoder):
        def forward(self, input_ids, hidden, attention_mask):
            return self.model(
                decoder_input_ids=input_ids, encoder_outputs=(hidden,), attention_mask=attention_mask, use_cache=False
            ).logits

    folder.mkdir(parents=True, exist_ok=True)
    batch = tokenizer(list(PROMPTS), padding=True, return_tensors="pt")
    ids = batch.input_ids
    mask = batch.attention_mask
    source = {0: "batch", 1: "source"}
    target = {0: "batch", 1: "target"}
    with torch.no_grad():
        hidden = Encoder()(ids, mask)
        for name, module, inputs, axes in (
            ("encoder", Encoder(), (ids, mask), {"input_ids": source, "attention_mask": source}),
            (
                "decoder",
                Decoder(),
                (ids[:, :3], hidden, mask),
                {"input_ids": target, "hidden": source, "attention_mask": source},
            ),
        ):
            torch.onnx.export(
                module.eval(),
                inputs,
                folder / f"{name}.onnx",
                input_names=list(axes),
                output_names=["output"],
                dynamic_axes=axes | {"output": axes["input_ids"]},
                opset_version=17,
                dynamo=False,
            )
    np.savez(folder / "prompts.npz", input_ids=ids.numpy(), attention_mask=mask.numpy())
    (folder / "words.json").write_text(json.dumps(tokenizer.convert_ids_to_tokens(range(len(tokenizer)))))


def translate(encoder, decoder, prompts):
    (hidden,) = encoder.run(None, prompts)
    tokens = np.full((len(hidden), 1), START)
    while tokens.shape[1] <= MOST_TOKENS and not (ended := (tokens == END).any(axis=1)).all():
        feed = {"input_ids": tokens, "hidden": hidden, "attention_mask": prompts["attention_mask"]}
        chosen = decoder.run(None, feed)[0][:, -1].argmax(axis=-1)
        tokens = np.column_stack([tokens, np.where(ended, START, chosen)])
    return [[token for token in row if token > END] for row in tokens.tolist()]


def narrow_share(model):
    from onnx_opt.rewriter import Constant

    weights = {x for node in model.graph.walk() for x in node.inputs if isinstance(x, Constant) and x.dtype.kind == "f"}
    return sum(x.size for x in weights if x.dtype == np.float16) / sum(x.size for x in weights)


def compare(folder, device):
    import onnxruntime

    import onnx_opt

    paths = [folder / f"{part}.onnx" for part in PARTS]
    prompts = dict(np.load(folder / "prompts.npz"))
    words = json.loads((folder / "words.json").read_text())
    expected = translate(*map(onnxruntime.InferenceSession, paths), prompts)
    for row in expected:
        print("".join(words[token] for token in row).replace("\N{LOWER ONE EIGHTH BLOCK}", " "))

    def report(label, sessions):
        same = sum(got == want for got, want in zip(translate(*sessions, prompts), expected, strict=True))
        print(f"{label}: {same} of {len(expected)} translations are the same", flush=True)
        return same == len(expected)

    converted = [onnx_opt.optimize(path, precision="fp16") for path in paths]
    shares = ", ".join(f"{part} {narrow_share(model):.0%}" for part, model in zip(PARTS, converted, strict=True))
    files = report(f"optimize (in 16 bits: {shares})", [onnx_opt.Session(model, device=device) for model in converted])
    del converted
    sessions = report("Session", [onnx_opt.Session(path, device=device, precision="fp16") for path in paths])
    return files and sessions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    exporting = commands.add_parser("export")
    exporting.add_argument("repository")
    exporting.add_argument("folder", type=Path)
    comparing = commands.add_parser("compare")
    comparing.add_argument("folder", type=Path)
    comparing.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.command == "export":
        export(arguments.repository, arguments.folder)
    elif not compare(arguments.folder, arguments.device):
        raise SystemExit(1)


if __name__ == "__main__":
    main()

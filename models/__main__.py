"""Write a model and its inputs: OUT_DIR/model.onnx, inputs_0.npz and inputs_1.npz. Or a language model's folder."""

import argparse
from pathlib import Path

import numpy as np
import onnx

from models import BUILDERS
from models.exports import EXPORTS, write_export
from models.llama import TINYLLAMA, llama


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m models", description=__doc__)
    parser.add_argument("name", choices=[*BUILDERS, "tinyllama", *EXPORTS])
    parser.add_argument("out_dir", type=Path)
    args = parser.parse_args()
    try:
        args.out_dir.mkdir(parents=True, exist_ok=True)
        if args.name in EXPORTS:
            write_export(args.name, args.out_dir)
            print(f"wrote {args.out_dir}")
            return
        if args.name == "tinyllama":
            model, feeds = llama(TINYLLAMA, data_file=args.out_dir / "model.onnx.data")
        else:
            model, feeds = BUILDERS[args.name]()
        onnx.save(model, args.out_dir / "model.onnx")
        for index, feed in enumerate(feeds):
            np.savez(args.out_dir / f"inputs_{index}.npz", **feed)  # type: ignore[arg-type]
    except OSError as error:
        parser.exit(1, f"cannot write to {args.out_dir}: {error.strerror}; choose another folder\n")
    print(f"wrote {args.out_dir / 'model.onnx'} and its inputs")


if __name__ == "__main__":
    main()

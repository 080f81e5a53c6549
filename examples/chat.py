"""Chat with SmolLM2-135M-Instruct. The session keeps its cache, so each turn reads only the new message.

pip install huggingface_hub 'tokenizers>=1'
hf download HuggingFaceTB/SmolLM2-135M-Instruct --include '*.json' --include onnx/model.onnx --local-dir smollm
python -m examples.chat smollm
"""

import argparse
import contextlib
from pathlib import Path

import nnrt

START, END = "<|im_start|>", "<|im_end|>"


def main(arguments: list[str] | None = None) -> None:
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--system", default="You are a helpful assistant.", help="the system prompt")
    parser.add_argument("--tokens", type=int, default=200, help="the maximum length of a reply (default: 200)")
    options = parser.parse_args(arguments)

    tokenizer = Tokenizer.from_file(str(options.directory / "tokenizer.json")).compile()
    end_id, session = tokenizer.token_to_id(END), nnrt.Generator(options.directory).create_session()
    prefix = f"{START}system\n{options.system}{END}\n"
    with contextlib.suppress(EOFError):
        while message := input("> "):
            turn = tokenizer.encode(f"{prefix}{START}user\n{message}{END}\n{START}assistant\n").ids
            stream = tokenizer.decode_stream(skip_special_tokens=True)
            with contextlib.suppress(KeyboardInterrupt):  # Ctrl-C ends the reply, and the conversation continues.
                for token_id in session.generate_tokens(turn, max_new_tokens=options.tokens, eos_token_id=end_id):
                    print(stream.step(token_id) or "", end="", flush=True)
            print()
            prefix = "\n" if session.token_ids[-1:] == [end_id] else f"{END}\n"


if __name__ == "__main__":
    main()

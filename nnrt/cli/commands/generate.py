"""Print a language model's text as it is generated, and then its speed."""

import argparse
import importlib
import json
import time
from pathlib import Path
from typing import Any, NoReturn

import nnrt
from nnrt.cli.options import add_device_arguments, create_devices, make_number_parser
from nnrt.cli.report import Report, show_progress
from nnrt.errors import InputError, ModelError, UnsupportedError, escape_unprintable
from nnrt.io.text_format import format_count, format_duration

_DEFAULT_TOKEN_COUNT = 256
_SAMPLING_OPTIONS = {"temperature": float, "top_k": int, "top_p": float, "seed": int}
_OTHER_OPTIONS = {"num_beams": int, "repetition_penalty": float, "no_repeat_ngram_size": int, "timeout": float}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIRECTORY", help="an exported model, with tokenizer.json")
    parser.add_argument("prompt", metavar="PROMPT", help="the text to continue, or the encoder's input")
    parser.add_argument("--chat", action="store_true", help="send PROMPT as a user's message, in the chat template")
    for role in ("decoder", "encoder"):
        parser.add_argument(f"--{role}", metavar="FILE", help="its ONNX file, where there are several")
    add_argument = parser.add_argument_group("generation", "The defaults are the directory's.").add_argument
    add_argument(
        "--max-new-tokens",
        type=make_number_parser(int),
        default=_DEFAULT_TOKEN_COUNT,
        metavar="N",
        help=f"default: {_DEFAULT_TOKEN_COUNT}",
    )
    add_argument("--do-sample", action=argparse.BooleanOptionalAction, help="sample, or choose the most probable token")
    for name, number_type in (_SAMPLING_OPTIONS | _OTHER_OPTIONS).items():
        add_argument(
            f"--{name.replace('_', '-')}",
            type=make_number_parser(number_type),
            metavar="N" if number_type is int else "X",
            help="implies --do-sample" if name in _SAMPLING_OPTIONS else None,
        )
    add_device_arguments(parser.add_argument_group("runtime").add_argument)


def run_command(options: argparse.Namespace) -> Report:
    tokenizer = _load_tokenizer(options.directory)
    prompt = _apply_chat_template(options.directory, options.prompt) if options.chat else options.prompt
    prompt_ids = tokenizer.encode(prompt, add_special_tokens=not options.chat, padding=None, truncation=None).ids
    names = ("max_new_tokens", "do_sample", *_SAMPLING_OPTIONS, *_OTHER_OPTIONS)
    arguments = {name: value for name in names if (value := getattr(options, name)) is not None}
    if arguments.keys() & _SAMPLING_OPTIONS:
        arguments.setdefault("do_sample", options.temperature != 0)

    load_start = time.perf_counter()
    with show_progress(f"loading {options.directory.name}"):
        generator = nnrt.Generator(
            options.directory,
            decoder=options.decoder,
            encoder=options.encoder,
            threads=options.threads,
            devices=create_devices(options),
        )
    stream = tokenizer.decode_stream(None if generator.has_encoder else prompt_ids, skip_special_tokens=True)
    token_ids, text, first_seconds, start = list[int](), "", None, time.perf_counter()
    for token_id in generator.generate_tokens(prompt_ids, **arguments):
        first_seconds = first_seconds or time.perf_counter() - start
        token_ids.append(token_id)
        text += (piece := stream.step(token_id) or "")
        if not options.json:
            print("".join(x if x in "\n\t" else escape_unprintable(x) for x in piece), end="", flush=True)
    seconds = time.perf_counter() - start

    rate = len(token_ids) / seconds
    summary = f"\n\n{format_count(len(token_ids), 'token')} in {format_duration(seconds)}: {rate:.1f} tokens per second"
    summary += f", the first after {format_duration(first_seconds)}" if first_seconds else ""
    times = {"load_seconds": start - load_start, "first_token_seconds": first_seconds, "seconds": seconds}
    return Report({"text": text, "token_ids": token_ids, **times, "tokens_per_second": rate}, summary)


def _import_extra(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(f"this needs {name.partition('.')[0]}: install nnrt with its extra 'text'") from None


def _load_tokenizer(directory: Path) -> Any:
    text, tokenizers = (directory / "tokenizer.json").read_bytes(), _import_extra("tokenizers")
    try:
        return tokenizers.Tokenizer.from_str(text.decode()).compile()
    except Exception as error:  # It has no exception class of its own.
        raise ModelError(f"cannot read {str(directory / 'tokenizer.json')!r}: {error}") from error


def _apply_chat_template(directory: Path, message: str) -> str:
    """Render the directory's template for one message of a user, in Jinja's sandbox."""

    def raise_exception(text: str) -> NoReturn:
        raise ValueError(text)

    environment = _import_extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    config_path, template_path = directory / "tokenizer_config.json", directory / "chat_template.jinja"
    try:
        config = json.loads(config_path.read_bytes()) if config_path.exists() else {}
        template = template_path.read_text("utf-8") if template_path.exists() else config.get("chat_template")
        tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token")
        }
        if template:
            return environment.from_string(template).render(
                tokens,
                messages=[{"role": "user", "content": message}],
                add_generation_prompt=True,
                raise_exception=raise_exception,
                strftime_now=time.strftime,
            )
    except Exception as error:  # A template can raise any exception.
        raise ModelError(f"cannot apply the chat template of {str(directory)!r}: {error}") from error
    raise InputError(f"--chat: {str(directory)!r} has no chat template")

"""Finds the ONNX files and the configuration of a generative model's directory."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nnrt.errors import InputError, ModelError

_DECODER_STEMS = ("decoder_model_merged", "decoder_with_past_model", "model", "decoder_model")
_DECODER_PATTERN = re.compile(f"({'|'.join(_DECODER_STEMS)})(.*)")
_CONTEXT_KEYS = ("max_target_positions", "max_position_embeddings", "max_seq_len")
_TOKEN_ID_KEYS = ("eos_token_id", "bos_token_id", "decoder_start_token_id")

type Config = dict[str, Any]
type PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class ModelDirectory:
    decoder: Path
    first_decoder: Path | None
    """The decoder without cache inputs, if `decoder` is a separate file for the later steps."""
    encoder: Path | None
    generation_config: Config
    start_token_id: int | None
    forced_token_ids: list[int | None]
    """The decoder's tokens after its start token, unless a request has its own. None is a language to detect."""
    language_token_ids: list[int]
    context_length: int | None
    """The maximum number of the decoder's tokens, if it has one."""
    encoder_context_length: int | None
    head_size: int | None
    vocabulary_size: int | None


def read_directory(directory: PathLike, decoder: PathLike | None, encoder: PathLike | None) -> ModelDirectory:
    """Return the description of `directory`. `decoder` and `encoder` name files in it, or in its `onnx/`."""
    root = Path(directory)
    if not root.is_dir():
        raise ModelError(f"expected a model's directory, got {os.fspath(directory)!r}")
    config, genai_config = _read_config(root, "config.json"), _read_config(root, "genai_config.json")
    genai_model = _get_section(genai_config, "model")
    genai_decoder = _get_section(genai_model, "decoder")
    decoder_path = _find_decoder(root, decoder or genai_decoder.get("filename"))
    stem, suffix = match.groups() if (match := _DECODER_PATTERN.fullmatch(decoder_path.name)) else ("", ".onnx")
    if encoder := encoder or _get_section(genai_model, "encoder").get("filename"):
        encoder_path: Path | None = _locate_file(root, encoder, "encoder")
    else:
        encoder_path = _find_sibling(decoder_path, "encoder_model", suffix)
    generation_config = {key: genai_model[key] for key in _TOKEN_ID_KEYS if key in genai_model}
    generation_config |= _get_section(genai_config, "search")
    if not genai_config:  # Older checkpoints keep their generation options in config.json.
        generation_config = _read_config(root, "generation_config.json") or config
    # T5 has `n_positions` too, but its relative positions have no limit.
    context_keys = _CONTEXT_KEYS if encoder_path else (*_CONTEXT_KEYS, "n_positions")
    return ModelDirectory(
        decoder_path,
        _find_sibling(decoder_path, "decoder_model", suffix) if stem == "decoder_with_past_model" else None,
        encoder_path,
        generation_config,
        *_read_decoder_prompt(generation_config),
        _get_size(genai_model, "context_length") or _get_size(config, *context_keys),
        _get_size(config, "max_position_embeddings"),
        _get_size(genai_decoder, "head_size") or _get_size(config, "head_dim", "d_kv"),
        _get_size(genai_model, "vocab_size") or _get_size(config, "vocab_size"),
    )


def _read_decoder_prompt(config: Config) -> tuple[int | None, list[int | None], list[int]]:
    """Return the start token, the forced tokens and the languages' tokens."""
    start, languages = config.get("decoder_start_token_id"), list(_get_section(config, "lang_to_id").values())
    pairs = config.get("forced_decoder_ids") or [[1, None]] * bool(languages)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ModelError(f"forced_decoder_ids: expected pairs of a position and a token id, got {pairs!r:.80}")
    forced = [token for _, token in pairs]
    if (token := config.get("no_timestamps_token_id")) is not None and token not in forced:
        forced.append(token)
    return config.get("bos_token_id") if start is None else start, forced, languages


def _read_config(root: Path, name: str) -> Config:
    try:
        config = json.loads((root / name).read_bytes())
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read {str(root / name)!r}: {error}") from error
    if not isinstance(config, dict):
        raise ModelError(f"{str(root / name)!r}: expected a JSON object, got {type(config).__name__}")
    return config


def _get_section(config: Config, key: str) -> Config:
    return section if isinstance(section := config.get(key), dict) else {}


def _get_size(config: Config, *keys: str) -> int | None:
    return next((config[key] for key in keys if type(config.get(key)) is int and config[key] > 0), None)


def _locate_file(root: Path, name: PathLike, role: str) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"{role}: expected a file name, got {name!r}")
    for path in (root / name, root / "onnx" / name):
        if path.is_file():
            return path
    raise ModelError(f"{str(root)!r} has no {role} {os.fspath(name)!r}; its ONNX files are {_list_names(root)}")


def _list_files(root: Path) -> list[Path]:
    return sorted(root.glob("*.onnx")) + sorted(root.glob("onnx/*.onnx"))


def _list_names(root: Path) -> list[str]:
    return [path.relative_to(root).as_posix() for path in _list_files(root)]


def _find_decoder(root: Path, name: PathLike | None) -> Path:
    """Return the file `name`, or else a decoder without a suffix such as `_q4`, or else the only variant there is."""
    if name is not None:
        return _locate_file(root, name, "decoder")
    files = [path for path in _list_files(root) if not path.name.startswith("encoder")]
    variants: dict[str, list[tuple[int, Path]]] = {}
    for path in files:
        if match := _DECODER_PATTERN.fullmatch(path.name):
            variants.setdefault(match[2], []).append((_DECODER_STEMS.index(match[1]), path))
    if ".onnx" in variants or len(variants) == 1:
        return min(variants.get(".onnx") or variants.popitem()[1])[1]
    if len(files) == 1:
        return files[0]
    if not files:
        raise ModelError(f"{str(root)!r} has no ONNX decoder: export one with optimum-onnx or onnxruntime-genai")
    raise InputError(f"{str(root)!r} has several decoders: pass one of {_list_names(root)} as decoder=")


def _find_sibling(decoder: Path, stem: str, suffix: str) -> Path | None:
    candidates = (decoder.with_name(stem + suffix), decoder.with_name(f"{stem}.onnx"))
    return next((path for path in candidates if path.is_file()), None)

"""Tests of `nnrt generate`."""

import re

import pytest

import nnrt
from tests.generation.networks import write_directory, write_tokenizer
from tests.generation.reference import generate_reference


def test_generate_prints_the_text_and_its_rate(command, tmp_path, monkeypatch):
    words = write_tokenizer(write_directory(tmp_path, "genai"))
    monkeypatch.setenv("NNRT_CACHE_DIR", str(tmp_path / "cache"))
    text, summary = command("generate", ".", "w7 w8", "--max-new-tokens", 6).text.split("\n\n")
    assert text.split() == [words[x] for x in generate_reference([7, 8], "genai", max_new_tokens=6) if x > 2]
    assert re.match(r"6 tokens in .*: [\d.]+ tokens per second", summary)

    sample = nnrt.Generator(".").generate([7], max_new_tokens=256, do_sample=True, seed=3)
    assert command("generate", ".", "w7", "--seed", 3, "--json").data["token_ids"] == sample

    pytest.importorskip("jinja2")
    assert "has no chat template" in command("generate", ".", "w7", "--chat").errors
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].role }} {{ messages[0].content }} assistant")
    result = command("generate", ".", "w7", "--chat", "--num-beams", 2, "--max-new-tokens", 3, "--json")
    assert result.data["token_ids"] == generate_reference([4, 7, 5], "genai", max_new_tokens=3, num_beams=2)


def test_generate_reports_a_missing_or_invalid_tokenizer(command, tmp_path):
    pytest.importorskip("tokenizers", "1.0")
    assert "tokenizer.json" in command("generate", ".", "text").errors
    (tmp_path / "tokenizer.json").write_text("{")
    result = command("generate", ".", "text")
    assert result.status == 1 and "cannot read 'tokenizer.json'" in result.errors

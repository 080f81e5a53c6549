"""Rank sentences by their cosine similarity to a query, with all-MiniLM-L6-v2. Pooling is traced into the model.

pip install huggingface_hub 'tokenizers>=1'
python -m examples.sentence_embeddings "How do I bake bread?" "Knead the dough." "The train is late."
"""

import argparse

import numpy as np

import nnrt
from nnrt import TensorSpec, ops

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
MAX_TOKENS = 256
SAMPLE = [
    "How do I bake bread?",
    "The train to Leeds is running late.",
    "Knead the dough, let it rise, and put it in a hot oven.",
    "Interest rates fell again this quarter.",
]


def add_pooling(encoder: nnrt.Model) -> nnrt.Model:
    """Return a model that maps each sentence's tokens to their normalized mean embedding, excluding padding."""

    def embed_sentences(tokens, mask):
        hidden = encoder({"input_ids": tokens, "attention_mask": mask, "token_type_ids": ops.zeros_like(tokens)})[0]
        total = ops.sum(hidden * mask.astype("float32")[:, :, None], axis=1)
        return total * ops.rsqrt(ops.sum(total * total, axis=1, keepdims=True))

    batch = TensorSpec(dtype="int64", shape=("sentences", "tokens"))
    return nnrt.trace(embed_sentences, batch, batch)


def compute_embeddings(sentences: list[str]) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    encoded = tokenizer.encode_batch(sentences, padding=Padding(), truncation=Truncation(max_length=MAX_TOKENS))
    runtime = nnrt.Runtime(add_pooling(nnrt.load(hf_hub_download(REPOSITORY, "onnx/model.onnx"))))
    return runtime.execute({"tokens": [x.ids for x in encoded], "mask": [x.attention_mask for x in encoded]})[0]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sentences", nargs="*", default=SAMPLE, help="the query, then the sentences to rank")
    sentences = parser.parse_args(arguments).sentences
    vectors = compute_embeddings(sentences)
    for similarity, sentence in sorted(zip(vectors @ vectors[0], sentences, strict=True), reverse=True):
        print(f"{similarity:6.3f}  {sentence}")


if __name__ == "__main__":
    main()

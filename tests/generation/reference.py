"""Greedy search, beam search and the sampling distribution, one token at a time in NumPy."""

import numpy as np

from tests.generation.networks import compute_all_logits


def process_scores(scores, tokens, step, options):
    scores = scores.copy()
    for token in set(tokens):
        scores[token] *= options.get("repetition_penalty", 1) ** -np.sign(scores[token])
    if size := options.get("no_repeat_ngram_size"):
        for start in range(len(tokens) - size + 1):
            if tokens[start : start + size - 1] == tokens[len(tokens) - size + 1 :]:
                scores[tokens[start + size - 1]] = -np.inf
    scores[options.get("suppress_tokens", [])] = -np.inf
    scores[options.get("begin_suppress_tokens", []) * (step == 0)] = -np.inf
    scores[options.get("eos_token_id", []) * (step < options.get("min_new_tokens", 0))] = -np.inf
    if step == options["max_new_tokens"] - 1 and "forced_eos_token_id" in options:
        scores = np.where(np.arange(len(scores)) == options["forced_eos_token_id"], 0, -np.inf)
    return scores


def search_greedily(prompt, options, model):
    tokens = list(prompt)
    for step in range(options["max_new_tokens"]):
        tokens.append(int(process_scores(compute_all_logits(tokens, **model)[-1], tokens, step, options).argmax()))
        if tokens[-1] in options.get("eos_token_id", []):
            break
    return tokens[len(prompt) :]


def search_beams(prompt, options, model):
    count, limit, penalty = options["num_beams"], options["max_new_tokens"], options.get("length_penalty", 1)
    beams, hypotheses, early_stopping = [(0, list(prompt))], [], options.get("early_stopping")
    for length in range(1, limit + 1):
        candidates = []
        for score, tokens in beams:
            logits = compute_all_logits(tokens, **model)[-1]
            scores = process_scores(logits - np.logaddexp.reduce(logits), tokens, length - 1, options)
            candidates += [(score + x, [*tokens, token]) for token, x in enumerate(scores)]
        beams = []
        for rank, (score, tokens) in enumerate(sorted(candidates, reverse=True)):
            if length < limit and tokens[-1] not in options.get("eos_token_id", []):
                beams.append((score, tokens))
            elif rank < count:
                hypotheses.append((score / length**penalty, tokens))
        beams, hypotheses = beams[:count], sorted(hypotheses, reverse=True)[:count]
        best_length = limit if early_stopping == "never" and penalty > 0 else length
        if len(hypotheses) == count and (
            early_stopping is True or not beams or beams[0][0] / best_length**penalty <= hypotheses[-1][0]
        ):
            break
    return hypotheses[0][1][len(prompt) :]


def generate_reference(inputs, layout, **options):
    """Return the tokens that the model of `layout` generates for `inputs`."""
    model = {"is_rotary": "genai" in layout, "is_recurrent": layout == "recurrent"}
    if "encoder" in layout or layout == "speech":
        model["source"], inputs = inputs, options.get("decoder_input_ids", [0])
    return (search_beams if options.get("num_beams", 1) > 1 else search_greedily)(inputs, options, model)


def compute_distribution(logits, temperature=1, top_k=0, top_p=1, min_p=0):
    probabilities = np.exp(logits / temperature)
    order = np.argsort(-probabilities)[: top_k or None]
    totals = probabilities[order].cumsum() / probabilities[order].sum()
    order = order[: np.searchsorted(totals, top_p) + 1]
    probabilities *= np.isin(np.arange(len(logits)), order) & (probabilities >= min_p * probabilities.max())
    return probabilities / probabilities.sum()

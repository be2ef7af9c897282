"""OPERA, against a search written on uncached stock passes."""

from collections import Counter, defaultdict
from statistics import multimode

import numpy as np
import pytest
import torch
from naive import Stock, chat_about, checkpoint_of, queries_for

from ict.methods.opera import Opera, over_trust

QUESTION = "Is there a dog in the image?"


def search(model, path, steps, settings):
    engine = checkpoint_of(model).engine
    (query,) = queries_for(engine, [chat_about(path, QUESTION)])
    with torch.no_grad(), engine.running():
        return settings.search(engine, query, steps).tokens


def naive_search(stock, inputs, steps, settings):
    """The rules of the authors' code, with no stop token. Returns the best beam and where it rolled back to."""
    start, is_image = inputs["input_ids"].shape[1], inputs["input_ids"][0] == stock.model.config.image_token_id
    last_attention, seen = stock.model.get_decoder().layers[-1].self_attn, []

    def penalty_and_column(tokens):
        with last_attention.register_forward_hook(lambda module, args, output: seen.append(output[1][0])):
            stock.logits(inputs, tokens)
        attention = seen.pop().double().max(0).values
        attention = attention / attention.sum(-1, keepdim=True)
        local = settings.scale * attention[start:, start:]
        products = torch.stack([1e-7 * local[j:, j].prod() for j in range(len(tokens))])
        early = -attention[-1, :start][is_image].sum()
        return float(early if len(tokens) <= 10 else products.max()), int(products.argmax())

    history, votes, times, banned, log = [[((), 0.0)]], [], Counter(), defaultdict(set), []
    while len(history) <= steps:
        grown, winners = [], []
        for tokens, score in history[-1]:
            logits, candidates = stock.logits(inputs, tokens).topk(settings.candidates)
            penalties, columns = zip(*(penalty_and_column((*tokens, c)) for c in candidates.tolist()), strict=True)
            scores = (logits - settings.penalty * torch.tensor(penalties)).log_softmax(0)
            grown += [((*tokens, c), score + s) for c, s in zip(candidates.tolist(), scores.tolist(), strict=True)]
            winners.append(min(multimode(columns)))
        votes.append((winners * settings.beams)[: settings.beams])
        column = min(multimode(votes[-1]))
        places = [at for at in (column + 1, column) if times[at] < settings.candidates]
        agreed = all(sum(v[beam] == column for v in votes) > settings.threshold for beam in range(settings.beams))
        if agreed and 10 <= column < len(history) - 2 and places:
            at, grown = places[0], []
            times[at] += 1
            log.append(at)
            banned[at] |= {tokens for tokens, _ in history[at + 1]}
            banned[at + 1] = set()
            history, votes = history[: at + 1], votes[: at + 1]
            for tokens, score in history[-1]:
                logits = stock.logits(inputs, tokens)
                logits[[tried[-1] for tried in banned[at] if tried[:-1] == tokens]] = -torch.inf
                grown += [((*tokens, c), score + s) for c, s in enumerate(logits.log_softmax(0).tolist())]
        history.append(sorted(grown, key=lambda beam: -beam[1])[: settings.beams])
    return list(history[-1][0][0]), log


@pytest.mark.parametrize(
    ("family", "settings", "steps"),
    [
        ("llava", Opera(), 6),
        ("qwen3_vl", Opera(3, 2, scale=500), 13),
        ("llava", Opera(2, 2, scale=30, threshold=1), 24),
    ],
)
def test_opera_follows_its_authors_rules(models, photos, family, settings, steps, monkeypatch):
    stock, path = Stock(models(family)), photos / "images/photo0.png"
    stock.model.set_attn_implementation("eager")
    monkeypatch.setattr(checkpoint_of(models(family)).engine.format, "stop", set())
    expected, rollbacks = naive_search(stock, stock.inputs(path, QUESTION), steps, settings)
    assert search(models(family), path, steps, settings) == expected
    assert rollbacks == ([18, 18, 17] if settings.threshold == 1 else [])  # the third falls back by one


def test_a_stop_token_ends_the_search(model, photos, monkeypatch):
    path, engine = photos / "images/photo0.png", checkpoint_of(model).engine
    whole = search(model, path, 8, Opera(1, 1))
    monkeypatch.setattr(engine.format, "stop", {whole[3]})
    assert search(model, path, 8, Opera(1, 1)) == whole[: whole.index(whole[3]) + 1]


def test_the_penalty_is_the_largest_column_product():
    attention, columns, image = np.random.default_rng(0).random((12, 1, 2, 20)), np.zeros((1, 0)), np.arange(8) < 5
    matrix = np.zeros((12, 12))
    for t in range(12):
        penalty, columns = over_trust(attention[t, ..., : 9 + t], columns, image, 50)
        row = attention[t, 0, :, : 9 + t].max(0)
        matrix[t, : t + 1] = 50 * row[8:] / row.sum()
        products = [matrix[column : t + 1, column].prod() for column in range(t + 1)]
        assert penalty.item() == pytest.approx(-row[:5].sum() / row.sum() if t < 10 else 1e-7 * max(products))

"""`evaluate`: every row of the table on one benchmark, resumably, into a run folder."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ict.benchmarks import benchmark_named
from ict.benchmarks.base import Benchmark, Entry
from ict.benchmarks.settings import EvalSettings
from ict.benchmarks.yes_no import YesNoBenchmark
from ict.data.chats import Chat
from ict.data.photos import look_alikes
from ict.data.prompts import with_instruction
from ict.data.views import View
from ict.decoding.answering import Answerer, batches_of
from ict.decoding.plan import Decoding, for_steering
from ict.engine.checkpoint import Checkpoint
from ict.errors import refuse
from ict.evaluation.comparison import Evaluation, conclude, result_names
from ict.evaluation.rows import Table
from ict.evaluation.yes_bias import yes_bias
from ict.runs import journal
from ict.runs.files import digest
from ict.runs.folder import claim, locked, stage
from ict.runs.outputs import check_folder
from ict.scoring.results import GREEDY, YES_BIAS, Item, Response, Results
from ict.settings import ModelSettings
from ict.steering.artifact import Steering


def evaluate(name: str, settings: EvalSettings) -> Evaluation:
    check_folder(settings.out)
    benchmark = benchmark_named(name)
    yes_no = isinstance(benchmark, YesNoBenchmark)
    dataset, table = benchmark.load(settings), Table(settings, name, yes_no)
    steerings = [one for one in (table.steering, *(row.source for row in table.rows.values())) if one]
    overlap = _overlap(dataset.entries, steerings, settings.allow_overlap)
    chats = [_chat(entry, settings, benchmark, steerings) for entry in dataset.entries]
    items = [_item(entry, chat) for entry, chat in zip(dataset.entries, chats, strict=True)]
    max_new_tokens = settings.max_new_tokens or benchmark.max_new_tokens
    first_token = yes_no and not getattr(settings, "whole_answers", False)
    methods = {method: row.about for method, row in table.rows.items()}

    with locked(settings.out):
        checkpoint = Checkpoint.of(for_steering(settings.only(ModelSettings), steerings[0] if steerings else None))
        made = [row.method.prepare(checkpoint, chats) for row in table.rows.values()]
        answering = checkpoint.identity | {"methods": methods, "length": [max_new_tokens, first_token]}
        answering |= {"edits": digest(made), "system": settings.system}
        questions = [{key: value for key, value in item.to_json().items() if key != "path"} for item in items]
        inputs = answering | {
            "questions or photos": digest(questions, dataset.synonyms),
            "controls": settings.controls,
            "main method": table.main,
        }
        names = result_names(name, dict.fromkeys(item.set for item in items))
        notes = {"settings": settings.model_dump(mode="json"), "overlap": overlap}
        out = claim(settings.out, name, inputs, names, settings.replace, **notes)

        folder = stage(settings.out, "answers", answering, checkpoint.runtime)
        responses = answer_all(checkpoint, table.rows, chats, max_new_tokens, first_token, folder)
        if yes_no and settings.controls:
            calibrated = _calibrated_bias(steerings, items, checkpoint, settings.system)
            responses[YES_BIAS], about = yes_bias(items, responses[GREEDY], calibrated)
            methods = {GREEDY: methods[GREEDY], YES_BIAS: about} | methods
        return conclude(Results(name, checkpoint.name, items, responses, methods, table.main, dataset.synonyms), out)


def answer_all(
    checkpoint: Checkpoint,
    rows: dict[str, Decoding],
    chats: Sequence[Chat],
    max_new_tokens: int,
    first_token: bool,
    folder: Path,
) -> dict[str, list[Response]]:
    """Every row's response to every chat. Finished batches are kept in the folder."""

    def work(todo: list[list[Chat]]) -> Iterator[Any]:
        for found in Answerer(checkpoint.engine, list(rows.values()), max_new_tokens, first_token)(todo):
            yield [[response.to_json() for response in responses] for responses in found]

    batches = [(digest([chat.content for chat in batch]), batch) for batch in batches_of(chats, first_token)]
    done = journal.complete(folder, dict(batches), work, "Answering")
    place = {chat: (key, index) for key, batch in batches for index, chat in enumerate(batch)}
    places = [place[chat] for chat in chats]
    return {name: [Response.from_json(done[key][row][index]) for key, index in places] for row, name in enumerate(rows)}


def _chat(entry: Entry, settings: EvalSettings, benchmark: Benchmark, steerings: Sequence[Steering]) -> Chat:
    """A steering's own suffix takes the place of the benchmark's."""
    turns = entry.question.turns
    if settings.suffix is not None:
        turns = tuple(turn + settings.suffix for turn in turns)
    elif benchmark.suffix:
        suffix = next((one.card.suffix for one in steerings if one.card.suffix is not None), benchmark.suffix)
        turns = tuple(with_instruction(turn, suffix) for turn in turns)
    return Chat.about(View(entry.photo), *turns, system=settings.system)


def _item(entry: Entry, chat: Chat) -> Item:
    question, photo = entry.question, entry.photo
    return Item(
        set=entry.set,
        question_id=question.id,
        image=question.image,
        prompt=chat.questions[0],
        photo=photo.digest,
        path=photo.location,
        label=question.label,
        objects=entry.objects,
        follow_ups=list(chat.follow_ups) or None,
        truth=entry.truth,
    )


def _overlap(entries: Sequence[Entry], steerings: Sequence[Steering], allowed: bool) -> int:
    fingerprints = {fingerprint for steering in steerings for fingerprint in steering.card.fingerprints}
    seen = look_alikes({entry.photo.digest: entry.photo for entry in entries}.values(), fingerprints)
    if not allowed:
        heading = f"The steering was fitted on {len(seen):,} of these photos, so its score would flatter it."
        refuse(f"{heading} Evaluate on other photos, or pass --allow-overlap:", [str(photo.path) for photo in seen])
    return len(seen)


def _calibrated_bias(
    steerings: Sequence[Steering], items: Sequence[Item], checkpoint: Checkpoint, system: str | None
) -> float | None:
    """A steering's own yes-bias. One that was tuned under another prompt or tiling would be a straw man."""
    for card in (steering.card for steering in steerings if steering.card.yes_bias is not None):
        same_prompt = card.system == system and all(item.prompt.endswith(f"?{card.suffix}") for item in items)
        if same_prompt and card.target.tiles == checkpoint.tiles:
            return card.yes_bias
    return None

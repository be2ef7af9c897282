"""`evaluate`: every row of the table on one benchmark, resumably, into a run folder."""

from collections.abc import Sequence
from itertools import chain, compress
from typing import TYPE_CHECKING, Any

from ict.benchmarks import benchmark_named
from ict.benchmarks.base import Benchmark, Entry
from ict.benchmarks.settings import EvalSettings
from ict.data.chats import Chat
from ict.data.photos import look_alikes
from ict.data.prompts import with_instruction
from ict.decoding.plan import Length, for_steering
from ict.errors import refuse
from ict.evaluation.comparison import Evaluation, conclude, result_names
from ict.evaluation.rows import MethodRows
from ict.evaluation.served import Served
from ict.evaluation.yes_bias import yes_bias
from ict.runs.files import digest
from ict.runs.folder import claim, locked, stage
from ict.runs.outputs import check_folder
from ict.scoring.results import GREEDY, YES_BIAS, Item, Results
from ict.settings import YES_NO_TOKENS, ModelSettings
from ict.steering.artifact import Steering

if TYPE_CHECKING:
    from ict.evaluation.local import Local


def evaluate(name: str, settings: EvalSettings) -> Evaluation:
    check_folder(settings.out)
    benchmark = benchmark_named(name)
    dataset = benchmark.load(settings)
    yes_no = [entry.question.label is not None for entry in dataset.entries]
    photos = {photo.digest for entry in dataset.entries for photo in entry.photos}
    table = MethodRows(settings, name, all(yes_no), photos)
    steerings = [one for one in (table.steering, *(row.source for row in table.rows.values())) if one]
    overlap = _overlap(dataset.entries, steerings, settings.allow_overlap)
    chats = [_chat(entry, settings, benchmark, steerings) for entry in dataset.entries]
    items = [_item(entry, chat) for entry, chat in zip(dataset.entries, chats, strict=True)]
    system = settings.system or next((one.card.system for one in steerings if one.card.system), None)
    chats = [chat.with_system(system) for chat in chats]
    lengths = [_length(entry, settings, benchmark) for entry in dataset.entries]
    methods = {method: row.about for method, row in table.rows.items()}

    with locked(settings.out):
        model = Served(settings, chats, any(yes_no)) if settings.endpoint else _local(settings, table, steerings, chats)
        answering = model.identity | {"methods": methods, "length": [*chain(*sorted(set(lengths)))]}
        answering["system"] = system
        questions = [{key: value for key, value in item.to_json().items() if key != "path"} for item in items]
        inputs = answering | {
            "questions or photos": digest(questions, dataset.synonyms),
            "controls": settings.controls,
            "main method": table.main,
        }
        names = result_names(name, dict.fromkeys(item.set for item in items))
        notes = {"settings": settings.model_dump(mode="json"), "overlap": overlap}
        out = claim(settings.out, name, inputs, names, settings.replace, **notes)

        responses, costs = model.answer(lengths, stage(settings.out, "answers", answering, model.runtime))
        margins = [one.margin for one in compress(responses[GREEDY], yes_no)] if settings.controls else []
        if margins and None not in margins:  # a server may give none
            calibrated = _calibrated_bias(steerings, [*compress(items, yes_no)], model.identity, system)
            responses[YES_BIAS], about = yes_bias(items, responses[GREEDY], calibrated)
            methods = {GREEDY: methods[GREEDY], YES_BIAS: about} | methods
        results = Results(name, model.identity["model"], items, responses, methods, table.main, dataset.synonyms, costs)
        return conclude(results, out)


def _local(settings: EvalSettings, table: MethodRows, steerings: Sequence[Steering], chats: Sequence[Chat]) -> "Local":
    """Only here is torch imported, after the options and the files have been checked."""
    chosen = for_steering(settings.only(ModelSettings), steerings[0] if steerings else None)
    from ict.evaluation.local import Local

    return Local(chosen, table.rows, chats)


def _length(entry: Entry, settings: EvalSettings, benchmark: Benchmark) -> Length:
    if entry.question.label is None or entry.question.follow_ups:
        return Length(settings.max_new_tokens or benchmark.max_new_tokens, False)
    return Length(settings.max_new_tokens or YES_NO_TOKENS, not getattr(settings, "whole_answers", False))


def _chat(entry: Entry, settings: EvalSettings, benchmark: Benchmark, steerings: Sequence[Steering]) -> Chat:
    """On a yes/no question, a steering's own suffix takes the place of the benchmark's."""
    if (suffix := settings.suffix) is not None:
        return benchmark.chat(entry, lambda text: text + suffix)
    instruction = benchmark.instruction(entry)
    if instruction and entry.question.label is not None:
        instruction = next((one.card.suffix for one in steerings if one.card.suffix is not None), instruction)
    return benchmark.chat(entry, lambda text: with_instruction(text, instruction))


def _item(entry: Entry, chat: Chat) -> Item:
    question, photo = entry.question, entry.photo
    *before, last = chat.messages
    return Item(
        set=entry.set,
        question_id=question.id,
        image=question.image,
        prompt=last.text,
        photo=photo.digest,
        path=photo.location,
        label=question.label,
        objects=entry.objects,
        follow_ups=list(chat.follow_ups) or None,
        truth=entry.truth,
        more_images=[one.name for one in entry.more_photos] or None,
        more_photos=[one.digest for one in entry.more_photos] or None,
        history=[[message.role, message.text] for message in before] or None,
    )


def _overlap(entries: Sequence[Entry], steerings: Sequence[Steering], allowed: bool) -> int:
    fingerprints = {fingerprint for steering in steerings for fingerprint in steering.card.fingerprints}
    seen = look_alikes({photo.digest: photo for entry in entries for photo in entry.photos}.values(), fingerprints)
    if not allowed:
        heading = f"The steering was fitted on {len(seen):,} of these photos, so its score would flatter it."
        refuse(f"{heading} Evaluate on other photos, or pass --allow-overlap:", [str(photo.path) for photo in seen])
    return len(seen)


def _calibrated_bias(
    steerings: Sequence[Steering], items: Sequence[Item], identity: dict[str, Any], system: str | None
) -> float | None:
    """A steering's own yes-bias. One that was tuned under another prompt or tiling would be a straw man."""
    for card in (steering.card for steering in steerings if steering.card.yes_bias is not None):
        same_prompt = card.system == system and all(item.prompt.endswith(f"?{card.suffix}") for item in items)
        if same_prompt and card.target.tiles == identity["tiles"]:
            return card.yes_bias
    return None

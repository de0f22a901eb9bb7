"""Which of the served models a request's `model` means."""

from pathlib import PurePath

from server.api.errors import FieldError

Tasks = dict[str, str]  # What each model does, by its name: generate, embed, rerank or classify.

_PURPOSES = {"generate": "generating text", "embed": "embeddings", "rerank": "reranking", "classify": "classifying"}


def choose_model(tasks: Tasks, task: str, asked: str | None, *, may_change: bool = False) -> str:
    """The name of a model for the task. The last part of a hub id or a path is enough to ask for one.

    Many clients send the name of a hosted model, so where only one model does the task, any name means that one. Among
    several an unknown name is refused, since nothing in a text, a vector or a score would show which one answered.
    So it is where the models `may_change`: the name may be that of an adapter which has been unloaded.
    """
    suited = [name for name in tasks if tasks[name] == task or (tasks[name], task) == ("rerank", "classify")]
    named = [asked] if asked in tasks else [name for name in tasks if asked and PurePath(name).name == asked]
    chosen = [name for name in named if name in suited]
    if len(chosen) == 1:
        return chosen[0]
    options = f"for {_PURPOSES[task]} this server has {', '.join(suited) or 'no model'}"
    if named and not chosen:
        raise FieldError("model", f"{named[0]} is for {_PURPOSES[tasks[named[0]]]}; {options}", status=400)
    if not suited:
        others = ", ".join(f"{name} for {_PURPOSES[other]}" for name, other in tasks.items())
        raise FieldError("model", f"{options}, only {others}" if others else options, status=400)
    if chosen or (asked and (len(suited) > 1 or may_change)):
        raise FieldError("model", f"{asked!r:.80} names no one model; {options}", "model_not_found", 404)
    return suited[0]

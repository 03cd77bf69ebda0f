"""A pydantic model's fields as text, which unlike its JSON Schema is the same in any pydantic."""

from types import UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

from pydantic import BaseModel


def nested_models(annotation):
    if get_origin(annotation):
        return [model for inner in get_args(annotation) for model in nested_models(inner)]
    return (
        [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []
    )


def type_name(annotation):
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is None:
        return "object" if nested_models(annotation) else annotation.__name__
    if origin is Annotated:
        return type_name(arguments[0])
    if origin is Literal:
        return " | ".join(sorted(map(repr, arguments)))
    if origin in (Union, UnionType):
        return " | ".join(sorted(map(type_name, arguments)))
    return f"{origin.__name__}[{', '.join(map(type_name, arguments))}]"


def fields_of(model, prefix=""):
    """Yields the dotted path and the definition of every field, at any depth."""
    for name, field in model.model_fields.items():
        yield prefix + name, field
        for inner in nested_models(field.annotation):
            yield from fields_of(inner, f"{prefix}{name}.")


def listing(model):
    lines = []
    for path, field in fields_of(model):
        line = f"{path}: {type_name(field.annotation)}"
        if not field.is_required():
            default = field.get_default(call_default_factory=True)
            line += f" = { ({} if isinstance(default, BaseModel) else default)!r}"
        lines.append(line + "\n")
    return "".join(sorted(lines))

"""Read a request's JSON, whatever its Content-Type says, and refuse a malformed one by naming the field."""

import json
from typing import Any, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from modules.core.limits import MOST_REQUEST_VALUES, json_values, require_at_most, require_shallow
from modules.errors import InputError

_Body = TypeVar("_Body", bound=BaseModel)


class Body(BaseModel):
    """A request's body. Other keys are kept, as they may be settings."""

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        """Drop the nulls, which clients write for what they leave unset."""
        return {name: item for name, item in value.items() if item is not None} if isinstance(value, dict) else value


async def read_body(request: Request, shape: type[_Body]) -> _Body:
    return parse_body(load_json(await request.body() or b"{}", "The request"), shape)


def load_json(data: str | bytes, what: str) -> Any:
    if isinstance(data, str):  # JSON within JSON, which SizeLimit may not have counted
        require_at_most(what, json_values(data.encode()), MOST_REQUEST_VALUES, "values")
    try:
        value = json.loads(data)
        json.dumps(value, ensure_ascii=False).encode()  # a lone surrogate would fail much later
    except (ValueError, RecursionError) as error:
        raise InputError(f"{what} is not valid JSON: {error}") from None
    require_shallow(what, value)
    return value


def parse_body(value: Any, shape: type[_Body]) -> _Body:
    if not isinstance(value, dict):
        raise InputError("The request should be a JSON object.")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        # Of a union's complaints, the one that got furthest in is the telling one.
        problem = max(error.errors(), key=lambda problem: len(problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ").removesuffix(".")
        raise InputError(f"{_place(value, problem['loc'], problem['type'] == 'missing')}: {cause}.") from None


def _place(value: Any, location: tuple[int | str, ...], missing: bool) -> str:
    """Return a mistake's path, less the names of union members that pydantic puts in it."""
    place = ""
    for index, step in enumerate(location):
        if isinstance(step, int) and isinstance(value, list):
            place, value = f"{place}[{step}]", value[step]
        elif isinstance(value, dict) and (step in value or (missing and index == len(location) - 1)):
            place, value = f"{place}.{step}", value.get(step)
    return place.removeprefix(".")


def documented(shape: type[BaseModel], *others: type[BaseModel]) -> dict[str, Any]:
    """Return a route's `openapi_extra`: the body's schema, with the fields of the others too."""

    def inlined(part: Any, definitions: dict[str, Any]) -> Any:
        if isinstance(part, list):
            return [inlined(item, definitions) for item in part]
        if not isinstance(part, dict):
            return part
        if "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]], definitions)
        return {key: inlined(item, definitions) for key, item in part.items() if key != "$defs"}

    schema, *more = (inlined(each, each.get("$defs", {})) for each in (s.model_json_schema() for s in (shape, *others)))
    for other in more:
        schema["properties"] |= {k: v for k, v in other["properties"].items() if k not in schema["properties"]}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

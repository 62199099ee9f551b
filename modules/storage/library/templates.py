"""Chat templates in Jinja, from files of any tool."""

from typing import Any, Final

from modules.core.files import File, TextLoader, lower_keys
from modules.core.templates.rendering import TemplateError, render_template
from modules.errors import InputError
from modules.storage.library.template_conversion import convert_template

_SAMPLE: Final = "Your message"


def read_template(file: File) -> str:
    is_jinja = file.suffix == ".jinja"
    source = file.text() if is_jinja else convert_template(lower_keys(file.mapping(TextLoader)), file.name)
    sample_prompt(source, file.name)
    return source


def sample_prompt(source: str, name: str) -> str:
    """Return what a template makes of one message. One that cannot write it is refused by its `name`."""
    try:
        text = render_template(source, [{"role": "user", "content": _SAMPLE}], add_generation_prompt=True)
    except TemplateError as error:
        failure = f"has a mistake on line {error.line}" if error.line else "cannot write a message"
        raise InputError(f"{name} {failure}: {error}") from None
    if _SAMPLE not in text:
        raise InputError(f"{name} does not write the `content` of its `messages`.")
    return text


def is_template(values: dict[str, Any]) -> bool:
    return bool(values.keys() & {"instruction_template", "turn_template", "input_sequence"})

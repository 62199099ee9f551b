"""The fields of the Model tab's options dialog, derived from the load options' declarations."""

from html import escape
from typing import Final

from modules.core.load_option_types import Option
from modules.model_manager.options import MODEL_OPTIONS

_LAST: Final = {"boolean": 1, "array": 2}


def option_fields() -> str:
    """Return the HTML of every field, with checkboxes and then lists last. The script shows those that suit a model."""
    options = sorted(MODEL_OPTIONS.values(), key=lambda option: _LAST.get(option.json_type, 0))
    return "\n".join(map(_field, options))


def _field(option: Option) -> str:
    name, label, note = option.name, escape(option.label), escape(option.help)
    if option.json_type == "boolean":
        box = f'<label class="check"><input type="checkbox" name="{name}"> {label}</label>'
        return f'<div data-option="{name}">{box} <span class="note">{note}</span></div>'
    if option.json_type == "array":  # the script adds a checkbox for each value that it can offer
        return f'<fieldset data-option="{name}"><legend>{label}</legend><div class="{name}s"></div></fieldset>'
    control = _select(option) if option.choices else _input(option)
    return f'<label data-option="{name}">{label} {control} <span class="note">{note}</span></label>'


def _select(option: Option) -> str:
    texts = {choice: choice for choice in option.choices}
    if option.default is None:
        texts = {"": f"Default: {option.default_text}"} | texts
    items = "".join(f'<option value="{escape(value)}">{escape(text)}</option>' for value, text in texts.items())
    return f'<select name="{option.name}">{items}</select>'


def _input(option: Option) -> str:
    placeholder = f"Default: {option.default_text}" if option.default_text else "None"
    attributes: dict[str, object] = {"name": option.name, "placeholder": placeholder, "autocomplete": "off"}
    if option.is_secret:
        attributes |= {"type": "password", "placeholder": "None, or the one given before"}
    elif option.json_type == "string":
        attributes |= {"spellcheck": "false", "list": f"{option.name}-suggestions"}
    else:
        step = 1 if option.json_type == "integer" else "any"
        attributes |= {"type": "number", "min": option.minimum, "max": option.maximum, "step": step}
    written = (f'{name}="{escape(str(value))}"' for name, value in attributes.items() if value is not None)
    return f"<input {' '.join(written)}>"

"""Rewrite replies as they stream. Each line of `rules` is `pattern => replacement`, in Python's `re` syntax."""

import re
from typing import Any

params: dict[str, Any] = {"display_name": "Regex replacement", "rules": ""}


def parse_rules(rules: str) -> list[tuple[re.Pattern[str], str]]:
    parsed = []
    for number, line in enumerate(rules.splitlines(), 1):
        if not line.strip():
            continue
        pattern, arrow, replacement = (part.strip() for part in line.partition("=>"))
        try:
            if not arrow or not pattern:
                raise re.error("expected `pattern => replacement`")
            re.sub(pattern, replacement, "")
        except (re.error, IndexError) as error:
            raise ValueError(f"rule {number}: {error}") from None
        parsed.append((re.compile(pattern), replacement))
    return parsed


def setup() -> None:
    if isinstance(params["rules"], list):
        params["rules"] = "\n".join(params["rules"])
    parse_rules(params["rules"])


def output_modifier(text: str) -> str:
    for pattern, replacement in parse_rules(params["rules"]):
        text = pattern.sub(replacement, text)
    return text


def ui() -> None:
    import gradio as gr

    usage = "One a line: `pattern => replacement`"

    def change(rules: str) -> Any:
        try:
            parse_rules(rules)
        except ValueError as error:
            return gr.update(info=f"Not applied, because of {error}")
        params["rules"] = rules
        return gr.update(info=usage)

    box = gr.Textbox(lambda: params["rules"], label="Rules", info=usage, lines=3, interactive=True)
    box.change(change, box, box, api_visibility="private", show_progress="hidden", trigger_mode="always_last")

"""Steer a character's mood: each reply goes on from an opening that the reader does not see."""

from typing import Any

params: dict[str, Any] = {"display_name": "Character bias", "bias": "*smiles warmly*"}


def bot_prefix_modifier(prefix: str) -> str:
    return f"{prefix} {params['bias']}" if params["bias"] else prefix


def ui() -> None:
    import gradio as gr

    def change(bias: str) -> None:
        params["bias"] = bias.strip()

    box = gr.Textbox(lambda: params["bias"], label="Hidden opening", info="Empty turns it off.", interactive=True)
    box.change(change, box, api_visibility="private", trigger_mode="always_last")

"""How Gradio runs the page's scripts: as components, and when the page loads."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Final

import gradio as gr

from modules.ui.assets import SCRIPTS

# An `import()` in these scripts would resolve a relative URL against Gradio's own file, and not against the page.
_ENTRY_POINT: Final = f"import(new URL({json.dumps(SCRIPTS.url('page.js'))}, document.baseURI))"


def add_component(spec: Mapping[str, Any], functions: Sequence[Callable[..., Any]], elem_id: str | None) -> None:
    """Add a `gr.HTML` whose content `startWidget` in page.js draws. Its template is empty, so Gradio redraws nothing.

    The script calls each function by its `__name__`, with one argument. Gradio runs it in a thread, unless it is async.
    """
    gr.HTML(
        value=dict(spec),
        html_template="",
        js_on_load=f"{_ENTRY_POINT}.then((page) => page.startWidget(element, server, props.value))",
        server_functions=list(functions),
        apply_default_css=False,
        elem_classes="loom",
        elem_id=elem_id,
    )


def arrange_sidebars_on_load(blocks: gr.Blocks, sidebars: Sequence[gr.Sidebar]) -> None:
    _on_load(blocks, f"async () => (await {_ENTRY_POINT}).arrangeSidebars()", sidebars)


def run_on_load(blocks: gr.Blocks, script: str) -> None:
    """Run a classic script, whose function declarations are global."""
    element = f"Object.assign(document.createElement('script'), {{ text: {json.dumps(script)} }})"
    _on_load(blocks, f"() => {{ document.head.append({element}) }}")


def _on_load(blocks: gr.Blocks, function: str, outputs: Sequence[Any] = ()) -> None:
    # Not queued: Gradio's browser client loses the answer to an event that joins the queue just as another one ends.
    blocks.load(None, None, list(outputs), js=function, api_visibility="private", queue=False, show_progress="hidden")

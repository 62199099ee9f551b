"""The page's layout: the tabs, with chats on the left and settings on the right."""

import html
import logging
from collections.abc import Iterator
from typing import Any, Final

import gradio as gr

from modules.errors import ExtensionError
from modules.extensions import Extension
from modules.ui.assets import SCRIPTS, UI, read_asset
from modules.ui.chat.options import build_chat_options
from modules.ui.chat.tab import ChatTab
from modules.ui.chat_list.widget import build_chat_list
from modules.ui.gradio_adapter.components import arrange_sidebars_on_load, run_on_load
from modules.ui.gradio_adapter.fence import FencedBlocks
from modules.ui.header.widget import build_header
from modules.ui.library.tab import build_library
from modules.ui.models.tab import build_model_tab
from modules.ui.notebook.options import build_story_options
from modules.ui.notebook.tab import DocumentTab
from modules.ui.settings.panel import build_settings_panel
from modules.ui.settings.values import PageSettings
from modules.workspace.workspace import Workspace

logger = logging.getLogger(__name__)

# In the order of the cascade.
_STYLES: Final = (
    "gradio_adapter/gradio.css",
    "page.css",
    "header/header.css",
    "shared/controls.css",
    "shared/icons.css",
    "chat/tab.css",
    "shared/markdown.css",
    "chat_list/chat_list.css",
    "shared/options_form.css",
    "library/tab.css",
    "notebook/tab.css",
    "loom/loom.css",
    "models/tab.css",
    "settings/settings.css",
)


def build_page(workspace: Workspace, tab: str) -> gr.Blocks:
    with_ui = [extension for extension in workspace.extensions if extension.has("ui")]
    page_settings = PageSettings(workspace)
    with FencedBlocks(title="Tokenloom", analytics_enabled=False, fill_width=True) as page:
        build_header(workspace)
        # Wrapped, because a script cannot select a tab that has moved to the overflow menu.
        with gr.Tabs(selected=tab, elem_id="modes", overflow_behavior="wrap"):
            with gr.Tab("Chat", id="chat"):
                ChatTab(workspace, page_settings)
            with gr.Tab("Notebook", id="notebook"):
                DocumentTab(workspace, page_settings, "notebook")
            with gr.Tab("Default", id="default"):
                DocumentTab(workspace, page_settings, "default")
            with gr.Tab("Characters", id="library"):
                build_library(workspace)
            with gr.Tab("Model", id="model"):
                build_model_tab(workspace)
            for extension in with_ui:
                if extension.params.get("is_tab"):
                    with gr.Tab(_title(extension), elem_classes="extension-tab"):
                        _build_extension(extension)
        with gr.Sidebar(label="Chats", open=False, width=260, elem_id="chats") as chats:
            build_chat_list(workspace)
        with gr.Sidebar(label="Settings", open=False, width=320, position="right", elem_id="settings") as settings:
            build_settings_panel(workspace, page_settings, lambda: _build_options(workspace))
            for extension in with_ui:
                if not extension.params.get("is_tab"):
                    with gr.Accordion(_title(extension), open=False):
                        _build_extension(extension)
        arrange_sidebars_on_load(page, [chats, settings])
        for script in _contributions(workspace, "custom_js"):
            run_on_load(page, script)
    return page


def page_options(workspace: Workspace, tab: str) -> dict[str, Any]:
    """Return the theme and the head, which Gradio takes when the page is mounted and ignores on `Blocks`."""
    fonts: dict[str, Any] = {"font": ["system-ui", "sans-serif"], "font_mono": ["ui-monospace", "monospace"]}
    theme = gr.themes.Base(primary_hue="teal", secondary_hue="teal", neutral_hue="zinc", **fonts)
    folder = f'<meta name="tokenloom-folder" content="{html.escape(workspace.store.folder_id)}">'
    hidden_tabs = ("library/", "models/", "notebook/" if tab == "chat" else "chat/")
    styles = [*map(read_asset, _STYLES), *_contributions(workspace, "custom_css")]
    return {
        "theme": theme.set(color_accent="*primary_600", body_text_color_subdued="*neutral_500"),
        "head": folder + SCRIPTS.preloads(last=hidden_tabs) + "".join(f"<style>{css}</style>" for css in styles),
        "favicon_path": str(UI / "icon.svg"),
        "footer_links": [],
    }


def _build_options(workspace: Workspace) -> None:
    build_chat_options(workspace)
    build_story_options(workspace)


def _title(extension: Extension) -> str:
    return str(extension.params.get("display_name", extension.name.replace("_", " ").capitalize()))


def _build_extension(extension: Extension) -> None:
    try:
        extension.call("ui")
    except ExtensionError as error:
        logger.error("%s", error)
        gr.Textbox(str(error), label="Error", interactive=False)


def _contributions(workspace: Workspace, hook: str) -> Iterator[str]:
    for extension in workspace.extensions:
        try:
            if extension.has(hook):
                yield extension.call(hook, returns=str)
        except ExtensionError as error:
            logger.error("%s", error)

"""Put the page, and Gradio's own API, on the web application."""

import os
import sys
from typing import Final

import gradio as gr
from fastapi import FastAPI

from modules.core.limits import MOST_JOBS
from modules.ui.assets import SCRIPTS
from modules.ui.gradio_adapter.cancelling import add_cancel_route
from modules.ui.gradio_adapter.fence import GradioRoutes
from modules.ui.gradio_adapter.textgen_endpoint import add_textgen
from modules.ui.page import build_page, page_options
from modules.ui.transfers import transfer_routes
from modules.workspace.workspace import Workspace

_SESSIONS_KEPT: Final = 100  # each call of /textgen makes one, with a copy of the page and the prompt


def mount_page(app: FastAPI, workspace: Workspace, tab: str) -> None:
    """Mount the page. Call this last, because Gradio takes every path that is left."""
    # Else Gradio tabulates its monitoring figures with pandas after every event, even with monitoring off.
    os.environ.setdefault("GRADIO_ANALYTICS_CACHE_FREQUENCY", str(sys.maxsize))
    os.environ.setdefault("GRADIO_ANALYTICS_MAX_EVENTS", "1")
    blocks = build_page(workspace, tab)
    with blocks:
        add_textgen(workspace, blocks)
    blocks.queue(max_size=MOST_JOBS)
    blocks.state_session_capacity = _SESSIONS_KEPT
    # Gradio's idle queue wakes a thousand times a second, which costs a tenth of the decoding speed on two cores.
    blocks._queue.sleep_when_free, blocks._queue.progress_update_sleep_when_free = 0.03, 0.1
    add_cancel_route(app, blocks)
    app.add_middleware(GradioRoutes, with_files=any(extension.has("ui") for extension in workspace.extensions))
    app.include_router(transfer_routes(workspace))
    app.include_router(SCRIPTS.routes())
    gr.mount_gradio_app(
        app,
        blocks,
        "/",
        blocked_paths=[str(workspace.content.data_dir)],
        enable_monitoring=False,
        run_history=False,
        ssr_mode=False,
        mcp_server=False,
        **page_options(workspace, tab),
    )

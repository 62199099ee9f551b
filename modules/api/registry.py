"""Every protocol's routes."""

from collections.abc import Callable, Sequence
from typing import Final

from fastapi import APIRouter

from modules.api.openai.routes import openai_routes
from modules.api.request_tracker import RequestTracker
from modules.api.textgen.gradio3 import gradio3_routes
from modules.api.textgen.internal import internal_routes
from modules.api.textgen.switching import switching_routes
from modules.workspace.workspace import Workspace

ROUTES: Final[Sequence[Callable[[Workspace, RequestTracker], APIRouter]]] = (
    openai_routes,
    internal_routes,
    gradio3_routes,
    switching_routes,
)

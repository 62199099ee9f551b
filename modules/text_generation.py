"""`generate_reply`: write a reply to a prompt, to several prompts, or to a chat."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

from modules.conversation.service import ChatTurn
from modules.core.messages import Chat, Message, Prompt, Tools
from modules.core.openai_messages import from_openai
from modules.core.settings import Settings
from modules.errors import InputError
from modules.extensions import Hooks
from modules.extensions.hooks import as_extensions
from modules.filters import Filter
from modules.generation.loop import Generation, Request, start_generation
from modules.models.model import Model

ChatMessages = Sequence[Mapping[str, Any] | Message]


def generate_reply(
    model: Model,
    prompt_or_prompts: Prompt | Sequence[Prompt] | ChatMessages,
    *,
    extensions: Iterable[object] = (),
    filters: Sequence[Filter] | Sequence[Sequence[Filter] | None] | None = (),
    tools: Tools = (),
    tool_choice: str | Mapping[str, Any] = "auto",
    enable_thinking: bool | None = None,
    **settings: Any,
) -> Generation:
    """Start writing, and return an iterator over the reply as it grows. Bad input raises here, before any work."""
    chosen = Settings.parse(settings)
    if _is_chat(prompt_or_prompts):
        options = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        messages = from_openai(cast(ChatMessages, prompt_or_prompts))
        chat = Chat(
            messages, tools=_checked_tools(tools, tool_choice), tool_choice=tool_choice, template_options=options
        )
        turn = ChatTurn(model, chat, chosen, extensions=as_extensions(extensions))
        turn.modify_input()
        return turn.start(filters=_filter_lists(filters, None)[0])
    if tools or tool_choice != "auto" or enable_thinking is not None:
        raise InputError("tools, tool_choice and enable_thinking need a list of chat messages as the prompt.")
    given: Any = prompt_or_prompts
    is_batch = isinstance(given, list | tuple) and not any(isinstance(item, int) for item in given[:1])
    prompts = list(given) if is_batch else [given]
    filter_lists = _filter_lists(filters, len(prompts) if is_batch else None)
    hooks = Hooks.of(extensions, chosen)
    chosen = hooks.modify_state()
    prompts = [hooks.modify_input(prompt) if isinstance(prompt, str) else prompt for prompt in prompts]
    return start_generation(model, Request(prompts, chosen, hooks), filter_lists)


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(item, Mapping | Message) for item in prompt[:1])


def _checked_tools(tools: Tools, choice: object) -> Tools:
    def is_named(tool: object) -> bool:
        return isinstance(tool, Mapping) and isinstance(tool.get("function"), Mapping) and "name" in tool["function"]

    if not all(map(is_named, tools)) or not (is_named(choice) or choice in ("auto", "none", "required")):
        raise InputError('tools and tool_choice take OpenAI\'s form: {"type": "function", "function": {"name": ...}}.')
    return tools


def _filter_lists(filters: Any, batch: int | None) -> list[Sequence[Filter]]:
    """Return a list for each prompt. `batch` is how many there are, or None for a single one."""
    count = 1 if batch is None else batch
    if filters is None or (isinstance(filters, list | tuple) and not filters):
        return [()] * count
    lists = [filters] if batch is None else filters
    if not isinstance(lists, list | tuple) or len(lists) != count or not all(map(_is_filter_list, lists)):
        shape = "a list" if batch is None else f"one list for each of the {batch} prompts"
        raise InputError(f"filters takes {shape} of modules.filters.Filter objects.")
    return [own or () for own in lists]


def _is_filter_list(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(isinstance(item, Filter) for item in value))

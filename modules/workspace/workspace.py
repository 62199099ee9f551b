"""Everything that the page and the APIs share while the server runs."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

from modules.chat.chats import Chats
from modules.chat.editing import Editor
from modules.chat.previews import Previews
from modules.chat.setup import ChatSetups
from modules.core.files import read_mapping
from modules.core.load_options import DEFAULT_MODEL, load_options
from modules.core.messages import Prompt
from modules.core.settings import Settings
from modules.extensions import Extension, load_extension
from modules.model_manager.catalogue import Catalogue
from modules.model_manager.host import ModelHost
from modules.model_manager.launcher import Launcher
from modules.models.model import Model
from modules.notebook.continuations import Continuations
from modules.notebook.documents import Documents
from modules.replies.writer import Writer
from modules.storage.content import Content
from modules.storage.database import Store, StoredMessage, open_store
from modules.storage.database.layout import STATES
from modules.storage.database.locking import exclusive_use
from modules.workspace.maintenance.daily import DailyMaintenance

logger = logging.getLogger(__name__)


class Workspace:
    def __init__(
        self,
        content: Content,
        store: Store,
        host: ModelHost,
        extensions: Sequence[Extension] = (),
        launcher: Launcher | None = None,
    ) -> None:
        self.launcher = launcher or Launcher(store, Catalogue.under(content.data_dir))
        self.content, self.store, self.host, self.extensions = content, store, host, extensions
        self.resources = ExitStack()
        """What is released on closing, once the replies are saved."""
        self.resources.enter_context(closing(store))
        self.writer = Writer(host, store)
        self.setups = ChatSetups(store, content, host, extensions)
        self.chats = Chats(store, self.writer, self.setups)
        self.editor = Editor(store, self.writer, self.setups)
        self.previews = Previews(store, host, self.writer, self.chats)
        self.documents = Documents(store, self.writer)
        self.continuations = Continuations(self.documents, store, self.writer, content, extensions)

    def last_reply(self, conversation: int) -> StoredMessage | None:
        """Return the last reply on the branch that a chat or a document shows."""
        return next((each for each in reversed(self.store.branch(conversation)) if each.role == "assistant"), None)

    def next_prompt(self, conversation: int, model: Model, settings: Settings) -> tuple[Prompt, dict[str, Any]]:
        """Return what Regenerate would send in a chat, or Generate at the end of a document, and its settings."""
        if self.store.conversation(conversation).kind == "chat":
            written = self.chats.last_prompt(model, conversation, settings)
            return written.prompt, written.settings.model_dump()
        story = self.continuations.story(model, conversation, None, settings)
        return story.prompt, story.settings.model_dump()

    def close(self) -> None:
        self.previews.stop_reading()
        self.writer.close()
        self.resources.close()
        self.host.close()


def open_workspace(flags: Namespace) -> Workspace:
    content = Content(flags.user_data_dir)
    with ExitStack() as resources:
        resources.enter_context(exclusive_use(content.data_dir, "Stop it, or pass another --user-data-dir."))
        extensions = _load_extensions(flags, content)
        store = resources.enter_context(closing(open_store(content.data_dir)))
        resources.enter_context(closing(DailyMaintenance(store, states := content.data_dir / STATES)))
        first = flags.model or store.preference("model", DEFAULT_MODEL)
        catalogue = Catalogue.under(content.data_dir, flags.model_dir, flags.lora_dir)
        launcher = Launcher(store, catalogue, states, first, load_options(flags))
        workspace = Workspace(content, store, ModelHost(first, launcher.load), extensions, launcher)
        workspace.resources = resources.pop_all()  # these include the store
    return workspace


def _load_extensions(flags: Namespace, content: Content) -> list[Extension]:
    """In the settings file, `NAME-key` overrides `params[key]` of the extension NAME."""
    path = flags.settings or content.data_dir / "settings.yaml"
    values = read_mapping(path) if flags.settings or path.is_file() else {}
    if unknown := [key for key in values if "-" not in key]:
        logger.warning("%s: ignoring %r. Only keys of the form EXTENSION-param are read.", path.name, unknown)
    extensions = []
    for name in dict.fromkeys(flags.extensions):
        prefix = f"{name}-".casefold()
        params = {key[len(prefix) :]: value for key, value in values.items() if key.casefold().startswith(prefix)}
        extensions.append(load_extension(name, content, params))
    return extensions

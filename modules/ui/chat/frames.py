"""What the transcript draws."""

from modules.notebook.passage import Span
from modules.storage.database import StoredMessage
from modules.storage.database.intents import is_done
from modules.storage.database.parts import NO_PARTS
from modules.ui.loom.token_view import TokenView
from modules.ui.shared.endings import describe_ending
from modules.ui.shared.field_names import name_fields
from modules.ui.shared.following import Frame, progress
from modules.ui.shared.markdown import Renderer, as_typed
from modules.ui.transfers import picture_url
from modules.workspace.workspace import Workspace


class ChatFrames:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._store = workspace, workspace.store
        self._renderer = Renderer()
        self.tokens = TokenView(workspace)

    def about(self, chat: int) -> Frame:
        """What changes only when a file or an option does."""
        setup, file = self._workspace.setups.of(chat), self._store.conversation(chat).character
        picture = picture_url(self._workspace.content, file) if setup.card.picture else None
        names = {"file": file, "name": setup.context.character.name, "user": setup.context.character.user}
        return {"about": names | {"picture": picture, "warnings": setup.warnings}}

    def frame(self, view: Frame) -> Frame:
        """`count` messages of a `chat`: its last, or those before the place `end`.

        While the browser already has the `live` message's place, only its text is sent. The replies to the messages
        in `loomed` come as tokens too. The request_id that a draft was `sent` with comes back as `stored` once it is.
        """
        chat, count, end, known_live = view["chat"], view["count"], view.get("end"), view.get("live")
        writing, loomed = self._workspace.writer.latest(chat), view.get("loomed", ())
        frame = progress(writing, self._workspace.host) | {"chat": chat}
        if is_done(self._store, view.get("sent")):
            frame["stored"] = view["sent"]
        if writing and writing.accepted and writing.message is None:
            frame["suggestion"] = writing.displayed().text
            if frame["busy"] and known_live == 0:
                return frame | {"live": 0}
            frame["live"] = 0 if frame["busy"] else None
        elif writing and frame["live"]:
            live = writing.displayed()
            thinking, answer = map(self._renderer.growing, (live.reasoning, live.text))
            frame["growing"] = {"thinking": thinking, "html": answer}
            if loomed and self._store.message(chat, frame["live"]).parent in loomed:
                frame["growing"]["tokens"] = self.tokens.reply(chat, Span(writing.content().raw_text, frame["live"]))
            if frame["live"] == known_live:
                return frame
        messages = self._store.branch(chat, -1 if end else count + 1)
        messages, end = (messages[:end], end) if end and end < len(messages) else (messages, None)
        if writing and writing.done and not writing.is_saved:  # the disk is full, but the text can still be copied
            text = writing.displayed().raw_text
            messages = [
                each._replace(text=text, shown=text, parts_json=NO_PARTS, shown_parts_json=None)
                if each.id == writing.message
                else each
                for each in messages
            ]
        drawn = [self._message(chat, message, message.parent in loomed) for message in messages[-count:]]
        drawn = [each | {"ending": ""} if each["id"] == frame.get("live") else each for each in drawn]
        conversation = self._store.conversation(chat)
        frame |= {"title": conversation.title, "is_deleted": conversation.deleted is not None}
        return frame | {"messages": drawn, "more": len(messages) > count, "end": end}

    def _message(self, chat: int, message: StoredMessage, is_loomed: bool) -> Frame:
        is_reply, details = message.role == "assistant", message.details
        raw, thinking, answer = message.message.raw_text, message.displayed.reasoning, message.shown
        return {
            "id": message.id,
            "parent": message.parent,
            "role": message.role,
            "speaker": message.speaker,
            "text": raw,
            "answer": None if answer == raw else answer,
            "html": self._renderer.reply(answer) if is_reply else as_typed(answer),
            "thinking": self._renderer.reply(thinking),
            "tokens": self.tokens.reply(chat, Span(raw, message.id)) if is_loomed and is_reply else None,
            "is_generated": "finish_reason" in details,
            "attachments": [attachment.name for attachment in message.attachments],
            "hidden": bool(message.hidden),
            "created": message.created,
            "model": details.get("model"),
            "ending": describe_ending(details),
            "error": details.get("error") and name_fields(details["error"]),
            "versions": self._store.children(chat, message.parent),
        }

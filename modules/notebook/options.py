"""What a document has besides its text."""

from pydantic import Field

from modules.chat.options import Options, Text


class StoryOptions(Options):
    memory: Text = ""
    note: Text = ""
    note_depth: int = Field(default=3, ge=1, title="The note's depth")
    """How many lines come after the author's note."""
    lorebooks: list[Text] = Field(default=[])
    healing: bool = True
    weave_count: int = Field(default=4, ge=2, le=8, title="The number of continuations")
    weave_length: int = Field(default=40, ge=1, title="The length of a continuation")
    """In tokens."""

"""What a chat has besides its messages and its character."""

from collections.abc import Mapping
from typing import Annotated, Any, Final, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from modules.conversation.chat_formats import Style
from modules.errors import InputError
from modules.models.context_window import require_text

Text = Annotated[str, AfterValidator(require_text)]
INHERITED: Final = frozenset(
    {"persona", "user", "style", "instruction", "system_prompt", "thinking", "thinking_budget"}
)
"""A new chat starts with these as they were last set."""


class Options(BaseModel):
    """The options that each conversation has for itself."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            advice = problem["msg"].removeprefix("Input ").partition(", unable")[0]
            raise InputError(f"{cls.model_fields[name].title or name} {advice}.") from None


class ChatOptions(Options):
    persona: Text = ""
    user: Text = ""
    """The user's name, where there is no persona."""
    style: Style = "instruct"
    instruction: Text = (
        "Below is a conversation. Write the next message of {{char}}, and nothing else.\n\n{{transcript}}"
    )
    system_prompt: Text = ""
    note: Text = ""
    note_depth: int = Field(default=2, ge=0, title="The note's depth")
    """How many messages come after the author's note."""
    lorebooks: list[Text] = []
    thinking: Literal["auto", "on", "off"] = "auto"
    thinking_budget: int = Field(default=0, ge=0, title="The thinking budget")
    """In tokens. 0 sets no limit."""

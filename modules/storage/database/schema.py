"""The tables. Each step takes a database from one version to the next, so a step never changes once it is released."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Final

STEPS: Final = (
    """
    CREATE TABLE conversations (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        kind TEXT NOT NULL,                 -- chat, notebook or default
        character TEXT NOT NULL,
        title TEXT NOT NULL DEFAULT '',
        head INTEGER,                       -- the last message of the branch that is shown
        updated REAL NOT NULL
    );
    CREATE TABLE messages (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        conversation INTEGER NOT NULL REFERENCES conversations,
        parent INTEGER REFERENCES messages,
        role TEXT NOT NULL,                 -- user or assistant
        speaker TEXT NOT NULL,
        text TEXT NOT NULL,                 -- what later prompts get
        shown TEXT NOT NULL,                -- what the reader gets, after extensions
        details TEXT NOT NULL,              -- JSON: how the reply was made and why it ended
        created REAL NOT NULL
    );
    CREATE INDEX messages_by_parent ON messages (parent, conversation);
    CREATE TABLE preferences (name TEXT PRIMARY KEY, value TEXT NOT NULL);
    """,
    """
    ALTER TABLE conversations ADD pinned INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE conversations ADD deleted REAL;
    ALTER TABLE conversations ADD options TEXT NOT NULL DEFAULT '{}';
    ALTER TABLE messages ADD hidden INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE messages ADD attachments TEXT NOT NULL DEFAULT '[]';
    ALTER TABLE messages ADD deleted REAL;
    ALTER TABLE messages ADD followers TEXT;
    CREATE INDEX messages_by_conversation ON messages (conversation);
    CREATE INDEX deleted_messages ON messages (deleted) WHERE deleted IS NOT NULL;

    UPDATE preferences SET name = 'chat_options', value = json_object('user', json(value)) WHERE name = 'user';
    UPDATE conversations SET options = coalesce((SELECT value FROM preferences WHERE name = 'chat_options'), '{}');

    CREATE VIRTUAL TABLE words USING fts5(
        shown, content = messages, content_rowid = id, tokenize = 'unicode61 remove_diacritics 2'
    );
    INSERT INTO words (words) VALUES ('rebuild');
    CREATE TRIGGER index_added AFTER INSERT ON messages BEGIN
        INSERT INTO words (rowid, shown) VALUES (new.id, new.shown);
    END;
    CREATE TRIGGER index_changed AFTER UPDATE OF shown ON messages BEGIN
        INSERT INTO words (words, rowid, shown) VALUES ('delete', old.id, old.shown);
        INSERT INTO words (rowid, shown) VALUES (new.id, new.shown);
    END;
    CREATE TRIGGER index_removed AFTER DELETE ON messages BEGIN
        INSERT INTO words (words, rowid, shown) VALUES ('delete', old.id, old.shown);
    END;
    """,
    """
    -- In a document, a message replaces `removed` characters at `start`. Without a start, it goes at the end.
    ALTER TABLE messages ADD start INTEGER;
    ALTER TABLE messages ADD removed INTEGER NOT NULL DEFAULT 0;
    CREATE TABLE receipts (
        message INTEGER PRIMARY KEY REFERENCES messages ON DELETE CASCADE,
        receipt BLOB NOT NULL,              -- compressed JSON: the model, prompt, settings and seed
        tokens BLOB NOT NULL                -- compressed JSON: each token, with its alternatives
    );

    -- Each output of Default becomes a version of its own, straight under its input.
    UPDATE messages SET parent = (
        WITH RECURSIVE above(id, parent, role) AS (
            SELECT id, parent, role FROM messages AS first WHERE first.id = messages.parent
            UNION ALL SELECT next.id, next.parent, next.role FROM above JOIN messages AS next ON next.id = above.parent
            WHERE above.role = 'assistant')
        SELECT id FROM above WHERE role = 'user')
    WHERE role = 'assistant' AND conversation IN (SELECT id FROM conversations WHERE kind = 'default');
    """,
    """
    -- Tells a browser which data folder its unsent text belongs to.
    INSERT OR REPLACE INTO preferences VALUES ('folder', json_quote(lower(hex(randomblob(8)))));

    CREATE TABLE intents (id INTEGER PRIMARY KEY, request_id TEXT NOT NULL UNIQUE, result TEXT NOT NULL);
    INSERT OR IGNORE INTO intents (request_id, result)
    SELECT json_extract(details, '$.ticket'), 'true' FROM messages WHERE details LIKE '{"ticket": "_%"}' ORDER BY id;

    CREATE TABLE steps (                    -- the undo and redo stacks of documents
        id INTEGER PRIMARY KEY,
        conversation INTEGER NOT NULL REFERENCES conversations ON DELETE CASCADE,
        head INTEGER,
        is_redo INTEGER NOT NULL
    );
    CREATE INDEX steps_by_conversation ON steps (conversation, is_redo);

    ALTER TABLE messages ADD visited REAL NOT NULL DEFAULT 0;            -- when it was last the head
    ALTER TABLE conversations ADD follows_text INTEGER NOT NULL DEFAULT 0; -- whether its title is its first line
    ALTER TABLE conversations ADD discarded INTEGER NOT NULL DEFAULT 0;  -- deleted by the page, as it was never begun
    UPDATE conversations SET discarded = 1 WHERE deleted IS NOT NULL AND kind = 'chat' AND title = '' AND NOT EXISTS (
        SELECT 1 FROM messages WHERE conversation = conversations.id AND json_extract(details, '$.greeting') IS NULL);

    DROP TRIGGER index_added;
    DROP TRIGGER index_changed;
    DROP TRIGGER index_removed;
    DROP TABLE words;

    -- In a chat, `text` and `shown` now hold a message's text part alone. Its other parts are a list in JSON.
    ALTER TABLE messages RENAME attachments TO parts;
    ALTER TABLE messages ADD shown_parts TEXT;                             -- null if the same as parts
    UPDATE messages SET
        parts = parts_of(role, CAST(text AS BLOB), parts),
        shown_parts = nullif(parts_of(role, CAST(shown AS BLOB), parts), parts_of(role, CAST(text AS BLOB), parts)),
        text = CAST(answer_of(role, CAST(text AS BLOB)) AS TEXT),
        shown = CAST(answer_of(role, CAST(shown AS BLOB)) AS TEXT)
    WHERE (parts != '[]' OR instr(text, '<think>') OR instr(shown, '<think>'))
    AND conversation IN (SELECT id FROM conversations WHERE kind = 'chat');

    CREATE VIEW searchable AS SELECT id, conversation, deleted, shown || CASE coalesce(shown_parts, parts)
        WHEN '[]' THEN ''
        ELSE (SELECT coalesce(group_concat(' ' || atom, ''), '') FROM json_tree(coalesce(shown_parts, parts))
              WHERE key IN ('name', 'text'))
        END AS text FROM messages;
    CREATE VIRTUAL TABLE words USING fts5(text, content = '', tokenize = 'unicode61 remove_diacritics 2');
    INSERT INTO words (rowid, text) SELECT id, text FROM searchable;
    CREATE TRIGGER index_added AFTER INSERT ON messages BEGIN
        INSERT INTO words (rowid, text) SELECT id, text FROM searchable WHERE id = new.id;
    END;
    CREATE TRIGGER index_changing BEFORE UPDATE OF shown, parts, shown_parts ON messages BEGIN
        INSERT INTO words (words, rowid, text) SELECT 'delete', id, text FROM searchable WHERE id = old.id;
    END;
    CREATE TRIGGER index_changed AFTER UPDATE OF shown, parts, shown_parts ON messages BEGIN
        INSERT INTO words (rowid, text) SELECT id, text FROM searchable WHERE id = new.id;
    END;
    CREATE TRIGGER index_removing BEFORE DELETE ON messages BEGIN
        INSERT INTO words (words, rowid, text) SELECT 'delete', id, text FROM searchable WHERE id = old.id;
    END;
    """,
)

_REASONING: Final = re.compile(r"((?:\s*<think>)+\s*)(.*?)((?<!\s)\s*+(?:</think>\s*|\Z)|</think>\s*|\Z)", re.DOTALL)


def _parts_of(role: str, text: bytes, attachments: str) -> str:
    parts = [{"type": "attachment", "name": name, "text": body} for name, body in json.loads(attachments)]
    if role == "assistant" and (found := _REASONING.match(text.decode())):
        parts.append({"type": "reasoning", "text": found[2], "before": found[1], "after": found[3]})
    return json.dumps(parts)


def _answer_of(role: str, text: bytes) -> bytes:
    found = role == "assistant" and _REASONING.match(text.decode())
    return found.string[found.end() :].encode() if found else text


# The steps call these, so they never change either. Texts pass as bytes, because SQLite would end one at a NUL.
FUNCTIONS: Final[Mapping[str, Callable[..., str | bytes]]] = {"parts_of": _parts_of, "answer_of": _answer_of}

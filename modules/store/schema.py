"""The tables. Each step takes a database from one version to the next, so a step never changes once it is released."""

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
)

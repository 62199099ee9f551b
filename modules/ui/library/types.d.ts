import type { FieldValue, ServerFunction } from "../shared/types.d.ts";

export type LibraryFile = { kind: string; name: string };
export type Item = { name: string; title: string; own: boolean };

/** A lorebook's entry. `lines` has its lists of keys, each as one line of text. */
export interface Entry {
  lines: Record<string, string>;
  comment?: string;
  [field: string]: unknown;
}

/** The changed fields of an entry, and its `index` among those that were loaded, unless it is new. */
export type EntryEdits = Record<string, FieldValue>;

export interface Fields {
  name?: string;
  world?: string;
  picture?: string | null;
  alternate_greetings?: string[];
  entries?: Entry[];
  [field: string]: unknown;
}

/** `replaced` has the indexes of a card's entries that are copies from its linked lorebook. */
export type Loaded = { fields: Fields; worlds: string[]; replaced: number[] };
type Save = { kind: string; name?: string; changes: object; seen: object; insist: boolean };

export interface LibraryServer {
  listing: ServerFunction<{ kind: string }, { items: Item[] }>;
  load: ServerFunction<{ kind: string; name?: string }, Loaded>;
  summary: ServerFunction<LibraryFile, { title: string | null; blurb: string; picture: string | null }>;
  /** A conflict with another tab's save comes as a `question`. */
  save: ServerFunction<Save, { name: string; question?: string }>;
  remove: ServerFunction<LibraryFile, { trash_id: string }>;
  restore: ServerFunction<LibraryFile & { trash_id: string }>;
}

export interface SavedPromptsServer {
  prompt_names: ServerFunction<void, { names: string[] }>;
  prompt_text: ServerFunction<{ name: string }, { text: string }>;
}

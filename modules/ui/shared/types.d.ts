// Types that all widgets share. Each feature's own types.d.ts describes its Python's server functions.

/** An error message. This type excludes the empty string, so that `if (error)` tells the two kinds of answer apart. */
export type Sentence = `${string}.`;
export type Answer<T = object> = (T & { error?: undefined }) | ({ [K in keyof T]?: undefined } & { error: Sentence });
export type ServerFunction<Intent, T = object> = (intent: Intent) => Promise<Answer<T>>;

export type DocumentKind = "notebook" | "default";
export type Kind = "chat" | DocumentKind;
export type Field = HTMLInputElement | HTMLTextAreaElement | HTMLSelectElement;
export type FieldValue = string | number | boolean | null;
export type Settings = Record<string, FieldValue> & { preset?: string | null; custom_stopping_strings?: string };

/** A false value is left out of the menu. */
export type MenuItem = [label: string, icon: string, action: () => unknown];
export type MenuItems = (MenuItem | false | null | undefined | "")[];

/** The events by which widgets tell each other of changes, each with its detail. */
export interface Events {
  /** A tab began or finished following a reply. */
  busy: undefined;
  /** The list of chats or documents may have changed. */
  chats: undefined;
  /** Another chat or document is shown. */
  conversation: undefined;
  /** Files in the library changed. The detail is the kind of file that was imported, if any. */
  files: string | undefined;
  import: File[];
  menu: { anchor: HTMLElement; items: MenuItem[] };
  /** A newly loaded model is ready. */
  model: undefined;
  notice: { text: string; undo?: () => unknown };
  /** An option of the open chat or document was stored. */
  options: undefined;
  /** A chat or a document was renamed, pinned or deleted. */
  renamed: undefined;
  /** The open document has a new stored version. */
  saved: undefined;
  /** The handlers of these two add the saves that they have under way. */
  "saving-options": Promise<unknown>[];
  "saving-settings": Promise<unknown>[];
  /** The names of the settings that changed. */
  settings: string[];
  /** Show the document's memory, note and lore. */
  story: undefined;
  /** A switch of the model began or ended. */
  switch: undefined;
}

export type ChatCommand = { chat?: number; message?: number; character?: string; is_new?: boolean };
export type DocumentCommand = { document?: number; is_new?: boolean; files?: File[] };
export type EditCommand = { name?: string; fields?: { text: string }; onSaved?: (name: string) => unknown };

/** What each tab can be told to do when it is opened. */
export interface Commands {
  chat: ChatCommand;
  notebook: DocumentCommand;
  default: DocumentCommand;
  library: { kind: string; edit?: EditCommand };
  model: undefined;
}

/** What every frame says about the reply: see following.py. */
export interface Progress {
  busy?: boolean;
  version?: number;
  live?: number | null;
  waiting?: boolean;
  /** The share of the prompt that the model has read, until the reply begins. */
  prefilled?: number | null;
  request_id?: string;
  accepted?: boolean;
  failure?: string | null;
  stored?: string;
  is_deleted?: boolean;
  error?: Sentence;
}

export interface FollowingServer<Frame> {
  generate(intent: object): Promise<Frame>;
  follow(seen: object): Promise<Frame>;
  stop(place: object): Promise<Answer>;
}

export type OptionChange = { conversation?: number; name: string; value: FieldValue; lorebook?: string };
export interface Options {
  values: { lorebooks: string[]; [name: string]: FieldValue | string[] };
  choices: Record<string, string[]>;
}
export interface OptionsServer<T> {
  options: ServerFunction<{ conversation: number }, T>;
  choose: ServerFunction<OptionChange>;
}

type Tags = HTMLElementTagNameMap;
type LastPart<S> = S extends `${string} ${infer Rest}` ? LastPart<Rest> : S;
type TagIn<S> = { [T in keyof Tags]: S extends T | `${T}${"." | "[" | ":"}${string}` ? T : never }[keyof Tags];
/** What a selector finds: an HTMLInputElement for ".search input", and an HTMLElement if it names no tag. */
export type Found<S> = [TagIn<LastPart<S>>] extends [never] ? HTMLElement : Tags[TagIn<LastPart<S>>];

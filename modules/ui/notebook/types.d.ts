import type { SavedPromptsServer } from "../library/types.d.ts";
import type { LoomServer, TokenPlace } from "../loom/types.d.ts";
import type { FollowingServer, Options, Progress, ServerFunction, Settings } from "../shared/types.d.ts";

/** A part of the text. `reply` is the message that generated it, or 0. */
export interface Piece {
  text: string;
  reply: number;
  /** The text that it replaced, while it is typed and not yet collected as an edit. */
  replaced?: string;
  /** Whether typing has cut into it. */
  isChanged?: boolean;
}

/** Replaces the range from `start` to `end`, which count UTF-16 code units. */
export type Change = { start: number; end: number; text: string };
/** A position with the text around it. `start` counts code points, as Python does. */
export type Cursor = { start: number; before: string; after: string };
export type Edit = Cursor & { removed: string; text: string };
export type QueuedEdit = Edit & { request_id: string; document: number | null };

/** The version of a document's text. Only the server reads its parts. */
export type Shape = (number | null)[];
export type Continuation = { message: number; text: string };

/** See frames.py. `pieces` is left out if the browser already has this `shape`. */
export interface DocumentFrame extends Progress {
  document: number;
  shape: Shape;
  title: string;
  head: number | null;
  reply: number;
  written: number;
  versions: number[];
  can_undo: boolean;
  can_redo: boolean;
  strands: Continuation[];
  ending: string;
  pieces?: [text: string, reply: number][];
  growing?: string;
  output?: string;
  is_merged?: boolean;
}

/** A refusal may come without a frame. */
export type FrameOrError = DocumentFrame | (Progress & { document?: undefined; is_merged?: undefined });

export interface TreeRow {
  message: number | null;
  depth: number;
  text: string;
  is_shown: boolean;
  is_reply?: boolean;
  is_fork?: boolean;
}

export interface Measurement {
  prompt: string;
  tokens: number;
  dropped_tokens: number;
  limit: number | null;
  /** How many code points of the text are left out of the prompt. */
  cut: number;
  lore: string[];
  is_exact: boolean;
  warnings: string[];
}

type Of = { document: number | null };

export interface DocumentServer extends FollowingServer<FrameOrError>, LoomServer, SavedPromptsServer {
  show(place: Of): Promise<FrameOrError>;
  open_document(intent: { document?: number; is_new?: boolean }): Promise<FrameOrError>;
  save(intent: Of & { edits: QueuedEdit[]; length: number }): Promise<FrameOrError>;
  walk(intent: Of & { action: string; message?: number | null }): Promise<FrameOrError>;
  look: ServerFunction<Of & { view: string; pages: number; cut: number }, { blocks: string[]; more?: boolean }>;
  tree: ServerFunction<Of, { rows: TreeRow[]; head: number | null }>;
  measure: ServerFunction<Of & { cursor: Cursor | null; settings: Settings }, Measurement>;
  token_at: ServerFunction<Of & { cursor: Cursor }, TokenPlace>;
}

export interface StoryOptions extends Options {
  values: { lorebooks: string[]; memory: string; note: string };
}

import type { ServerFunction } from "../shared/types.d.ts";

export type TokenChoice = { id: number; text: string; kind: string; probability: number | null };
export type TokenPlace = { message: number; index: number };
/** `rank` picks one of the token's alternatives. Null samples it anew. */
export type Branch = TokenPlace & { rank: number | null };
export type ReplyPlace = { conversation: number | null; message: number };

export interface Receipt {
  model: string;
  revision: string | null;
  description: string;
  created: number;
  settings: Record<string, string>;
  extensions: string[];
  thinking: number | null;
  prompt_text: string;
  /** Why there is no prompt, and no `code`. */
  purged: string | null;
  code: Record<string, string> | null;
}

/** The text that the reply and its replay have in common, and how each goes on after it. */
export type ReplayFrame = { done: boolean; same: string; then: string; now: string; changes: string[] };

export interface LoomServer {
  alternatives: ServerFunction<ReplyPlace & TokenPlace, { chosen: TokenChoice; top: TokenChoice[] }>;
  receipt: ServerFunction<ReplyPlace & { origin: string }, Receipt>;
  replay: ServerFunction<ReplyPlace & { request_id: string }>;
  replayed: ServerFunction<{ request_id: string; stop: boolean }, ReplayFrame>;
}

/** The chat or document whose replies the loom shows. */
export interface LoomHost {
  id: number | null;
  branchAt(branch: Branch): unknown;
}

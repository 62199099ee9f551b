import type { Kind, ServerFunction } from "../shared/types.d.ts";

/** A chat or a document. A search result also has the `message` that matched, and an `excerpt` of it. */
export interface Row {
  id: number;
  kind: Kind;
  title: string;
  pinned: boolean;
  updated: number;
  character: string;
  message?: number | null;
  excerpt?: string;
}

export type Listing = { chats: Row[]; more: boolean; deleted?: Row[]; days?: number };
export type Marks = { title?: string; pinned?: boolean; deleted?: boolean };

export interface ChatListServer {
  listing: ServerFunction<{ kind: Kind; query: string; count: number }, Listing>;
  mark: ServerFunction<{ chat: number } & Marks>;
}

import type { SavedPromptsServer } from "../library/types.d.ts";
import type { LoomServer } from "../loom/types.d.ts";
import type * as shared from "../shared/types.d.ts";

export type Attachment = { name: string; text: string };
export type Question = { text: string; opening: string; attachments: Attachment[] };
/** The request that a draft went out with: its text and its number of files, unless it asked for a suggestion. */
export type Sent = { request_id: string; text?: string; files?: number; isSuggestion?: boolean };
export type Draft = Question & { sent: Sent | null };

export type Character = { file: string; name: string; user: string; picture: string | null; warnings: string[] };
export type MessageText = { html: string; thinking: string; tokens?: string | null };

export interface Message extends MessageText {
  id: number;
  parent: number | null;
  role: string;
  speaker: string;
  text: string;
  answer: string | null;
  is_generated: boolean;
  attachments: string[];
  hidden: boolean;
  created: number;
  model: string | null;
  ending: string;
  error: string | null;
  versions: number[];
}

/** See frames.py. A refusal may have no `chat`, and a frame of a growing reply has no `messages`. */
export interface ChatFrame extends shared.Progress {
  chat?: number;
  about?: Character;
  count?: number;
  suggestion?: string;
  growing?: MessageText;
  messages?: Message[];
  more?: boolean;
  end?: number | null;
  title?: string;
}

export interface Preview {
  parts: Record<string, number>;
  tokens: number;
  reply_tokens: number;
  limit: number | null;
  /** Null for a remote model. */
  cached_tokens: number | null;
  cached_text: string;
  new_text: string;
  dropped_messages: number;
  dropped_examples: boolean;
  lore: string[];
  dropped_lore: string[];
}

type PromptIntent = Question & { chat: number | null; settings: shared.Settings };

export interface ChatServer extends shared.FollowingServer<ChatFrame>, LoomServer {
  open_chat(intent: object): Promise<ChatFrame>;
  change(intent: { action: string; message?: number }): Promise<ChatFrame>;
  preview: shared.ServerFunction<PromptIntent, Preview>;
  read_ahead: shared.ServerFunction<PromptIntent>;
}

export interface ChatOptions extends shared.Options {
  values: { lorebooks: string[]; persona: string; template: string; style: string };
  personas: Record<string, string>;
  formats: string[];
  /** The model's own template. */
  own: { label: string; text: string };
}

export type ChatOptionsServer = shared.OptionsServer<ChatOptions> & SavedPromptsServer;

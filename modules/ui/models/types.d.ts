import type { ModelStatus } from "../header/types.d.ts";
import type { ServerFunction } from "../shared/types.d.ts";

export type Usage = { ours: number; free: number; total: number };
/** In tokens a second. `now` has one for each reply that is being written. */
export type Speed = { now: number[]; decode: number | null; prompt: number | null };

export interface Download {
  name: string;
  model: string | null;
  state: "running" | "cancelled" | "failed" | "done";
  done: number;
  total: number;
  speed: number;
  retry_in: number;
  error: string | null;
  /** Why it is downloaded, if the user did not give this very name. */
  note: string;
  /** The size of each file, if the user has to choose one. */
  choices: Record<string, number>;
}

export interface Status extends ModelStatus {
  switches: number;
  removals: number;
  model: string;
  /** The `identity` of the loaded model. */
  loaded?: string;
  description?: string;
  context?: number | null;
  lora?: string[];
  draft?: string | null;
  memory: Usage;
  gpu: Usage | null;
  speed: Speed;
  downloads: Download[];
}

export type Stored = { name: string; from_hub: boolean; is_downloaded?: boolean };
export type Adapter = Stored & { base: string | null };

export interface Model extends Stored {
  title: string;
  kind: "transformers" | "rwkv" | "gguf" | "remote";
  identity: string;
  /** The other program in whose store it is. */
  program: string | null;
  is_elsewhere: boolean;
  options: string[];
  size?: number;
  fits_as?: string | null;
  damage?: string;
  is_unsupported?: boolean;
}

export type Listing = { models: Model[]; adapters: Adapter[]; model_dir: string; lora_dir: string };
export type OptionValues = { lora?: string[]; [option: string]: unknown };

/** `seen` is the count of switches that this tab knows of, by which the server tells a repeated or stale request. */
export type ActionIntent = { seen?: number; name?: string; changes?: OptionValues };
type Switching = "load" | "amend" | "unload" | "cancel_load" | "go_back";
export type Action = Switching | "delete" | "forget" | "start_download" | "cancel_download" | "discard_download";

export interface ModelsServer extends Record<Action, ServerFunction<ActionIntent>> {
  status: ServerFunction<void, Status>;
  listing: ServerFunction<void, Listing>;
  options: ServerFunction<{ name: string }, { title: string; values: OptionValues; draft: string | null }>;
}

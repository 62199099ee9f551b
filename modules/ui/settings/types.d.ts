import type { Answer, FieldValue, ServerFunction, Settings } from "../shared/types.d.ts";

export interface FieldSpec {
  name: string;
  kind: "slider" | "number" | "text" | "switch";
  label: string;
  help: string;
  example: string;
  range: { min?: number; max?: number; step?: number };
}

export interface FieldsServer {
  remember: ServerFunction<{ name: string; value: FieldValue }>;
}

/** `presets` has each one's name, and whether it is the user's own. */
export type PresetAnswer = Answer<{ presets?: [string, boolean][]; with_extras?: string[]; values: Settings }>;

export interface Comparison {
  busy: boolean;
  sides: { text: string; ending: string; error: string | null }[];
  /** Null while the comparison is blind. */
  presets: string[] | null;
}

type RequestId = { request_id: string | null };
type Compare = { presets: string[]; prompt: string; seed: string; as_message: boolean; blind: boolean };
type Prompted = { conversation: number | null; settings: Settings };

export interface PresetsServer {
  presets(): Promise<PresetAnswer>;
  use(intent: { preset: string }): Promise<PresetAnswer>;
  save(intent: { name: string; settings: Settings; everything: boolean }): Promise<PresetAnswer>;
  rename(intent: { preset: string; name: string }): Promise<PresetAnswer>;
  remove: ServerFunction<{ preset: string }, { trash_id: string }>;
  restore: ServerFunction<{ preset: string; trash_id: string }>;
  compare: ServerFunction<RequestId & Compare & Prompted, { seed: string }>;
  follow: ServerFunction<RequestId, Comparison>;
  reveal: ServerFunction<RequestId, Comparison & { presets: string[] }>;
  stop: ServerFunction<RequestId>;
}

/** How many tokens, and what share of the probability, a sampler leaves. */
export type Cut = { sampler: string; left: number; mass: number };
export type Candidate = {
  token: number;
  text: string;
  before: number;
  after: number;
  removed_by: string | null;
  ends: boolean;
};
export type Trace = { context: string; written: string; cuts: Cut[]; candidates: Candidate[] };

export interface SamplerPlotServer {
  trace: ServerFunction<Prompted & { written: number[] }, Trace>;
}

export type Stop = [text: string, source: "field" | "template" | "preset"];
export type MarkedText = { pieces: { text: string; stops: string[]; kept: boolean }[]; winner: string | null };

export interface Inspection {
  /** The field's text before, at and after its mistake. */
  mistake?: [string, string, string];
  stops?: Stop[];
  texts?: MarkedText[];
  ended_at?: string | null;
}

export interface StopBenchServer {
  other_stops: ServerFunction<{ preset: string | null; chat: number | null }, { others: Stop[] }>;
  inspect: ServerFunction<{ field: string; others: Stop[]; conversation: number | null }, Inspection>;
}

import type { ServerFunction } from "../shared/types.d.ts";

export interface ModelStatus {
  state: string;
  label: string;
  name?: string;
  detail?: string;
  path?: string;
  loads?: number;
  fraction?: number | null;
  failure?: string;
  previous?: string | null;
}

export interface HeaderServer {
  status: ServerFunction<void, ModelStatus>;
  go_back: ServerFunction<void>;
}

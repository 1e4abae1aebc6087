// The API's answers, as openapi.json describes them.

export type Figure = number | null;
export type Severity = "error" | "warning" | "info";

export interface Problem {
  code: string;
  severity: Severity;
  since: string;
  topic?: string;
  partition?: number;
  offset?: number;
  message: string;
  remedy: string;
}

export interface Priority {
  name: string;
  ready: number;
  running: number;
  blocked: number;
  parked: number;
  oldest_ready_age_seconds: Figure;
}

export interface Queue {
  name: string;
  time: string;
  paused: boolean | null;
  unread: Figure;
  ready: Figure;
  running: Figure;
  blocked: Figure;
  parked: Figure;
  arrived_total: Figure;
  done_total: Figure;
  dead_total: Figure;
  failed_total: Figure;
  workers: Figure;
  staged_bytes: Figure;
  parked_bytes: Figure;
  priorities: Priority[];
  problems: Problem[];
  services: { service: string; name: string; active: boolean }[];
}

export interface Decision {
  service: string;
  current: number;
  desired: number;
  reason: string;
  time: string;
  stale: boolean;
}

export interface Details {
  topics: string;
  group: string;
  handler: string;
  delivery: string;
  order: string;
  dead_letter: string;
  max_staged_bytes: number;
  max_parked_bytes: number;
  scales: Decision[] | null;
}

export interface Partition {
  topic: string;
  partition: number;
  committed: Figure;
  end: Figure;
  unread: Figure;
  holder: Figure;
  holder_state: string | null;
}

export interface Excerpt {
  text: string;
  encoding: "utf-8" | "base64";
  bytes: number;
  truncated: boolean;
}

export interface Contents {
  key: Excerpt | null;
  value: Excerpt | null;
  headers: { name: Excerpt; value: Excerpt | null }[];
  trace_id: string | null;
  trace_url: string | null;
}

export interface Message {
  address: string;
  state: "absent" | "out" | "behind" | "delayed" | "retrying" | "held" | "dying" | "paused";
  words: string;
  priority: string | null;
  attempts: Figure;
  error: string | null;
  failed_at: string | null;
  record: Contents | null;
}

export interface Letter {
  id: string;
  address: string;
  reason: string;
  attempts: number;
  error: string;
  failed_at: string;
  redriven: boolean;
  record: Contents;
}

export interface Letters {
  total: number;
  redriven: number;
  letters: Letter[];
  next: string | null;
}

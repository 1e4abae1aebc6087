// Generated from openapi.json by `npm run types`.

/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Encoding".
 */
export type Encoding = "utf-8" | "base64";
/**
 * `out` is ready or running; `absent` is finished or not read yet.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "MessageState".
 */
export type MessageState = "absent" | "out" | "behind" | "delayed" | "retrying" | "held" | "dying" | "paused";
/**
 * Sorts the worst first.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Severity".
 */
export type Severity = "error" | "warning" | "info";

export interface Schemas {
  [k: string]: unknown;
}
/**
 * The beginning of some bytes.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Excerpt".
 */
export interface Excerpt {
  /**
   * The size of the whole.
   */
  bytes: number;
  encoding: Encoding;
  text: string;
  truncated: boolean;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Failure".
 */
export interface Failure {
  /**
   * The cause and, after a semicolon, the remedy.
   */
  error: string;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Letter".
 */
export interface Letter {
  /**
   * Where the message came from.
   */
  address: string;
  attempts: number;
  error: string;
  failed_at: string;
  id: string;
  reason: string;
  record: Record;
  redriven: boolean;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Record".
 */
export interface Record {
  /**
   * The first 100.
   */
  headers: RecordHeader[];
  key: Excerpt | null;
  trace_id: string | null;
  /**
   * From `console.trace_url`.
   */
  trace_url: string | null;
  value: Excerpt | null;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "RecordHeader".
 */
export interface RecordHeader {
  name: Excerpt;
  value: Excerpt | null;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "LetterPage".
 */
export interface LetterPage {
  letters: Letter[];
  /**
   * The `after` of the next page.
   */
  next: string | null;
  /**
   * How many of those are redriven already.
   */
  redriven: number;
  /**
   * How many match, on all pages.
   */
  total: number;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Message".
 */
export interface Message {
  /**
   * `topic/partition/offset`.
   */
  address: string;
  attempts: number | null;
  error: string | null;
  failed_at: string | null;
  priority: string | null;
  record: Record | null;
  state: MessageState;
  /**
   * Where it is, and why.
   */
  words: string;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "ParkedPage".
 */
export interface ParkedPage {
  messages: Message[];
  total: number;
}
/**
 * Without either field, the whole queue.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Part".
 */
export interface Part {
  partition?: number | null;
  topic?: string | null;
}
/**
 * A partition, and the message that holds its commit.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "PartitionDetail".
 */
export interface PartitionDetail {
  committed: number | null;
  end: number | null;
  /**
   * The offset of the oldest unfinished message, if it is staged.
   */
  holder: number | null;
  /**
   * Where that message is, and why.
   */
  holder_state: string | null;
  partition: number;
  topic: string;
  unread: number | null;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "PartitionList".
 */
export interface PartitionList {
  partitions: PartitionDetail[];
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "PartitionStatus".
 */
export interface PartitionStatus {
  committed: number | null;
  end: number | null;
  partition: number;
  topic: string;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "PriorityStatus".
 */
export interface PriorityStatus {
  blocked: number;
  name: string;
  oldest_ready_age_seconds: number | null;
  parked: number;
  ready: number;
  running: number;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Problem".
 */
export interface Problem {
  /**
   * One of the codes of the runbook.
   */
  code: string;
  message: string;
  offset?: number;
  partition?: number;
  remedy: string;
  severity: Severity;
  since: string;
  topic?: string;
  /**
   * With `offset`, a range of offsets that ends before this one.
   */
  until?: number;
}
/**
 * A figure that could not be measured is null, and a problem says why.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Queue".
 */
export interface Queue {
  /**
   * The sum of the partitions' ends, which grows as records arrive.
   */
  arrived_total: number | null;
  /**
   * Waiting for their key's turn.
   */
  blocked: number | null;
  dead_total: number | null;
  done_total: number | null;
  /**
   * Attempts that were spent without success.
   */
  failed_total: number | null;
  name: string;
  /**
   * Includes messages that wait for their dead letter to be written.
   */
  parked: number | null;
  parked_bytes: number | null;
  partitions: PartitionStatus[];
  paused: boolean | null;
  priorities: PriorityStatus[];
  /**
   * The worst first.
   */
  problems: Problem[];
  ready: number | null;
  /**
   * Claimed by a worker.
   */
  running: number | null;
  services: ServiceStatus[];
  staged_bytes: number | null;
  /**
   * When it was measured, on Redis's clock.
   */
  time: string;
  unknown_priority_total: number | null;
  /**
   * In Kafka and not staged.
   */
  unread: number | null;
  /**
   * How many of the others are in or behind a transaction that is still open.
   */
  unread_behind_transaction: number | null;
  /**
   * How many of those are in paused topics and partitions, or beyond the boundary of a drain.
   */
  unread_paused: number | null;
  workers: number | null;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "ServiceStatus".
 */
export interface ServiceStatus {
  /**
   * False while it stands by for the lease.
   */
  active: boolean;
  /**
   * Host and process id.
   */
  name: string;
  service: string;
}
/**
 * The settings that explain a queue's figures, and its wanted replicas.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "QueueDetails".
 */
export interface QueueDetails {
  dead_letter: string;
  delivery: string;
  group: string;
  handler: string;
  max_parked_bytes: number;
  max_staged_bytes: number;
  name: string;
  order: string;
  /**
   * Null while Redis does not answer.
   */
  scales: ScaleDecision[] | null;
  topics: string;
}
/**
 * The wanted replicas of one service, and when that was decided.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "ScaleDecision".
 */
export interface ScaleDecision {
  /**
   * The messages that wait for this service.
   */
  backlog: number;
  /**
   * The replicas that Redis has heard from.
   */
  current: number;
  desired: number;
  queue: string;
  reason: string;
  service: "worker" | "ingestor";
  /**
   * The decision is too old to act on.
   */
  stale: boolean;
  time: string;
}
/**
 * Either `all`, or at least one filter.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "RedriveRequest".
 */
export interface RedriveRequest {
  all?: boolean;
  /**
   * Only count.
   */
  dry_run?: boolean;
  /**
   * A part of the error, in any letter case.
   */
  error?: string | null;
  ids?: string[];
  /**
   * Also run letters whose key has had a later message.
   */
  include_superseded?: boolean;
  reason?: "rejected" | "exhausted" | "crashed" | "invalid" | "unknown" | null;
  /**
   * Failed at or after this.
   */
  since?: string | null;
  /**
   * Failed before this.
   */
  until?: string | null;
}
/**
 * What a redrive came to, in letters.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "RedriveResult".
 */
export interface RedriveResult {
  dry_run: boolean;
  matched: number;
  /**
   * Copied, or in a dry run to be copied.
   */
  redriven: number;
  /**
   * What was done, in words.
   */
  result: string;
  /**
   * Redriven before, or further letters of a message that is copied once.
   */
  skipped: number;
  /**
   * Left out, since they would undo a later message of their key.
   */
  superseded: Superseded[];
}
/**
 * A letter whose partition has a later record of its key that is not dead itself.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Superseded".
 */
export interface Superseded {
  /**
   * The offset of the newest such record.
   */
  by_offset: number;
  id: string;
  offset: number;
  partition: number;
  topic: string;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Result".
 */
export interface Result {
  /**
   * What was done, in words.
   */
  result: string;
}
/**
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "Status".
 */
export interface Status {
  queues: Queue[];
}
/**
 * How many replicas the lag monitor wants of one service.
 *
 * This interface was referenced by `Schemas`'s JSON-Schema
 * via the `definition` "WantedReplicas".
 */
export interface WantedReplicas {
  /**
   * The messages that wait for this service.
   */
  backlog: number;
  /**
   * The replicas that Redis has heard from.
   */
  current: number;
  desired: number;
  queue: string;
  reason: string;
  service: "worker" | "ingestor";
}

// Generated from the server's schema by `make types`. Do not edit.

export type Wire = ClientFrame | ServerFrame | HttpBody;
export type ClientFrame = Hello | Send | Prepare | Check | Cancel | Answer | Confirm | Ping;
export type ServerFrame =
  | Ready
  | TurnStarted
  | Delta
  | TurnStep
  | ToolEvent
  | TurnDone
  | Logits
  | Status
  | Models
  | Checked
  | Heartbeat
  | ErrorFrame;
export type HttpBody = SessionPage | SessionSummary | StoredSession;

export interface Hello {
  type: "hello";
  token?: string | null;
  cursor?: string | null;
}
export interface Send {
  type: "send";
  content?: string | (TextPart | ImagePart | FilePart)[] | null;
  messages?: SentMessage[] | null;
  parent?: string | null;
  options?: Options;
  turn: string;
  reply?: boolean;
  interrupt?: boolean;
}
export interface TextPart {
  type: "text";
  text: string;
}
export interface ImagePart {
  type: "image_url";
  image_url: ImageUrl;
}
export interface ImageUrl {
  url: string;
  detail?: "low";
}
/**
 * Only a client sends one. The server stores its text in its place.
 */
export interface FilePart {
  type: "file";
  file: File;
}
export interface File {
  file_data: string;
  filename?: string;
}
export interface SentMessage {
  role: "system" | "user" | "assistant" | "tool";
  content?: string | (TextPart | ImagePart | FilePart)[] | null;
  reasoning?: string | null;
  tool_calls?: ToolCall[] | null;
  tool_call_id?: string | null;
  ephemeral?: boolean | null;
  inline?: boolean | null;
  metadata?: {
    [k: string]: unknown;
  } | null;
}
export interface ToolCall {
  id: string;
  type?: "function";
  function: FunctionCall;
}
export interface FunctionCall {
  name: string;
  arguments: string;
}
export interface Options {
  model?: string | null;
  assistant?: string | null;
  max_tokens?: number | null;
  min_tokens?: number | null;
  reasoning_tokens?: number | null;
  stop?: string | string[] | null;
  stop_token_ids?: number[] | null;
  overflow?: ("trim" | "compact" | "error") | null;
  temperature?: number | null;
  top_k?: number | null;
  top_p?: number | null;
  min_p?: number | null;
  temperature_last?: boolean | null;
  xtc_probability?: number | null;
  xtc_threshold?: number | null;
  seed?: number | null;
  repetition_penalty?: number | null;
  presence_penalty?: number | null;
  frequency_penalty?: number | null;
  penalty_last_n?: number | null;
  dry_multiplier?: number | null;
  dry_base?: number | null;
  dry_allowed_length?: number | null;
  dry_penalty_last_n?: number | null;
  dry_sequence_breakers?: string[] | null;
  bad_words?: string[] | null;
  logit_bias?: {
    [k: string]: number;
  } | null;
  word_bias?: {
    [k: string]: number;
  } | null;
  soft_prompt?: string | SoftTable | null;
  beams?: number | null;
  length_penalty?: number | null;
  draft_tokens?: number | null;
  logprobs?: number | null;
  prompt_logprobs?: number | null;
  logits?: boolean | null;
  prompt_logits?: boolean | null;
  tools?: Tool[] | null;
  tool_choice?: ("auto" | "none" | "required") | NamedTool | null;
  allowed_tools?: string[] | null;
  parallel_tool_calls?: boolean | null;
  json_schema?: {
    [k: string]: unknown;
  } | null;
  template_args?: {
    [k: string]: unknown;
  } | null;
}
export interface SoftTable {
  shape: number[];
  data: string;
}
export interface Tool {
  type?: "function";
  function: FunctionDefinition;
}
export interface FunctionDefinition {
  name: string;
  description?: string | null;
  parameters?: {
    [k: string]: unknown;
  } | null;
  strict?: boolean | null;
}
export interface NamedTool {
  type?: "function";
  function: FunctionName;
}
export interface FunctionName {
  name: string;
}
export interface Prepare {
  type: "prepare";
  content?: string | (TextPart | ImagePart | FilePart)[] | null;
  messages?: SentMessage[] | null;
  parent?: string | null;
  options?: Options;
}
/**
 * Asks whether this input would be accepted, and how long its prompt is.
 */
export interface Check {
  type: "check";
  content?: string | (TextPart | ImagePart | FilePart)[] | null;
  messages?: SentMessage[] | null;
  parent?: string | null;
  options?: Options;
  turn: string;
}
export interface Cancel {
  type: "cancel";
  turn: string;
}
/**
 * Asks a turn to stop reasoning, and answer.
 */
export interface Answer {
  type: "answer";
  turn: string;
}
/**
 * The user's answer to a tool call that waits for one.
 */
export interface Confirm {
  type: "confirm";
  turn: string;
  call: string;
  allow: boolean;
}
export interface Ping {
  type: "ping";
}
export interface Ready {
  type: "ready";
  session: string;
  seq: number;
  cursor: string;
  resumed: boolean;
  model: string;
  limits: Limits;
  defaults: Options;
  fixed_system: boolean;
  images: boolean;
  soft_prompts: string[];
  models: ModelChoice[];
  model_patterns: string[];
  assistants?: string[];
  assistant?: string;
  client_options?: string[];
  tools?: ToolStatus[];
  head?: string;
  messages?: Message[];
}
export interface Limits {
  context: number;
  frame_bytes: number;
  file_bytes: number;
  session_bytes: number;
  frames_per_second: number;
  turns: number;
}
export interface ModelChoice {
  name: string;
  context: number | null;
  images: boolean;
  loaded: boolean;
  downloaded: boolean;
}
export interface ToolStatus {
  turn: string;
  call: string;
  name: string;
  arguments: string;
  status: "confirm" | "running" | "done" | "failed" | "declined";
}
export interface Message {
  id: string;
  parent: string;
  turn: string;
  role: "system" | "user" | "assistant" | "tool";
  content: string | (TextPart | ImagePart)[];
  reasoning?: string;
  tool_calls?: Call[];
  tool_call_id?: string;
  ephemeral?: boolean;
  inline?: boolean;
  metadata?: {
    [k: string]: unknown;
  };
  erased?: boolean;
  hidden?: boolean;
  summary?: string;
  options?: {
    [k: string]: unknown;
  };
  response?: {
    [k: string]: unknown;
  };
  model?: string;
  reason?: ("stop" | "length" | "cancelled" | "tool_calls" | "error") | null;
  usage?: Usage;
  timing?: Timing;
  error?: string;
  detached?: boolean;
  context_full?: boolean;
  dropped?: number;
  steps?: number[];
  window?: Window;
  partial_calls?: CallPiece[];
}
export interface Call {
  id: string;
  type: "function";
  function: CalledFunction;
}
export interface CalledFunction {
  name: string;
  arguments: string;
}
export interface Usage {
  prompt_tokens: number;
  cached_tokens: number;
  completion_tokens: number;
  proposed_tokens: number;
  accepted_tokens: number;
}
export interface Timing {
  first_token_ms: number | null;
  total_ms: number;
}
/**
 * What a reply's prompt held of its path, if not all of it.
 */
export interface Window {
  context: number;
  first: string;
  summary?: string;
  cleared?: number;
  cleared_until?: string;
}
/**
 * More of a call's arguments. The pieces with one id join up to those of the call with that id, if it is made.
 */
export interface CallPiece {
  id: string;
  name: string;
  arguments: string;
}
export interface TurnStarted {
  turn: string;
  seq: number;
  cursor: string;
  type: "turn.started";
  amends?: boolean;
  messages: Message[];
}
export interface Delta {
  turn: string;
  seq: number;
  cursor: string;
  type: "delta";
  text: string;
  reasoning?: string;
  calls?: CallPiece[];
  tokens?: TokenScore[];
}
export interface TokenScore {
  id: number;
  text: string;
  logprob: number;
  top: Alternative[];
}
export interface Alternative {
  id: number;
  text: string;
  logprob: number;
}
export interface TurnStep {
  turn: string;
  seq: number;
  cursor: string;
  type: "turn.step";
  messages: Message[];
}
export interface ToolEvent {
  turn: string;
  call: string;
  name: string;
  arguments: string;
  status: "confirm" | "running" | "done" | "failed" | "declined";
  type: "tool";
  seq: number;
  cursor: string;
}
export interface TurnDone {
  turn: string;
  seq: number;
  cursor: string;
  type: "turn.done";
  amends?: boolean;
  message: Message;
  prompt_logprobs?: PromptScore[];
}
export interface PromptScore {
  id: number;
  text: string;
  logprob: number | null;
  top: Alternative[];
}
export interface Logits {
  type: "logits";
  turn: string;
  position: number;
  id: number;
  data: string;
}
export interface Status {
  type: "status";
  state: "loading" | "queued" | "reading";
  model?: string;
  stage?: string;
  turn?: string;
  done?: number;
  total?: number;
}
export interface Models {
  type: "models";
  models: ModelChoice[];
}
export interface Checked {
  type: "checked";
  turn: string;
  prompt_tokens?: number;
  context?: number;
}
export interface Heartbeat {
  type: "heartbeat";
}
export interface ErrorFrame {
  type: "error";
  code:
    | "bad_frame"
    | "invalid"
    | "unsupported"
    | "forbidden"
    | "busy"
    | "duplicate_turn"
    | "unknown_parent"
    | "context_overflow"
    | "rate_limited"
    | "overloaded"
    | "model_unavailable"
    | "cancelled"
    | "store_unavailable"
    | "session_damaged"
    | "internal";
  message: string;
  turn?: string;
  field?: string;
  message_id?: string;
  model?: string;
  prompt_tokens?: number;
  context?: number;
  retry_at?: number;
}
export interface SessionPage {
  sessions: ListedSession[];
  next: string | null;
}
export interface ListedSession {
  id: string;
  title: string;
  created: number;
  updated: number;
  metadata?: {
    [k: string]: unknown;
  };
  snippet?: string;
  message?: string;
}
export interface SessionSummary {
  id: string;
  title: string;
  created: number;
  updated: number;
  metadata?: {
    [k: string]: unknown;
  };
}
export interface StoredSession {
  id: string;
  title: string;
  created: number;
  updated: number;
  metadata?: {
    [k: string]: unknown;
  };
  model: string;
  usage: {
    [k: string]: number;
  };
  head: string;
  messages: Message[];
  damaged?: string[];
}

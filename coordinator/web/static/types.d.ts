// Declares the records that the page's modules share. Only the type checker reads this file.

// The server sends these. coordinator/web/report.py and protocols/status.py explain their fields.

interface WorkerStatus {
  device: string | null;
  node: number | null;
  threads: number;
  weight_bytes: number;
  loaded: number;
}

interface StepTimes {
  sampled_tokens: number;
  total_s: number;
}

interface ServerStatus {
  ready: boolean;
  trouble: string | null;
  model: string;
  pid: number;
  workers: WorkerStatus[];
  refine: number;
  max_refine: number;
  running: number;
  waiting: number;
  kv_pages: number;
  free_kv_pages: number;
  reusable_kv_pages: number;
  experts: { routed: number; missed: number };
  times: { prefill: StepTimes; decode: StepTimes };
  prefilled_tokens: number;
}

interface DeviceMemory {
  base_bytes: number;
  cached_bytes: number;
  other_bytes: number;
  kv_bytes: number;
  state_bytes: number;
}

interface Placement {
  name: string;
  bases: Record<number, number | null>;
  residuals: Record<number, number>;
  base_bytes: number;
  residual_bytes: number;
  memory: DeviceMemory | null;
}

interface ServerReport {
  replica: string;
  clock_s: number;
  state: "loading" | "ready" | "trouble" | "stopping";
  status: ServerStatus;
  placements: Placement[];
  decode_parts_s: Record<string, number>;
  layers: number;
  has_residuals: boolean;
  temperature: number;
  page_tokens: number;
}

interface Usage {
  prompt_tokens: number;
  completion_tokens: number;
  prompt_tokens_details: { cached_tokens: number };
  mean_refined: number;
}

interface PromptProgress {
  total: number;
  processed: number;
}

interface ChatChunk {
  choices: { delta: { content?: string; reasoning_content?: string }; finish_reason: string | null }[];
  usage?: Usage;
  prompt_progress?: PromptProgress;
}

// The browser stores these, so every later version of the page must read them as they are here.

interface Conversation {
  id: string;
  /** It counts the saves, so that a tab can tell that another has changed the conversation. */
  revision: number;
  updatedMs: number;
  settings: Settings;
  turns: Turn[];
}

/** A null stands for the server's default. */
interface Settings {
  systemPrompt: string;
  temperature: number | null;
  refine: number | null;
}

interface Turn {
  question: string;
  answers: Answer[];
  /** This is the index of the answer from which the conversation goes on. */
  chosen: number;
}

/** With the turns before it, this decides an answer. `refine` is null if the model has no residuals. */
interface AnswerOptions {
  systemPrompt: string;
  temperature: number;
  refine: number | null;
  seed: number;
}

interface Answer {
  options: AnswerOptions;
  text: string;
  reasoning: string;
  /** It is "interrupted" until the answer ends, and stays so if the connection or the page is closed first. */
  ending: "complete" | "context full" | "stopped" | "interrupted" | "failed";
  error: string;
  usage: Usage | null;
  firstTokenS: number;
  lastTokenS: number;
  tokensPerS: number | null;
}

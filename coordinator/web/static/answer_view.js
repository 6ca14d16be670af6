// Shows one answer, with its reasoning, its figures, and what can be done with it.

import { isEmpty } from "./conversation.js";
import { copyButton, element, quietButton, setText } from "./dom.js";
import { counted, measured, number, sentence } from "./format.js";
import { MarkdownView } from "./markdown.js";
import { REFINE_STEP, Slider } from "./slider.js";

/** @import { Chat } from "./chat.js" */

const NOTE_BY_ENDING = {
  complete: "",
  stopped: "Stopped.",
  interrupted: "Interrupted: the connection or the page was closed, unless another tab is still receiving this.",
  "context full": "The context is full. Start a new conversation, or launch with a larger --context.",
};

export class AnswerView {
  #chat;
  #turn;
  #answer;
  #label = element("div", { class: "answer-label" });
  #reasoningTitle = element("summary");
  #reasoningText = new MarkdownView();
  #reasoning = element("details", { class: "reasoning" }, [this.#reasoningTitle, this.#reasoningText.element]);
  #text = new MarkdownView();
  #note = element("p", { class: "note" });
  #figures = element("p", { class: "figures" });
  #retry = quietButton("Retry", () => this.#chat.retry(this.#turn, this.#answer));
  #compare = quietButton("Compare", () => this.#toggleComparison());
  #choose = quietButton("Continue with this", () => this.#chat.choose(this.#turn, this.#answer));
  #remove = quietButton("Remove", () => this.#chat.remove(this.#turn, this.#answer));
  #withdraw = quietButton("Remove the question", () => this.#chat.withdraw(this.#turn));
  #copy = copyButton(() => this.#answer.text);
  #otherRefine = 0;
  #otherDial = new Slider("Other R", REFINE_STEP, (refine) => this.#showOtherRefine(refine));
  #comparison = element("form", { class: "comparison", hidden: "" }, [
    this.#otherDial.element,
    element("button", {}, ["Answer beside"]),
  ]);

  /**
   * @param {Chat} chat
   * @param {Turn} turn
   * @param {Answer} answer
   */
  constructor(chat, turn, answer) {
    this.#chat = chat;
    this.#turn = turn;
    this.#answer = answer;
    const actions = [this.#copy, this.#retry, this.#compare, this.#choose, this.#remove, this.#withdraw];
    this.element = element("article", { class: "answer", "aria-label": "Answer" }, [
      this.#label,
      this.#reasoning,
      this.#text.element,
      this.#note,
      this.#figures,
      element("div", { class: "actions" }, actions),
      this.#comparison,
    ]);
    this.#reasoning.addEventListener("toggle", () => this.update());
    this.#comparison.addEventListener("submit", (event) => {
      event.preventDefault();
      this.#comparison.hidden = true;
      chat.compare(turn, answer, this.#otherRefine);
    });
  }

  update() {
    const answer = this.#answer;
    const isStreaming = this.#chat.generation?.answer === answer;
    const isChosen = this.#turn.answers[this.#turn.chosen] === answer;
    this.element.ariaBusy = String(isStreaming);
    this.element.classList.toggle("chosen", isChosen);
    this.#label.hidden = this.#turn.answers.length === 1;
    const dial = answer.options.refine === null ? "Whole experts" : `R = ${number(answer.options.refine, 2)}`;
    setText(this.#label, isChosen ? `${dial}, in the conversation` : dial);

    this.#reasoning.hidden = answer.reasoning === "";
    setText(this.#reasoningTitle, isStreaming && answer.text === "" ? "Reasoning…" : "Reasoning");
    if (this.#reasoning.open) {
      this.#reasoningText.show(answer.reasoning);
    }
    this.#text.show(answer.text);
    setText(this.#note, isStreaming ? this.#describeWait() : describeEnding(answer));
    this.#note.classList.toggle("error", answer.ending === "failed");
    setText(this.#figures, describeFigures(answer));
    this.#updateActions(isChosen);
  }

  /** @param {boolean} isChosen */
  #updateActions(isChosen) {
    const chat = this.#chat;
    // Later turns were answered from the chosen answer, so only the last turn may change that.
    const isLast = chat.current.turns.at(-1) === this.#turn;
    this.#copy.hidden = this.#answer.text === "";
    this.#retry.hidden = !(chat.canAsk && isLast);
    this.#compare.hidden = !(chat.canAsk && chat.report?.has_residuals) || isEmpty(this.#answer);
    this.#choose.hidden = isChosen || !isLast || chat.generation !== null;
    this.#remove.hidden = isChosen || chat.generation !== null;
    this.#withdraw.hidden = this.#turn.answers.length > 1 || this.#answer.text !== "" || chat.generation !== null;
    this.#comparison.hidden ||= this.#compare.hidden;
    this.#compare.ariaExpanded = String(!this.#comparison.hidden);
  }

  #describeWait() {
    const progress = this.#chat.generation?.progress;
    if (!isEmpty(this.#answer)) {
      return "";
    }
    if (!progress) {
      return "Waiting for the server…";
    }
    return `Reading the prompt: ${number(progress.processed)} of ${counted(progress.total, "token")}…`;
  }

  #toggleComparison() {
    this.#comparison.hidden = !this.#comparison.hidden;
    const half = this.#maxRefine() / 2;
    this.#showOtherRefine((this.#answer.options.refine ?? 0) < half ? half : half / 2);
    this.update();
    this.#otherDial.focus();
  }

  /** @param {number} refine */
  #showOtherRefine(refine) {
    this.#otherRefine = refine;
    this.#otherDial.show(refine, this.#maxRefine());
  }

  #maxRefine() {
    return this.#chat.report?.status.max_refine ?? 0;
  }
}

/** @param {Answer} answer */
export function describeEnding(answer) {
  return answer.ending === "failed" ? sentence(answer.error) : NOTE_BY_ENDING[answer.ending];
}

/** @param {Answer} answer */
function describeFigures({ usage, options, tokensPerS, firstTokenS, lastTokenS }) {
  if (!usage) {
    return "";
  }
  const tokens = counted(usage.completion_tokens, "token");
  const figures = tokensPerS
    ? [`${tokens} at ${measured(tokensPerS)} tokens/s`, `first in ${measured(firstTokenS)} s`]
    : [`${tokens} in ${measured(lastTokenS)} s`];
  const reused = number(usage.prompt_tokens_details.cached_tokens);
  figures.push(`${reused} of ${counted(usage.prompt_tokens, "prompt token")} reused`);
  if (options.refine !== null) {
    figures.push(`R ${number(options.refine, 2)}, counted ${usage.mean_refined.toFixed(2)}`);
  }
  // Lines break only between two figures.
  return figures.map((figure) => figure.replaceAll(" ", "\u00a0")).join("\u00a0· ");
}

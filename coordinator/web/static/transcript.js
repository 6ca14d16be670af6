// Shows the turns of the current conversation, and follows an answer as it grows.

import { AnswerView, describeEnding } from "./answer_view.js";
import { byId, element, setChildren, setText } from "./dom.js";

/** @import { Chat } from "./chat.js" */

const NEAR_END_PX = 40; // Whoever has scrolled further up than this is reading, and is left there.

export class Transcript {
  #chat;
  #scroller = byId("transcript", HTMLElement);
  /** @type {WeakMap<Turn, TurnView>} */
  #views = new WeakMap();
  #shownId = "";
  #shownTurns = 0;
  /** @type {Answer | undefined} */
  #streamingAnswer;

  /** @param {Chat} chat */
  constructor(chat) {
    this.#chat = chat;
  }

  update() {
    const { id, turns } = this.#chat.current;
    const scroller = this.#scroller;
    const isNearEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PX;
    const hasNewTurn = id !== this.#shownId || turns.length !== this.#shownTurns;
    this.#shownId = id;
    this.#shownTurns = turns.length;

    byId("welcome", HTMLElement).hidden = turns.length > 0;
    const elements = turns.map((turn) => this.#updatedView(turn).element);
    setChildren(byId("turns", HTMLElement), elements);

    const previous = this.#streamingAnswer;
    const streaming = this.#chat.generation?.answer;
    this.#streamingAnswer = streaming;
    if (streaming && streaming !== previous && !hasNewTurn) {
      scroller.querySelector("[aria-busy=true]")?.scrollIntoView({ block: "start" });
    } else if (hasNewTurn || (isNearEnd && previous && turns.at(-1)?.answers.includes(previous))) {
      scroller.scrollTop = scroller.scrollHeight;
    }
    if (streaming !== previous) {
      // A screen reader is told only when an answer ends. It would stutter if it were given each piece.
      const announcement = previous ? describeEnding(previous) || "The answer is complete." : "";
      setText(byId("announcement", HTMLElement), announcement);
    }
  }

  /** @param {Turn} turn */
  #updatedView(turn) {
    const view = this.#views.get(turn) ?? new TurnView(this.#chat, turn);
    this.#views.set(turn, view);
    view.update();
    return view;
  }
}

/** Shows a question, and its answers side by side. */
class TurnView {
  #chat;
  #turn;
  #answers = element("div", { class: "answers" });
  /** @type {WeakMap<Answer, AnswerView>} */
  #views = new WeakMap();

  /**
   * @param {Chat} chat
   * @param {Turn} turn
   */
  constructor(chat, turn) {
    this.#chat = chat;
    this.#turn = turn;
    const question = element("p", { class: "question", dir: "auto" }, [turn.question]);
    this.element = element("section", { class: "turn" }, [question, this.#answers]);
  }

  update() {
    const elements = this.#turn.answers.map((answer) => {
      const view = this.#views.get(answer) ?? new AnswerView(this.#chat, this.#turn, answer);
      this.#views.set(answer, view);
      view.update();
      return view.element;
    });
    this.#answers.classList.toggle("several", elements.length > 1);
    setChildren(this.#answers, elements);
  }
}

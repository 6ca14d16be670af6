// Holds the chat's state, and does all that changes it. The views only show it and call these methods.

import { answerOptions, effectiveRefine, newAnswer, newConversation } from "./conversation.js";
import { sentence } from "./format.js";
import { Generation } from "./generation.js";
import { ConversationStore } from "./store.js";
import { recall, remember } from "./tab_storage.js";

/** @import { Server } from "./server.js" */

const SAVE_INTERVAL_MS = 1000;

export class Chat {
  /** This is the conversation on show. It is stored from its first question on. */
  current = newConversation(recall("settings") ?? undefined);
  /** @type {ServerReport | null} This is the latest report. It outlasts the connection. */
  report = null;
  isOnline = false;
  /** This says why the last retry failed. */
  notice = "";
  #server;
  #onChange;
  #store;
  /** @type {Map<Conversation, Generation>} An answer goes on while another conversation is shown. */
  #generations = new Map();

  /**
   * @param {Server} server
   * @param {() => void} onChange
   */
  constructor(server, onChange) {
    this.#server = server;
    this.#onChange = onChange;
    this.#store = new ConversationStore(() => this.#followOtherTab());
    addEventListener("pagehide", () => {
      remember("settings", this.current.settings);
      this.#generations.forEach((_, conversation) => this.#save(conversation));
    });
  }

  get conversations() {
    return this.#store.list();
  }

  get generation() {
    return this.#generations.get(this.current) ?? null;
  }

  get canAsk() {
    return this.isOnline && this.report?.status.ready === true && !this.generation;
  }

  get warning() {
    return this.notice || this.#store.problem;
  }

  /** @param {ServerReport | null} report It is null when the server cannot be reached. */
  connect(report) {
    this.isOnline = report !== null;
    this.report = report ?? this.report;
    this.#onChange();
  }

  /**
   * Shows the conversation with this id. If there is none, it shows a new one, with the settings that were in use.
   * @param {string} id
   */
  open(id) {
    this.current = this.#store.find(id) ?? newConversation(this.current.settings);
    this.notice = "";
    this.#onChange();
  }

  /** @param {Partial<Settings>} changes */
  changeSettings(changes) {
    Object.assign(this.current.settings, changes);
    this.#save(this.current);
  }

  /** @param {string} question */
  ask(question) {
    const answer = newAnswer(answerOptions(this.current.settings, this.#connectedReport()));
    const turn = { question, answers: [answer], chosen: 0 };
    this.current.turns.push(turn);
    this.#generate(turn, answer);
  }

  /**
   * Answers again with the present settings and a new seed. The old answer goes only once the new one has some text.
   * @param {Turn} turn
   * @param {Answer} old
   */
  async retry(turn, old) {
    const conversation = this.current;
    const answer = newAnswer(answerOptions(conversation.settings, this.#connectedReport()));
    turn.answers.push(answer);
    const replaceOld = () => {
      if (turn.answers.includes(old) && (old.text === "" || answer.text !== "")) {
        turn.answers.pop();
        turn.answers[turn.answers.indexOf(old)] = answer;
      }
    };
    replaceOld();
    await this.#generate(turn, answer, replaceOld);
    if (turn.answers.includes(old)) {
      turn.answers.pop();
      this.notice = answer.error && `The earlier answer was kept. ${sentence(answer.error)}`;
      this.#save(conversation);
    }
  }

  /**
   * Answers again beside an answer. The seed and all other options stay the same, so that only R differs.
   * @param {Turn} turn
   * @param {Answer} original
   * @param {number} refine
   */
  compare(turn, original, refine) {
    const answer = newAnswer({ ...original.options, refine: effectiveRefine(refine, this.#connectedReport()) });
    turn.answers.push(answer);
    this.#generate(turn, answer);
  }

  /**
   * Makes the conversation go on from this answer.
   * @param {Turn} turn
   * @param {Answer} answer
   */
  choose(turn, answer) {
    turn.chosen = turn.answers.indexOf(answer);
    this.#save(this.current);
  }

  /**
   * Removes an answer that is not the chosen one.
   * @param {Turn} turn
   * @param {Answer} answer
   */
  remove(turn, answer) {
    const chosen = turn.answers[turn.chosen];
    turn.answers = turn.answers.filter((other) => other !== answer);
    this.choose(turn, chosen);
  }

  /**
   * Removes a question that has got no answer, so that the model no longer reads it.
   * @param {Turn} turn
   */
  withdraw(turn) {
    if (this.current.turns.length === 1) {
      this.delete(this.current);
    } else {
      this.current.turns = this.current.turns.filter((other) => other !== turn);
      this.#save(this.current);
    }
  }

  /** @param {Conversation} conversation */
  delete(conversation) {
    this.#generations.get(conversation)?.stop();
    this.#store.delete(conversation);
    conversation.turns = []; // So the end of its answer does not save it again.
    if (conversation === this.current) {
      this.open("");
    }
  }

  /**
   * @param {Turn} turn
   * @param {Answer} answer
   */
  async #generate(turn, answer, afterEachPiece = () => {}) {
    const conversation = this.current;
    const generation = new Generation(answer);
    this.#generations.set(conversation, generation);
    this.notice = "";
    this.#save(conversation);
    const earlierTurns = conversation.turns.slice(0, conversation.turns.indexOf(turn));
    await generation.run(this.#server, earlierTurns, turn.question, () => {
      afterEachPiece();
      if (Date.now() - conversation.updatedMs > SAVE_INTERVAL_MS) {
        this.#save(conversation);
      }
      this.#onChange();
    });
    this.#generations.delete(conversation);
    this.#save(conversation);
  }

  /** @param {Conversation} conversation */
  #save(conversation) {
    if (conversation.turns.length > 0) {
      this.#store.save(conversation);
    }
    this.#onChange();
  }

  #followOtherTab() {
    for (const conversation of this.#generations.keys()) {
      if (!this.#store.find(conversation.id)) {
        this.delete(conversation);
      }
    }
    if (!this.generation && this.current.turns.length > 0) {
      this.open(this.current.id);
    }
    this.#onChange();
  }

  #connectedReport() {
    if (!this.report) {
      throw new Error("Nothing can be asked before the server has reported.");
    }
    return this.report;
  }
}

// Keeps the conversations in the browser's local storage, each under a key of its own.

import { counted } from "./format.js";

const KEY_PREFIX = "rapidmoe.conversation.v1.";

export class ConversationStore {
  /** @type {Map<string, Conversation>} It also has those that could not be stored. */
  #byId = new Map();
  /** @type {Map<Conversation, unknown>} This has the error of each conversation whose last save failed. */
  #unsaved = new Map();

  /** @param {() => void} onChange It is called when another tab has saved or deleted a conversation. */
  constructor(onChange) {
    try {
      Object.keys(localStorage).forEach((key) => this.#load(key));
    } catch {
      // The browser blocks storage. The first save will say so.
    }
    addEventListener("storage", (event) => {
      this.#load(event.key ?? "");
      onChange();
    });
  }

  /** Returns why some conversation is not stored, or the empty string if all are. */
  get problem() {
    const [error] = this.#unsaved.values();
    if (!error) {
      return "";
    }
    const unsaved = `A reload would lose the latest part of ${counted(this.#unsaved.size, "conversation")}`;
    return error instanceof DOMException && error.name === "QuotaExceededError"
      ? `${unsaved}, because the browser's storage is full. Export what you need, or delete older ones.`
      : `${unsaved}, because the browser blocks this page's storage. Export what you need.`;
  }

  /** Returns the conversations, with the latest first. */
  list() {
    return [...this.#byId.values()].sort((first, second) => second.updatedMs - first.updatedMs);
  }

  /** @param {string} id */
  find(id) {
    return this.#byId.get(id);
  }

  /**
   * Stores a conversation. If another tab has changed it meanwhile, it gets a new id, so that both versions are kept.
   * @param {Conversation} conversation
   */
  save(conversation) {
    conversation.updatedMs = Date.now();
    try {
      const stored = read(KEY_PREFIX + conversation.id);
      if (stored && stored.revision !== conversation.revision) {
        this.#byId.set(stored.id, stored);
        conversation.id = newId();
      }
      const revision = conversation.revision + 1;
      localStorage.setItem(KEY_PREFIX + conversation.id, JSON.stringify({ ...conversation, revision }));
      conversation.revision = revision;
      this.#unsaved.delete(conversation);
    } catch (error) {
      this.#unsaved.set(conversation, error);
    }
    this.#byId.set(conversation.id, conversation);
  }

  /**
   * Deletes a conversation, and stores any that were waiting for its room.
   * @param {Conversation} conversation
   */
  delete(conversation) {
    this.#byId.delete(conversation.id);
    this.#unsaved.delete(conversation);
    if (conversation.revision > 0) {
      localStorage.removeItem(KEY_PREFIX + conversation.id);
    }
    [...this.#unsaved.keys()].forEach((waiting) => this.save(waiting));
  }

  /** @param {string} key */
  #load(key) {
    if (!key.startsWith(KEY_PREFIX)) {
      return;
    }
    const stored = read(key);
    if (stored) {
      this.#byId.set(stored.id, stored);
    } else {
      this.#byId.delete(key.slice(KEY_PREFIX.length));
    }
  }
}

/** Returns a random id. crypto.randomUUID is missing on a page that another machine serves without TLS. */
export function newId() {
  return crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
}

/**
 * Returns the conversation under a key, or null if there is none. A damaged one is left in the storage as it is.
 * @param {string} key
 * @returns {Conversation | null}
 */
function read(key) {
  try {
    const stored = JSON.parse(localStorage.getItem(key) ?? "null");
    return stored?.turns?.length > 0 ? stored : null;
  } catch {
    return null;
  }
}

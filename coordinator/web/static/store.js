// Keeps the conversations in the browser's local storage, each under a key of its own.

const KEY_PREFIX = "rapidmoe.conversation.v1.";

/**
 * @typedef {object} StoreListener
 * @property {() => void} onChange Another tab has saved or deleted a conversation.
 * @property {(problem: string) => void} onSave The problem is the empty string if the conversation was stored.
 */

export class ConversationStore {
  /** @type {Map<string, Conversation>} It also has those that could not be stored. */
  #byId = new Map();
  #listener;

  /** @param {StoreListener} listener */
  constructor(listener) {
    this.#listener = listener;
    try {
      Object.keys(localStorage).forEach((key) => this.#load(key));
    } catch {
      // The browser blocks storage. The first save will say so.
    }
    addEventListener("storage", (event) => {
      this.#load(event.key ?? "");
      listener.onChange();
    });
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
    let problem = "";
    try {
      const stored = read(KEY_PREFIX + conversation.id);
      if (stored && stored.revision !== conversation.revision) {
        this.#byId.set(stored.id, stored);
        conversation.id = newId();
      }
      const revision = conversation.revision + 1;
      localStorage.setItem(KEY_PREFIX + conversation.id, JSON.stringify({ ...conversation, revision }));
      conversation.revision = revision;
    } catch (error) {
      const isFull = error instanceof DOMException && error.name === "QuotaExceededError";
      problem = isFull
        ? "The browser's storage is full, so this conversation is not being saved. Export it, or delete older ones."
        : "The browser blocks this page's storage, so conversations are not being saved. Export those that you need.";
    }
    this.#byId.set(conversation.id, conversation);
    this.#listener.onSave(problem);
  }

  /** @param {Conversation} conversation */
  delete(conversation) {
    this.#byId.delete(conversation.id);
    if (conversation.revision > 0) {
      localStorage.removeItem(KEY_PREFIX + conversation.id);
    }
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

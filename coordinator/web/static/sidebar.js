// Lists the stored conversations, and exports or deletes the current one. On a narrow screen, a button opens it.

import { exported, titleOf } from "./conversation.js";
import { byId, element, setChildren } from "./dom.js";

/** @import { Chat } from "./chat.js" */

export class Sidebar {
  #chat;
  #toggle = byId("toggle-sidebar", HTMLButtonElement);
  /** @type {Map<string, HTMLAnchorElement>} */
  #linkById = new Map();

  /** @param {Chat} chat */
  constructor(chat) {
    this.#chat = chat;
    this.#toggle.addEventListener("click", () => this.setOpen(!this.isOpen));
    byId("sidebar", HTMLElement).addEventListener("click", (event) => {
      if (event.target instanceof HTMLAnchorElement) {
        this.setOpen(false);
      }
    });
    byId("export", HTMLButtonElement).addEventListener("click", () => this.#export());
    byId("delete", HTMLButtonElement).addEventListener("click", () => {
      if (confirm(`Delete “${titleOf(chat.current)}”? This cannot be undone.`)) {
        chat.delete(chat.current);
        this.setOpen(false);
      }
    });
  }

  get isOpen() {
    return this.#toggle.ariaExpanded === "true";
  }

  update() {
    const { conversations, current } = this.#chat;
    const links = conversations.map((conversation) => {
      const { id } = conversation;
      const link = this.#linkById.get(id) ?? element("a", { href: `#chat/${id}` }, [titleOf(conversation)]);
      this.#linkById.set(id, link);
      link.ariaCurrent = id === current.id ? "page" : null;
      return link;
    });
    setChildren(byId("conversations", HTMLElement), links);
    byId("conversation-actions", HTMLElement).hidden = current.turns.length === 0;
  }

  /** @param {boolean} isOpen */
  setOpen(isOpen) {
    this.#toggle.ariaExpanded = String(isOpen);
    document.body.classList.toggle("sidebar-open", isOpen);
    this.#toggle.focus(); // On a wide screen it is hidden, and this does nothing.
  }

  #export() {
    const { current } = this.#chat;
    const href = URL.createObjectURL(exported(current));
    element("a", { href, download: `rapidmoe-${current.id}.json` }).click();
    URL.revokeObjectURL(href);
  }
}

// Asks for the API key, and remembers it for as long as the tab is open.

import { byId } from "./dom.js";

/** @import { Server } from "./server.js" */

const STORAGE_KEY = "rapidmoe.api-key";

export class KeyDialog {
  #dialog = byId("key-dialog", HTMLDialogElement);
  #input = byId("key", HTMLInputElement);
  #server;

  /** @param {Server} server */
  constructor(server) {
    this.#server = server;
    byId("enter-key", HTMLButtonElement).addEventListener("click", () => this.#dialog.showModal());
    try {
      server.apiKey = sessionStorage.getItem(STORAGE_KEY) ?? "";
    } catch {
      // The browser blocks storage, so the key is asked for after each reload.
    }
  }

  /** Returns once the user has entered another key. They may close the dialog first, to read their conversations. */
  async ask() {
    byId("key-refused", HTMLElement).hidden = this.#server.apiKey === "";
    this.#input.value = "";
    this.#dialog.showModal();
    await new Promise((resolve) => this.#dialog.addEventListener("submit", resolve, { once: true }));
    this.#server.apiKey = this.#input.value.trim();
    try {
      sessionStorage.setItem(STORAGE_KEY, this.#server.apiKey);
    } catch {
      // See the constructor.
    }
  }
}

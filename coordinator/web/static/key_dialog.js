// Asks for the API key, and remembers it for as long as the tab is open.

import { byId } from "./dom.js";
import { recall, remember } from "./tab_storage.js";

/** @import { Server } from "./server.js" */

export class KeyDialog {
  #dialog = byId("key-dialog", HTMLDialogElement);
  #input = byId("key", HTMLInputElement);
  #server;

  /** @param {Server} server */
  constructor(server) {
    this.#server = server;
    byId("enter-key", HTMLButtonElement).addEventListener("click", () => this.#dialog.showModal());
    server.apiKey = recall("api-key") ?? "";
  }

  /** Returns once the user has entered another key. They may close the dialog first, to read their conversations. */
  async ask() {
    byId("key-refused", HTMLElement).hidden = this.#server.apiKey === "";
    this.#input.value = "";
    this.#dialog.showModal();
    await new Promise((resolve) => this.#dialog.addEventListener("submit", resolve, { once: true }));
    this.#server.apiKey = this.#input.value.trim();
    remember("api-key", this.#server.apiKey);
  }
}

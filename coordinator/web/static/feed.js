// Follows the server's reports, and connects again whenever they stop.

import { ServerError } from "./server.js";

/**
 * @import { Server } from "./server.js"
 * @typedef {object} FeedListener
 * @property {(reports: ServerReport[]) => void} onReports A cluster has a report for each replica.
 * @property {(error: ServerError) => void} onError
 * @property {() => Promise<void>} askForKey
 */

const RETRY_MS = 1000;
const SILENCE_MS = 15_000; // The server reports every second, so after this long it has hung or its host has gone.

/**
 * A browser opens only six connections to a server, and each tab's feed takes one. So a hidden tab pauses when another
 * has connected, and that one passes on why the server stopped.
 */
export class Feed {
  #server;
  #listener;
  #otherTabs = new BroadcastChannel("rapidmoe.feed");
  #connection = new AbortController();
  #isPaused = false;
  #knowsCause = false;

  /**
   * @param {Server} server
   * @param {FeedListener} listener
   */
  constructor(server, listener) {
    this.#server = server;
    this.#listener = listener;
    this.#otherTabs.addEventListener("message", ({ data }) => {
      if (data.error) {
        this.#report(new ServerError(data.error.code, data.error.message));
      } else if (document.hidden) {
        this.#isPaused = true;
        this.#connection.abort();
      }
    });
  }

  async run() {
    while (true) {
      const error = await this.#follow();
      if (this.#isPaused) {
        await untilVisible();
        this.#isPaused = false;
        continue;
      }
      this.#report(error);
      if (error.code === "invalid_api_key") {
        await this.#listener.askForKey();
        continue;
      }
      if (error.code === "worker_died") {
        this.#otherTabs.postMessage({ error: { code: error.code, message: error.message } });
      }
      await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
    }
  }

  /** Passes on the reports of one connection, and returns the error that ends it. */
  async #follow() {
    const connection = new AbortController();
    this.#connection = connection;
    let watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
    try {
      for await (const { reports } of this.#server.events("web/events", connection.signal)) {
        clearTimeout(watchdog);
        watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
        this.#knowsCause = false;
        this.#otherTabs.postMessage({});
        this.#listener.onReports(reports);
      }
      throw new Error("The reports ended without an error.");
    } catch (error) {
      if (error instanceof ServerError) {
        return error;
      }
      throw error;
    } finally {
      clearTimeout(watchdog);
    }
  }

  /**
   * Passes on an error, unless that would hide why the server stopped behind the mere fact that it has.
   * @param {ServerError} error
   */
  #report(error) {
    const isFromServer = error.code !== "unreachable" && error.code !== "proxy";
    if (isFromServer || !this.#knowsCause) {
      this.#knowsCause = error.code === "worker_died";
      this.#listener.onError(error);
    }
  }
}

async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

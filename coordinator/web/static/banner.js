// Shows the server's state in the header, and below it whatever the user should know: progress, or a failure's cause.

import { byId, setText } from "./dom.js";
import { percent, sentence, sum } from "./format.js";

/**
 * @import { ServerError } from "./server.js"
 * @typedef {ServerReport["state"] | "locked" | "offline"} State
 */

/** @param {ServerReport[]} reports */
export function showReports(reports) {
  const { state, status } = reports.find((report) => report.state !== "ready") ?? reports[0];
  setText(byId("model", HTMLElement), status.model);
  if (state !== "loading") {
    show(state, status.trouble ? sentence(status.trouble) : "");
  } else if (status.workers.every((worker) => worker.loaded === 1)) {
    show(state, "Warming up");
  } else {
    const share = loadedShare(status.workers);
    show(state, `Loading the model: ${percent(share)}`, share);
  }
}

/** @param {ServerError} error */
export function showError(error) {
  if (error.code === "invalid_api_key") {
    show("locked", "This server needs an API key.");
  } else if (error.code === "loading") {
    show("loading", sentence(error.message));
  } else {
    show("offline", `${sentence(error.message)} This page will connect again by itself.`);
  }
}

/**
 * @param {State} state
 * @param {string} message
 * @param {number | null} share This much has been loaded. It is null if that is not known.
 */
function show(state, message, share = null) {
  document.body.dataset.state = state;
  setText(byId("state", HTMLElement), state);
  setText(byId("banner-text", HTMLElement), message);
  byId("banner", HTMLElement).hidden = message === "";
  byId("enter-key", HTMLElement).hidden = state !== "locked";
  const progress = byId("load-progress", HTMLProgressElement);
  progress.hidden = state !== "loading";
  if (share === null) {
    progress.removeAttribute("value");
  } else {
    progress.value = share;
  }
}

/** @param {WorkerStatus[]} workers */
function loadedShare(workers) {
  const loadedBytes = sum(workers.map((worker) => worker.loaded * worker.weight_bytes));
  return loadedBytes / sum(workers.map((worker) => worker.weight_bytes));
}

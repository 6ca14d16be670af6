// Starts the page: it joins the server, the chat and the views, and keeps the address in step with what is shown.

import { showError, showReports } from "./banner.js";
import { Chat } from "./chat.js";
import { Composer } from "./composer.js";
import { byId } from "./dom.js";
import { Feed } from "./feed.js";
import { KeyDialog } from "./key_dialog.js";
import { Runtime } from "./runtime.js";
import { Server } from "./server.js";
import { Sidebar } from "./sidebar.js";
import { Transcript } from "./transcript.js";

const RUNTIME_HASH = "#runtime";
const CHAT_HASH = "#chat/";

const server = new Server();
const keyDialog = new KeyDialog(server);
const runtime = new Runtime();
const chat = new Chat(server, drawSoon);
const composer = new Composer(chat);
const sidebar = new Sidebar(chat);
const transcript = new Transcript(chat);
let isDrawPending = false;
/** This is the address that has been acted on. The browser's differs from it until its event has arrived. */
let shownHash = "";

/** Draws the chat once for the next frame, however many tokens arrive before that. */
function drawSoon() {
  if (!isDrawPending) {
    isDrawPending = true;
    requestAnimationFrame(draw);
  }
}

function draw() {
  isDrawPending = false;
  const focused = document.activeElement;
  composer.update();
  sidebar.update();
  transcript.update();
  if (focused !== document.body && !focused?.checkVisibility()) {
    composer.focus(); // The button that was pressed has gone.
  }
  const chatHash = chat.current.turns.length > 0 ? CHAT_HASH + chat.current.id : "#chat";
  byId("chat-link", HTMLAnchorElement).hash = chatHash;
  if (location.hash === shownHash && shownHash !== RUNTIME_HASH && shownHash !== chatHash) {
    shownHash = chatHash;
    history.replaceState(null, "", chatHash);
  }
}

function showAddress() {
  shownHash = location.hash;
  const showsRuntime = shownHash === RUNTIME_HASH;
  byId("runtime", HTMLElement).hidden = !showsRuntime;
  byId("chat", HTMLElement).hidden = showsRuntime;
  byId("runtime-link", HTMLElement).ariaCurrent = showsRuntime ? "page" : null;
  byId("chat-link", HTMLElement).ariaCurrent = showsRuntime ? null : "page";
  if (!showsRuntime) {
    chat.open(shownHash.startsWith(CHAT_HASH) ? shownHash.slice(CHAT_HASH.length) : "");
    composer.focus();
  }
}

addEventListener("hashchange", showAddress);
addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) {
    return;
  }
  if (sidebar.isOpen) {
    sidebar.setOpen(false);
  } else {
    chat.generation?.stop();
  }
});
showAddress();

new Feed(server, {
  onReports(reports) {
    showReports(reports);
    runtime.take(reports);
    chat.connect(reports.find((report) => report.status.ready) ?? reports[0]);
  },
  onError(error) {
    showError(error);
    chat.connect(null);
  },
  askForKey: () => keyDialog.ask(),
}).run();

// Runs the form below the conversation: the message, the dial, the other settings, and the button that sends or stops.

import { effectiveRefine } from "./conversation.js";
import { byId, setText } from "./dom.js";
import { REFINE_STEP, Slider } from "./slider.js";
import { recall, remember } from "./tab_storage.js";

/** @import { Chat } from "./chat.js" */

const TEMPERATURE_STEP = 0.05;
const MAX_TEMPERATURE = 2;

export class Composer {
  #chat;
  #message = byId("message", HTMLTextAreaElement);
  #button = byId("send", HTMLButtonElement);
  #systemPrompt = byId("system-prompt", HTMLTextAreaElement);
  #dial = new Slider("Refine R", REFINE_STEP, (refine) => this.#chat.changeSettings({ refine }));
  #temperature = new Slider("Temperature", TEMPERATURE_STEP, (temperature) => {
    this.#chat.changeSettings({ temperature });
  });

  /** @param {Chat} chat */
  constructor(chat) {
    this.#chat = chat;
    byId("dial", HTMLElement).append(this.#dial.element);
    byId("temperature", HTMLElement).append(this.#temperature.element);
    this.#button.addEventListener("click", (event) => {
      if (event.detail > 1) {
        return; // The first click of a double click has turned Send into Stop, or Stop into Send.
      }
      if (chat.generation) {
        chat.generation.stop();
      } else {
        this.#send();
      }
    });
    this.#message.addEventListener("keydown", (event) => {
      if (sendsMessage(event)) {
        event.preventDefault();
        this.#send();
      }
    });
    this.#message.addEventListener("input", () => this.#fitMessage());
    this.#message.value = recall("unsent-message") ?? "";
    this.#fitMessage();
    addEventListener("pagehide", () => remember("unsent-message", this.#message.value));
    this.#systemPrompt.addEventListener("input", () => chat.changeSettings({ systemPrompt: this.#systemPrompt.value }));
    byId("toggle-settings", HTMLButtonElement).addEventListener("click", () => this.#toggleSettings());
    byId("reset-settings", HTMLButtonElement).addEventListener("click", () => {
      chat.changeSettings({ temperature: null, refine: null });
    });
  }

  update() {
    const { current, report, generation, canAsk, warning } = this.#chat;
    const { systemPrompt, temperature, refine } = current.settings;
    setText(this.#button, generation ? "Stop" : "Send");
    this.#button.ariaDisabled = String(!generation && !canAsk);
    setText(byId("warning", HTMLElement), warning);
    if (this.#systemPrompt.value !== systemPrompt) {
      this.#systemPrompt.value = systemPrompt;
    }
    byId("toggle-settings", HTMLElement).classList.toggle("changed", systemPrompt !== "" || temperature !== null);
    this.#temperature.element.hidden = !report;
    this.#dial.element.hidden = !report?.has_residuals;
    byId("about-dial", HTMLElement).hidden = !report?.has_residuals;
    byId("no-dial", HTMLElement).hidden = !report || report.has_residuals;
    if (report) {
      this.#dial.show(effectiveRefine(refine, report), report.status.max_refine);
      this.#temperature.show(temperature ?? report.temperature, Math.max(MAX_TEMPERATURE, report.temperature));
    }
  }

  /** Puts the focus where typing goes on. On a touch screen, that would cover the answer with a keyboard. */
  focus() {
    (isTouchScreen() ? this.#button : this.#message).focus();
  }

  #send() {
    if (this.#chat.canAsk && this.#message.value.trim()) {
      this.#chat.ask(this.#message.value);
      this.#message.value = "";
      this.#fitMessage();
    }
  }

  #fitMessage() {
    this.#message.style.height = "auto";
    this.#message.style.height = `${this.#message.scrollHeight}px`;
  }

  #toggleSettings() {
    const settings = byId("settings", HTMLElement);
    settings.hidden = !settings.hidden;
    byId("toggle-settings", HTMLElement).ariaExpanded = String(!settings.hidden);
  }
}

/**
 * Tells whether a key sends the message. An input method uses Enter to confirm a word, and a phone has no Shift+Enter.
 * @param {KeyboardEvent} event
 */
function sendsMessage(event) {
  const isConfirmingWord = event.isComposing || event.keyCode === 229; // Safari gives only this code.
  return event.key === "Enter" && !event.shiftKey && !isConfirmingWord && !isTouchScreen();
}

function isTouchScreen() {
  return matchMedia("(pointer: coarse)").matches;
}

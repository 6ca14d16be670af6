// Defines a labelled slider that shows its value.

import { element, setText } from "./dom.js";
import { number } from "./format.js";

export const REFINE_STEP = 0.25;

export class Slider {
  #input;
  #output = element("span", { class: "value", "aria-hidden": "true" });

  /**
   * @param {string} label
   * @param {number} step
   * @param {(value: number) => void} onInput
   */
  constructor(label, step, onInput) {
    this.#input = element("input", { type: "range", min: "0", step: String(step) });
    this.#input.addEventListener("input", () => onInput(this.#input.valueAsNumber));
    this.element = element("label", { class: "slider" }, [element("span", {}, [label]), this.#input, this.#output]);
  }

  /**
   * Shows a value, which may lie between two steps, as a calibrated default does.
   * @param {number} value
   * @param {number} max
   */
  show(value, max) {
    this.#input.max = String(max);
    this.#input.valueAsNumber = value;
    setText(this.#output, number(value, 2));
  }

  focus() {
    this.#input.focus();
  }
}

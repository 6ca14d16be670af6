// Shows Markdown while it streams. Elements are built one by one, and no text ever passes through an HTML parser.

import { copyButton, element, setChildren } from "./dom.js";
import {
  readFence,
  readHeading,
  readIndented,
  readList,
  readQuote,
  readTable,
  splitBlocks,
} from "./markdown_blocks.js";
import { renderInline } from "./markdown_inline.js";

/** @import { Block } from "./markdown_blocks.js" */

const HEADING_TAGS = /** @type {const} */ (["h1", "h2", "h3", "h4", "h5", "h6"]);
const MAX_DEPTH = 12; // Lists and quotes that lie deeper than this are shown as they were written.

export class MarkdownView {
  element = element("div", { class: "markdown" });
  #text = "";
  /** @type {{ source: string, element: HTMLElement }[]} */
  #blocks = [];

  /**
   * Shows a text. Blocks that have not changed keep their elements, so they can be selected while the rest streams.
   * @param {string} text
   */
  show(text) {
    if (text === this.#text) {
      return;
    }
    this.#text = text;
    this.#blocks = splitBlocks(text.split(/\r?\n/)).map((block, index) => {
      const source = block.lines.join("\n");
      const shown = this.#blocks[index];
      return shown?.source === source ? shown : { source, element: renderBlock(block, 0) };
    });
    const elements = this.#blocks.map((block) => block.element);
    setChildren(this.element, elements);
  }
}

/**
 * @param {string[]} lines
 * @param {number} depth
 * @returns {HTMLElement[]}
 */
function renderNested(lines, depth) {
  if (depth >= MAX_DEPTH) {
    return [element("p", {}, [lines.join("\n")])];
  }
  return splitBlocks(lines).map((block) => renderBlock(block, depth + 1));
}

/**
 * @param {Block} block
 * @param {number} depth
 * @returns {HTMLElement}
 */
function renderBlock({ kind, lines }, depth) {
  switch (kind) {
    case "fence":
      return renderCode(readFence(lines));
    case "indented":
      return renderCode(readIndented(lines));
    case "heading":
    case "underlined": {
      const { level, text } = readHeading(lines);
      return element(HEADING_TAGS[level - 1], {}, renderInline(text));
    }
    case "rule":
      return element("hr");
    case "quote":
      return element("blockquote", {}, renderNested(readQuote(lines), depth));
    case "list":
      return renderList(readList(lines), depth);
    case "table":
      return renderTable(readTable(lines));
    case "math":
      return element("p", {}, [lines.join("\n")]);
    case "paragraph":
      return element("p", {}, renderInline(lines.join("\n").trim()));
  }
}

/** @param {{ language: string, code: string }} block */
function renderCode({ language, code }) {
  return element("figure", { class: "code" }, [
    element("figcaption", {}, [element("span", {}, [language]), copyButton(() => code)]),
    element("pre", { tabindex: "0" }, [element("code", {}, [code])]),
  ]);
}

/**
 * Returns a list whose items keep the numbers that they were given, unless those are all the same.
 * @param {ReturnType<typeof readList>} items
 * @param {number} depth
 */
function renderList(items, depth) {
  const firstNumber = items[0].number;
  const countsItself = items.every(({ number }) => number === firstNumber);
  const rendered = items.map(({ number, lines }) => {
    return element("li", countsItself ? {} : { value: String(number) }, renderNested(lines, depth));
  });
  return firstNumber === null ? element("ul", {}, rendered) : element("ol", { start: String(firstNumber) }, rendered);
}

/** @param {ReturnType<typeof readTable>} table */
function renderTable({ headings, alignments, rows }) {
  /**
   * @param {"th" | "td"} tag
   * @param {string[]} cells
   */
  const renderRow = (tag, cells) => {
    const rendered = cells.map((cell, column) => {
      const text = cell.replace(/<br ?\/?>/g, "\n"); // A cell has no other way to break a line.
      return element(tag, { class: alignments[column] ?? "left" }, renderInline(text));
    });
    return element("tr", {}, rendered);
  };
  const head = element("thead", {}, [renderRow("th", headings)]);
  const bodyRows = rows.map((cells) => renderRow("td", cells));
  const table = element("table", {}, [head, element("tbody", {}, bodyRows)]);
  return element("div", { class: "table", tabindex: "0" }, [table]);
}

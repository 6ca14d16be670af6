// Turns the code spans, emphasis and links of Markdown into elements.
//
// What it does not understand stays as it was written. That includes HTML, TeX and backslashes.

import { element } from "./dom.js";

// The repetitions are bounded, so that the time stays linear in the text's length.
const MARKUP = new RegExp(
  [
    /(?<tex>\\[([][^`]{1,1000}?\\[)\]]|\$\$[^$`]{1,1000}\$\$|\$(?=\S)[^$`\n]{1,200}(?<=\S)\$(?!\d))/,
    /(?<escaped>\\[*_`~])/,
    /(?<backticks>`+)/,
    /(?<image>!?)\[(?<label>[^[\]\n]{0,500})\]\((?<target>(?:https?:\/\/|mailto:)(?:[^\s()]|\([^\s()]{0,200}\)){1,2000})\)/,
    /(?<address>\bhttps?:\/\/[\w#$%&+,./:;=?@~()\u00c0-\u1fff-]{1,2000})/,
    /(?<marker>\*+|_+|~+)/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);
// Double underscores are more often a name, such as __init__, than emphasis.
const MARKERS = new Set(["*", "**", "***", "_", "~~"]);
// A marker straight after one of these is more likely code or TeX, as in x**2 + y**2 or src/*/tests/*.
const OPERAND_END = /[A-Za-z0-9/)\]}^]/;
const LETTER_OR_DIGIT = /[\p{L}\p{N}]/u;
const MAX_OPEN_MARKERS = 8;

/**
 * Returns the nodes for a paragraph's text.
 * @param {string} source
 * @returns {(Node | string)[]}
 */
export function renderInline(source, { allowsLinks = true } = {}) {
  const output = new InlineOutput();
  const markup = new RegExp(MARKUP);
  let position = 0;
  for (let match = markup.exec(source); match; match = markup.exec(source)) {
    const { tex, escaped, backticks, image, label, target, address, marker } = match.groups ?? {};
    output.add(source.slice(position, match.index));
    position = markup.lastIndex;
    if (tex || escaped) {
      output.add(match[0]);
    } else if (backticks) {
      const end = findBackticks(source, backticks.length, position);
      if (end === null) {
        output.add(backticks);
      } else {
        output.add(codeSpan(source.slice(position, end)));
        position = end + backticks.length;
      }
    } else if (marker) {
      output.addMarker(marker, source[match.index - 1] ?? " ", source[position] ?? " ");
    } else if (!allowsLinks) {
      output.add(match[0]);
    } else if (target) {
      // An image becomes a link, since loading it would tell its host what the model has put into its address.
      const text = renderInline(label || target, { allowsLinks: false });
      output.add(link(target, image ? ["Image: ", ...text] : text));
    } else {
      const trimmed = withoutFinalPunctuation(address);
      output.add(link(trimmed, [trimmed]));
      position = match.index + trimmed.length;
    }
    markup.lastIndex = position;
  }
  output.add(source.slice(position));
  return output.nodes;
}

/** Collects nodes, and wraps those that lie between two matching markers of emphasis. */
class InlineOutput {
  /** @type {(Node | string)[]} */
  nodes = [];
  /** @type {{ index: number, symbol: string, count: number }[]} Each stands in `nodes` as text until it is closed. */
  #openers = [];

  /** @param {Node | string} node */
  add(node) {
    this.nodes.push(node);
  }

  /**
   * Adds a run of asterisks, underscores or tildes, given the characters on either side of it.
   * @param {string} marker
   * @param {string} before
   * @param {string} after
   */
  addMarker(marker, before, after) {
    if (!MARKERS.has(marker)) {
      this.add(marker);
      return;
    }
    const symbol = marker[0];
    const needsWordBoundary = symbol === "_";
    const canClose = /\S/.test(before) && !(needsWordBoundary && LETTER_OR_DIGIT.test(after));
    const isAlternative = marker === "**" && before === "/" && LETTER_OR_DIGIT.test(after); // As in **yes**/**no**.
    const followsOperand = OPERAND_END.test(before) && !isAlternative;
    const canOpen = /\S/.test(after) && !followsOperand && !(needsWordBoundary && LETTER_OR_DIGIT.test(before));
    const count = canClose ? this.#close(symbol, marker.length) : marker.length;
    if (canOpen && count > 0 && this.#openers.length < MAX_OPEN_MARKERS) {
      this.#openers.push({ index: this.nodes.length, symbol, count });
    }
    this.add(symbol.repeat(count));
  }

  /**
   * Closes as much emphasis as so many symbols can, and returns how many of them are left.
   * @param {string} symbol
   * @param {number} count
   * @returns {number}
   */
  #close(symbol, count) {
    // Three asterisks stand for one and two, in either order.
    const depth = this.#openers.findLastIndex(
      (opener) => opener.symbol === symbol && (opener.count === count || opener.count === 3 || count === 3),
    );
    if (depth < 0) {
      return count;
    }
    const opener = this.#openers[depth];
    const used = Math.min(opener.count, count, 2);
    const tag = symbol === "~" ? "s" : used === 2 ? "strong" : "em";
    const wrapped = this.nodes.splice(opener.index + 1);
    opener.count -= used;
    this.nodes[opener.index] = symbol.repeat(opener.count);
    this.#openers.length = opener.count > 0 ? depth + 1 : depth;
    this.add(element(tag, {}, wrapped));
    return used < count ? this.#close(symbol, count - used) : 0;
  }
}

/**
 * Returns where the next run of exactly so many backticks begins, or null if there is none.
 * @param {string} source
 * @param {number} count
 * @param {number} start
 */
function findBackticks(source, count, start) {
  const runs = /`+/g;
  runs.lastIndex = start;
  for (let run = runs.exec(source); run; run = runs.exec(source)) {
    if (run[0].length === count) {
      return run.index;
    }
  }
  return null;
}

/** @param {string} code */
function codeSpan(code) {
  const isPadded = code.startsWith(" ") && code.endsWith(" ") && code.trim() !== "";
  return element("code", {}, [isPadded ? code.slice(1, -1) : code]);
}

/**
 * @param {string} target `MARKUP` lets through only http, https and mailto.
 * @param {(Node | string)[]} text
 */
function link(target, text) {
  return element("a", { href: target, title: target, target: "_blank", rel: "noopener noreferrer" }, text);
}

/**
 * Returns a bare address without the punctuation of the sentence around it.
 * @param {string} address
 */
function withoutFinalPunctuation(address) {
  const punctuation = address.includes("(") ? ".,:;?_~" : ".,:;?_~)";
  let end = address.length;
  while (punctuation.includes(address[end - 1])) {
    end -= 1;
  }
  return address.slice(0, end);
}
